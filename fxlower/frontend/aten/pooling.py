"""Max and average pooling, fixed and adaptive, and their gradients. The batch axis is optional throughout."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import Ints, along, as_list, aten, flatten_from, per_axis, require_rank, with_dim
from fxlower.frontend.aten.indexing import checked
from fxlower.frontend.aten.windows import Taps, flat_positions, sliding_positions
from fxlower.frontend.lowering import Context, Lowering, Unsupported, lowers
from fxlower.frontend.rules.promotion import ARITHMETIC, accept
from fxlower.ir import Dim, DType, Shape, ShapeError, dims
from fxlower.ops import Tensor
from fxlower.runtime.dtypes import FLOATS


class _Slide(NamedTuple):
    """How a window moves along one axis."""

    extent: Dim
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1)

    @property
    def far_padding(self) -> int:
        """The padding after the input.

        In ceil mode the last window may overhang the padding, but must not start inside it.
        """
        widest = max(min(self.padding + self.stride - 1, self.reach), self.padding)
        return widest if self.ceil_mode and self._count(widest) != self._count(self.padding) else self.padding

    def _count(self, far_padding: int) -> Dim:
        return dims.floor_div(self.extent + self.padding + far_padding - self.reach - 1, self.stride) + 1

    def taps(self, ctx: Context) -> Taps:
        positions = sliding_positions(ctx, self.size, self._count(self.far_padding), self.stride, self.dilation)
        positions -= self.padding
        return Taps(positions, (positions >= 0) & (positions < self.extent))


def _spatial(x: Tensor, count: int) -> Shape:
    require_rank(x, "the input", count + 1, count + 2)
    for size in x.shape[-count:]:
        x.sizes.require(size, ">=", 1, "pooling needs spatial dimensions of non-zero size")
    return x.shape[-count:]


def _slides(
    x: Tensor, count: int, window: Ints, strides: Ints, padding: Ints, dilations: Ints, ceil_mode: bool
) -> list[_Slide]:
    sizes, widths = per_axis(window, count), per_axis(padding, count, least=0)
    if any(width > size // 2 for width, size in zip(widths, sizes, strict=True)):
        raise ShapeError("pad should be at most half of effective kernel size")
    columns = (_spatial(x, count), sizes, per_axis(strides or window, count), widths, per_axis(dilations, count))
    return [_Slide(*row, ceil_mode) for row in zip(*columns, strict=True)]


def _pool(kind: Literal["max", "sum"], x: Tensor, slides: Sequence[_Slide]) -> Tensor:
    _, sizes, strides, _, dilations, _ = zip(*slides, strict=True)
    op = ops.Pool(strides, tuple((slide.padding, slide.far_padding) for slide in slides), dilations, kind, sizes)
    return x.apply(op) if x.rank == len(slides) + 2 else x.unsqueeze(0).apply(op).squeeze(0)


def _maxima(x: Tensor, taps: Sequence[Taps]) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and its position in the plane: that of the last NaN, or else of the first maximum."""
    axis = x.rank - len(taps)
    shape = [*x.shape[:axis], *(each.positions.shape[1] for each in taps)]
    # A tap that does not count reads the window's first one that does, which changes neither answer.
    firsts = [counts.where(positions, DType.I64.highest).reduce("min", [0]) for positions, counts, _ in taps]
    tables = [counts.where(positions, first) for (positions, counts, _), first in zip(taps, firsts, strict=True)]
    positions = flat_positions(tables, x.shape[axis:])
    windows = flatten_from(x, axis).take(axis, positions)
    peak = x
    for at, table in enumerate(tables, axis):  # Axis by axis, so that only the last one is gathered.
        peak = peak.take(at, table).reduce("max", [at]).squeeze(at)
    is_peak = windows.eq(flatten_from(peak, axis).unsqueeze(axis))
    ranks = floats.is_nan(windows).where(~positions, is_peak.where(positions, DType.I64.highest))
    best = ranks.reduce("min", [axis])
    return peak, best.map("maximum", ~best).reshape(shape)


def _max_pool(
    count: int, ctx: Context, x: Tensor, window: Ints, strides: Ints, padding: Ints, dilations: Ints, ceil_mode: bool
) -> tuple[Tensor, Tensor]:
    dtype, slides = accept(x.dtype, ARITHMETIC), _slides(x, count, window, strides, padding, dilations, ceil_mode)
    _, positions = _maxima(x.widened(), [slide.taps(ctx) for slide in slides])
    return _pool("max", x.widened(), slides).cast(dtype), positions


def _max_pool_backward(count: int, ctx: Context, grad: Tensor, x: Tensor, *geometry_and_positions: Tensor) -> Tensor:
    dtype, axis = accept(grad.dtype, FLOATS), x.rank - count
    zeros = flatten_from(ctx.full(x.shape, 0, dtype.widened), axis)
    positions, updates = flatten_from(geometry_and_positions[-1], axis), flatten_from(grad.widened(), axis)
    return zeros.scatter(axis, positions, updates, "add").cast(dtype).reshape(x.shape)


def _max_unpool(count: int, ctx: Context, x: Tensor, positions: Tensor, plane: Shape, *geometry: Ints) -> Tensor:
    accept(positions.dtype, [DType.I64])
    ctx.sizes.require_same_shape(positions.shape, x.shape, "the indices must have the input's shape")
    axis, size = x.rank - len(_spatial(x, count)), dims.product(plane)
    positions = checked(flatten_from(positions, axis), size, RuntimeError, "max_unpool: a plane")
    zeros = ctx.full([*x.shape[:axis], size], 0, accept(x.dtype, FLOATS))
    return zeros.scatter(axis, positions, flatten_from(x, axis)).reshape([*x.shape[:axis], *plane])


def _outer_product(counts: Sequence[Tensor]) -> Tensor:
    return reduce(Tensor.__mul__, (along(each, axis, len(counts)) for axis, each in enumerate(counts)))


def _tap_count(counts: Tensor) -> Tensor:
    return counts.cast(DType.I64).reduce("sum", [0])


def _divisor(ctx: Context, slides: Sequence[_Slide], with_padding: bool, override: int | None) -> Tensor:
    if override is not None:
        ctx.sizes.require(override, "!=", 0, "divisor must be not zero")
        return ctx.scalar(override, DType.I64)
    if all(slide.far_padding == (slide.padding if with_padding else 0) for slide in slides):
        return ctx.scalar(dims.product(slide.size for slide in slides), DType.I64)
    counts = []
    for slide in slides:
        positions, inside, _ = slide.taps(ctx)
        counts.append(_tap_count(positions < slide.extent + slide.padding if with_padding else inside))
    return _outer_product(counts)


def _avg_pool(
    count: int,
    ctx: Context,
    x: Tensor,
    window: Ints,
    strides: Ints,
    padding: Ints,
    ceil_mode: bool,
    with_padding: bool,
    override: int | None = None,
) -> Tensor:
    dtype = accept(x.dtype, FLOATS | {DType.I64} if count < 3 else (DType.F32, DType.F64, DType.I64))
    slides = _slides(x, count, window, strides, padding, [1], ceil_mode)
    total = _pool("sum", x.widened(), slides)
    return (total / _divisor(ctx, slides, with_padding, override).cast(total.dtype)).cast(dtype)


def _spread(ctx: Context, grad: Tensor, divisor: Tensor, taps: Sequence[Taps], shape: Shape) -> Tensor:
    dtype = accept(grad.dtype, FLOATS)
    grad = grad.widened() / divisor.cast(dtype.widened)
    for axis, each in enumerate(taps, len(shape) - len(taps)):
        grad = each.spread(ctx, grad, axis, shape[axis])
    return grad.cast(dtype)


def _avg_pool_backward(
    count: int,
    ctx: Context,
    grad: Tensor,
    x: Tensor,
    window: Ints,
    strides: Ints,
    padding: Ints,
    ceil_mode: bool,
    with_padding: bool,
    override: int | None,
) -> Tensor:
    slides = _slides(x, count, window, strides, padding, [1], ceil_mode)
    divisor = _divisor(ctx, slides, with_padding, override)
    return _spread(ctx, grad, divisor, [slide.taps(ctx) for slide in slides], x.shape)


def _adaptive_taps(ctx: Context, extent: Dim, count: Dim) -> Taps:
    ctx.sizes.require(count, ">=", 0, "elements of output_size must be greater than or equal to 0")
    place, divisor = ctx.iota(count), dims.maximum(count, 1)
    starts, ends = place * extent / divisor, (place * extent + (extent + count - 1)) / divisor
    longest = dims.ceil_div(extent, divisor) + (0 if ctx.sizes.is_equal(dims.mod(extent, divisor), 0) else 1)
    positions = ctx.iota(longest).unsqueeze(1) + starts
    return Taps(positions, positions < ends)


def _all_adaptive_taps(ctx: Context, x: Tensor, count: int, result: Sequence[Dim]) -> list[Taps]:
    if len(result := as_list(result)) != count:
        raise Unsupported(f"the output size does not have {count} entries")
    return [_adaptive_taps(ctx, *pair) for pair in zip(_spatial(x, count), result, strict=True)]


def _adaptive_avg_pool(count: int, ctx: Context, x: Tensor, result: Sequence[Dim]) -> Tensor:
    dtype, taps, x = accept(x.dtype, FLOATS), _all_adaptive_taps(ctx, x, count, result), x.widened()
    for axis, (each, size) in enumerate(zip(taps, as_list(result), strict=True), x.rank - count):
        length = each.positions.shape[0]
        if ctx.sizes.is_equal(length * size, x.shape[axis]):
            x = x.reshape(with_dim(x.shape, axis, size, length)).mean([axis + 1]).squeeze(axis + 1)
        else:
            x = each.collect(x, axis) / along(_tap_count(each.counted).cast(x.dtype), axis, x.rank)
    return x.cast(dtype)


def _adaptive_avg_pool_backward(count: int, ctx: Context, grad: Tensor, x: Tensor) -> Tensor:
    taps = _all_adaptive_taps(ctx, x, count, grad.shape[-count:])
    return _spread(ctx, grad, _outer_product([_tap_count(each.counted) for each in taps]), taps, x.shape)


def _adaptive_max_pool(count: int, ctx: Context, x: Tensor, result: Sequence[Dim]) -> tuple[Tensor, Tensor]:
    dtype = accept(x.dtype, FLOATS)
    values, positions = _maxima(x.widened(), _all_adaptive_taps(ctx, x, count, result))
    return values.cast(dtype), positions


def _max_pool_values(count: int, *args: Any) -> Tensor:
    return _max_pool(count, *args)[0]


for _count in (1, 2, 3):
    lowers(getattr(aten, f"avg_pool{_count}d").default)(partial(_avg_pool, _count))
    lowers(getattr(aten, f"adaptive_avg_pool{_count}d").default)(partial(_adaptive_avg_pool, _count))
    lowers(getattr(aten, f"max_pool{_count}d").default)(partial(_max_pool_values, _count))
    lowers(getattr(aten, f"max_pool{_count}d_with_indices").default)(partial(_max_pool, _count))

_IN_2D_AND_3D: dict[str, Lowering] = {
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "max_unpool{}d": _max_unpool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _max_pool_backward,
}
for _name, _lowering in _IN_2D_AND_3D.items():
    for _count in (2, 3):
        lowers(getattr(aten, _name.format(_count)).default)(partial(_lowering, _count))
