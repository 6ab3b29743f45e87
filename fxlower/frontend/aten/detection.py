"""torchvision's ops for detecting objects."""

from collections.abc import Callable

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import require_rank, static_float, static_int
from fxlower.frontend.aten.indexing import checked
from fxlower.frontend.lowering import Context, lowers_named
from fxlower.frontend.rules.promotion import convert, same_dtype
from fxlower.ir import Dim, DType, Shape
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import REALS


@lowers_named("torchvision::nms")
def nms(ctx: Context, boxes: Tensor, scores: Tensor, threshold: Operand) -> Tensor:
    """Each box in turn, from the best down, suppresses the later ones that it overlaps, unless it is suppressed."""
    same_dtype(boxes, scores, accepted=REALS)
    require_rank(scores, "scores", 1)
    (count,) = scores.shape
    ctx.sizes.require_same_shape(boxes.shape, (count, 4), "there must be a box of 4 numbers for each score")
    order = scores.apply(ops.Topk(0, count, True))
    edges = [boxes.take(0, order).slice(1, at, 1).squeeze(1) for at in range(4)]

    def step(number: Tensor, is_kept: Tensor, threshold: Tensor, *edges: Tensor) -> list[Tensor]:
        overlap = _intersection_over_union([each.take(0, number) for each in edges], list(edges))
        is_later = ops.iota(number.builder, count) > number
        return [is_kept & ~(is_kept.take(0, number) & is_later & (overlap.cast(DType.F64) > threshold))]

    everything = ctx.full([count], True, DType.BOOL)
    (is_kept,) = ops.repeat(count, [everything], [convert(ctx, threshold, DType.F64), *edges], step)
    return order.take(0, ctx.nonzero(is_kept).squeeze(1))


def _intersection_over_union(a: list[Tensor], b: list[Tensor]) -> Tensor:
    """The overlap of boxes that are given by their left, top, right and bottom."""
    width, height = (
        (a[at + 2].map("minimum", b[at + 2]) - a[at].map("maximum", b[at])).map("maximum", 0) for at in range(2)
    )
    first, second = ((right - left) * (bottom - top) for left, top, right, bottom in (a, b))
    return width * height / (first + second - width * height)


class _Regions:
    """Regions of images, each cut into bins, which average a grid of bilinear samples.

    The images are a table with a row of channels for each pixel.
    """

    def __init__(
        self, ctx: Context, rois: Tensor, images: Shape, scale: Operand, bins: Shape, ratio: Dim, aligned: bool
    ) -> None:
        require_rank(rois, "rois", 2)
        ctx.sizes.require_equal(rois.shape[1], 5, "rois must have shape as Tensor[K, 5]")
        self._extents, self._bins = images[2:], [static_int(each) for each in bins]
        image, *corners = (rois.slice(1, at, 1).squeeze(1) for at in range(5))
        left, top, right, bottom = (each * static_float(scale) - (0.5 if aligned else 0) for each in corners)
        self._columns, grids = [checked(image.cast(DType.I64), images[0], IndexError, "the batch")], []
        for start, end, count in zip((top, left), (bottom, right), self._bins, strict=True):
            step = (end - start if aligned else (end - start).map("maximum", 1)) / count
            grid = ctx.full(step.shape, ratio, DType.I32) if static_int(ratio) > 0 else floats.ceil(step)
            grids.append(grid.cast(DType.I32).map("maximum", 0).cast(DType.I64))
            self._columns += [start, step, grids[-1]]
        self._samples = grids[0] * grids[1]
        self._total = ctx.item(self._samples.reduce("sum", [0])) if ratio <= 0 else rois.shape[0] * ratio**2

    def averaged(self, x: Tensor) -> Tensor:
        """Divides [regions, bins, channels] by the number of samples in a bin."""
        return x / self._samples.map("maximum", 1).cast(x.dtype).reshape((x.shape[0], 1, 1))

    def over_samples(self, result: Tensor, source: Tensor, add: Callable[..., Tensor]) -> Tensor:
        """Calls `add(result, source, region, rows, weights)` for each point of each region's grid.

        The rows of the table and their weights are [4, bins].
        """

        def step(number: Tensor, result: Tensor, source: Tensor, ends: Tensor, *columns: Tensor) -> list[Tensor]:
            region = (ends <= number).cast(DType.I64).reduce("sum", [0]).reshape(())
            image, top, down, rows, left, across, points = (each.take(0, region) for each in columns)
            sample = number - ends.take(0, region) + rows * points
            y, y_weights, y_is_inside = self._taps(0, top, down, sample / points, rows)
            x, x_weights, x_is_inside = self._taps(1, left, across, sample.map("rem", points), points)
            is_inside, (height, width) = y_is_inside & x_is_inside, self._extents
            pixels = is_inside.where(y * width + x, 0) + image * (height * width)
            taps = (each.reshape((4, result_bins)) for each in (pixels, is_inside.where(y_weights * x_weights, 0)))
            return [add(result, source, region, *taps)]

        result_bins, ends = self._bins[0] * self._bins[1], self._samples.apply(ops.Scan("sum", 0))
        return ops.repeat(self._total, [result], [source, ends, *self._columns], step)[0]

    def _taps(self, axis: int, start: Tensor, step: Tensor, point: Tensor, points: Tensor) -> list[Tensor]:
        """Along one axis: each bin's two pixels, their weights, and whether its sample is in the image.

        They broadcast with those of the other axis to [2, 2, bins down, bins across].
        """
        dtype, extent, builder = start.dtype, self._extents[axis], start.builder
        sides = ops.iota(builder, 2).reshape(2 if at == axis else 1 for at in range(4))
        bins = ops.iota(builder, self._bins[axis]).reshape(self._bins[axis] if at == axis else 1 for at in range(2))
        place = start + bins.cast(dtype) * step + (point.cast(dtype) + 0.5) * step / points.cast(dtype)
        within = floats.clip(place, 0, extent - 1)
        low = within.map("floor")
        weights = sides.eq(0).where(1 - (within - low), within - low)
        return [(low.cast(DType.I64) + sides).map("minimum", extent - 1), weights, (place >= -1) & (place <= extent)]


@lowers_named("torchvision::roi_align")
def roi_align(
    ctx: Context, x: Tensor, rois: Tensor, scale: Operand, down: Dim, across: Dim, ratio: Dim, aligned: bool
) -> Tensor:
    dtype = same_dtype(x, rois, accepted=REALS)
    require_rank(x, "the input", 4)
    regions, (batch, channels, height, width) = (
        _Regions(ctx, rois, x.shape, scale, (down, across), ratio, aligned),
        x.shape,
    )

    def add(sums: Tensor, table: Tensor, region: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        first, *others = (table.take(0, rows.slice(0, at, 1)) * weights.slice(0, at, 1).unsqueeze(2) for at in range(4))
        return sums.scatter(0, region.reshape((1, 1, 1)), sums.take(0, region) + sum(others, first))

    table = x.move_axis(1, 3).reshape((batch * height * width, channels))
    sums = regions.over_samples(ctx.full((rois.shape[0], down * across, channels), 0, dtype), table, add)
    return regions.averaged(sums).swap_axes(1, 2).reshape((rois.shape[0], channels, down, across))


@lowers_named("torchvision::_roi_align_backward")
def roi_align_backward(
    ctx: Context, grad: Tensor, rois: Tensor, scale: Operand, down: Dim, across: Dim, *settings: Dim
) -> Tensor:
    dtype, (batch, channels, height, width, ratio, aligned) = same_dtype(grad, rois, accepted=REALS), settings
    regions = _Regions(ctx, rois, (batch, channels, height, width), scale, (down, across), ratio, bool(aligned))

    def add(table: Tensor, shares: Tensor, region: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        updates = (shares.take(0, region) * weights.unsqueeze(2)).reshape((rows.numel, channels))
        return table.scatter(0, rows.reshape((rows.numel, 1)), updates, "add")

    shares = regions.averaged(grad.reshape((rois.shape[0], channels, down * across)).swap_axes(1, 2))
    table = regions.over_samples(ctx.full((batch * height * width, channels), 0, dtype), shares, add)
    return table.reshape((batch, height, width, channels)).move_axis(3, 1)
