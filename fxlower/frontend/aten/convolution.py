"""Convolution, its gradients, and unfolding images into columns."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from fxlower import ops
from fxlower.frontend.aten.arguments import Ints, along, as_list, aten, flatten_from, per_axis, require_rank, static_int
from fxlower.frontend.aten.assembly import add_at, pad_or_crop
from fxlower.frontend.aten.windows import flat_positions, sliding_positions
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import ARITHMETIC, accept, same_dtype
from fxlower.ir import Dim, DType, Shape, ShapeError, dims
from fxlower.ops import Tensor
from fxlower.runtime.dtypes import FLOATS

_MOST_SLICED_TAPS = 25
_MOST_GATHERED_TAPS = 9
"""The most taps for each element of an input.

The patches from which a weight's gradient is computed are that much larger.
"""


def _geometry(count: int, strides: Ints, padding: Ints, dilations: Ints, groups: int = 1) -> ops.Conv:
    if static_int(groups) < 1:
        raise ShapeError("non-positive groups is not supported")
    widths = tuple((width, width) for width in per_axis(padding, count, least=0))
    return ops.Conv(per_axis(strides, count), widths, per_axis(dilations, count), groups)


def _transposed(ctx: Context, conv: ops.Conv, x: Tensor, weight: Tensor, extra: Sequence[Dim]) -> Tensor:
    """`extra` elements are added at the far end: first those that the padding cut, then zeros."""
    extra = ctx.sizes.simplify_all(tuple(extra))
    ends = [ctx.sizes.simplify(after - more) for (_, after), more in zip(conv.padding, extra, strict=True)]
    cuts = [max(end, 0) if isinstance(end, int) else 0 for end in ends]
    padding = tuple((before, cut) for (before, _), cut in zip(conv.padding, cuts, strict=True))
    result = x.apply(replace(conv, padding=padding, transposed=True), weight)
    return pad_or_crop(
        ctx, result, {axis: (0, cut - end) for axis, (cut, end) in enumerate(zip(cuts, ends, strict=True), 2)}
    )


@lowers(aten.convolution.default, aten._convolution.default)
def convolution(
    ctx: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *gpu_flags: bool,
) -> Tensor:
    dtype = same_dtype(x, weight, bias, accepted=FLOATS | {DType.I64})
    require_rank(weight, "the weight", 3, 4, 5)
    require_rank(x, "the input", weight.rank)
    if x.shape[1] == 0:
        raise Unsupported("the input has no channels")
    for size in x.shape[2:]:
        ctx.sizes.require(
            size, ">=", dims.minimum(x.shape[0], 1), "Only zero batch or zero channel inputs are supported"
        )
    if not (transposed or all(isinstance(width, int) for width in as_list(padding))):
        for width in padding:
            ctx.sizes.require(width, ">=", 0, "negative padding is not supported")
        widths = list(padding) * ((x.rank - 2) // len(padding))
        x, padding = x.pad([(width, width) for width in (0, 0, *widths)]), [0]
    conv = _geometry(x.rank - 2, strides, padding, dilations, groups)
    if transposed:
        extra = per_axis(output_padding, x.rank - 2, least=0)
        if any(more >= max(steps) for more, *steps in zip(extra, conv.strides, conv.dilations, strict=True)):
            raise ShapeError("output padding must be smaller than either stride or dilation")
        result = _transposed(ctx, conv, x, weight, extra)
    else:
        result = x.apply(conv, weight)
    if bias is not None:
        ctx.sizes.require_same_shape(bias.shape, result.shape[1:2], "the bias must have an entry for each channel")
        result += along(bias.widened(), 1, result.rank)
    return result.cast(dtype)


def _patch_positions(ctx: Context, conv: ops.Conv, padded: Shape, window: Shape, counts: Shape) -> Tensor:
    """[taps, results], in the flattened spatial axes of the padded input."""
    steps = zip(window, counts, conv.strides, conv.dilations, strict=True)
    return flat_positions([sliding_positions(ctx, *step) for step in steps], padded)


def _weight_gradient(ctx: Context, conv: ops.Conv, x: Tensor, grad: Tensor, shape: Shape) -> Tensor:
    """For each group and block of taps, one product, which sums over the batch and the result's positions at once."""
    padded = x.pad([(0, 0), (0, 0), *conv.padding])
    positions = _patch_positions(ctx, conv, padded.shape[2:], shape[2:], grad.shape[2:])
    image_starts = (ctx.iota(x.shape[0]) * dims.product(padded.shape[2:])).unsqueeze(1)
    depth = dims.product([grad.shape[0], *grad.shape[2:]])
    rows = grad.swap_axes(0, 1).reshape([conv.groups, dims.floor_div(shape[0], conv.groups), depth])

    def block(take: ops.TakeBlock, rows: Tensor, images: Tensor, positions: Tensor, image_starts: Tensor) -> Tensor:
        patches = images.take(1, take(positions, 0).unsqueeze(1) + image_starts)
        columns = patches.reshape([conv.groups, shape[1] * patches.shape[1], depth])
        return (rows @ columns.swap_axes(1, 2)).reshape([*shape[:2], patches.shape[1]])

    operands = rows, flatten_from(padded.swap_axes(0, 1), 1), positions, image_starts
    by_tap, most = (*shape[:2], positions.shape[0]), _MOST_GATHERED_TAPS * math.prod(conv.strides)
    return ops.in_blocks(by_tap, x.dtype.widened, 2, most, operands, block).reshape(shape)


@lowers(aten.convolution_backward.default)
def convolution_backward(
    ctx: Context,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: object,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    dtype = same_dtype(grad, x, weight, accepted=FLOATS)
    conv = _geometry(x.rank - 2, strides, padding, dilations, groups)
    if transposed:
        x_grad = grad.apply(conv, weight)
        for axis in range(2, x.rank):
            x_grad = x_grad.slice(axis, 0, x.shape[axis])
        weight_grad = _weight_gradient(ctx, conv, grad, x, weight.shape)
    else:
        steps = zip(
            x.shape[2:], grad.shape[2:], weight.shape[2:], conv.strides, conv.dilations, conv.padding, strict=True
        )
        unread = [
            size + sum(widths) - (count - 1) * stride - dilation * (taps - 1) - 1
            for size, count, taps, stride, dilation, widths in steps
        ]
        x_grad = _transposed(ctx, conv, grad, weight, unread).reshape(x.shape)
        weight_grad = _weight_gradient(ctx, conv, x, grad, weight.shape)
    bias_grad = grad.widened().reduce("sum", [0, *range(2, grad.rank)]).reshape(grad.shape[1:2])
    grads = zip((x_grad, weight_grad, bias_grad), wanted, strict=True)
    return tuple(each.cast(dtype) if is_wanted else None for each, is_wanted in grads)


def _columns(ctx: Context, image: Shape, window: Ints, conv: ops.Conv) -> tuple[Shape, Tensor]:
    """The padded image's shape, and the positions of its patches."""
    padded, window = tuple(n + sum(widths) for n, widths in zip(image, conv.padding, strict=True)), per_axis(window, 2)
    counts = []
    for size, taps, stride, dilation in zip(padded, window, conv.strides, conv.dilations, strict=True):
        ctx.sizes.require(size, ">=", dilation * (taps - 1) + 1, "the kernel cannot be larger than the padded input")
        counts.append(dims.floor_div(size - dilation * (taps - 1) - 1, stride) + 1)
    return padded, _patch_positions(ctx, conv, padded, window, tuple(counts))


def _shifts(conv: ops.Conv, window: Ints) -> list[tuple[int, ...]]:
    """Where each tap starts, if the taps are few and each passes over a plain slice. That needs no index."""
    steps = [range(0, taps * step, step) for taps, step in zip(per_axis(window, 2), conv.dilations, strict=True)]
    is_few = math.prod(map(len, steps)) <= _MOST_SLICED_TAPS
    return list(itertools.product(*steps)) if is_few and conv.strides == (1, 1) else []


@lowers(aten.im2col.default)
def im2col(ctx: Context, x: Tensor, window: Ints, dilations: Ints, padding: Ints, strides: Ints) -> Tensor:
    accept(x.dtype, FLOATS | {DType.BOOL})
    require_rank(x, "the input", 3, 4)
    conv = _geometry(2, strides, padding, dilations)
    _, positions = _columns(ctx, x.shape[-2:], window, conv)
    padded, axis = x.pad([*[(0, 0)] * (x.rank - 2), *conv.padding]), x.rank - 2
    if shifts := _shifts(conv, window):
        height, width = (size - shift for size, shift in zip(padded.shape[axis:], shifts[-1], strict=True))
        patches = ops.concat(
            [padded.slice(axis, top, height).slice(axis + 1, left, width) for top, left in shifts], axis
        )
    else:
        patches = flatten_from(padded, axis).take(axis, positions)
    return patches.reshape([*x.shape[:-3], x.shape[-3] * positions.shape[0], positions.shape[1]])


@lowers(aten.col2im.default)
def col2im(
    ctx: Context, x: Tensor, image: Shape, window: Ints, dilations: Ints, padding: Ints, strides: Ints
) -> Tensor:
    dtype = accept(x.dtype, FLOATS | {DType.BOOL})
    require_rank(x, "the input", 2, 3)
    conv = _geometry(2, strides, padding, dilations)
    padded, positions = _columns(ctx, tuple(image), window, conv)
    ctx.sizes.require_equal(x.shape[-1], positions.shape[1], "the input must have a column for each sliding block")
    leading = [*x.shape[:-2], dims.floor_div(x.shape[-2], positions.shape[0])]
    patches = x.cast(dtype.widened if dtype in ARITHMETIC else DType.I64).reshape([*leading, *positions.shape])
    if shifts := _shifts(conv, window):
        shape, total = [size - shift for size, shift in zip(padded, shifts[-1], strict=True)], patches.like(0)
        for tap, shift in enumerate(shifts):
            widths = [(before, last - before) for before, last in zip(shift, shifts[-1], strict=True)]
            total += (
                patches.slice(len(leading), tap, 1).reshape([*leading, *shape]).pad([(0, 0)] * len(leading) + widths)
            )
    else:
        total = add_at(ctx, patches, len(leading), positions, dims.product(padded)).reshape([*leading, *padded])
    margins = {axis: (-before, -after) for axis, (before, after) in enumerate(conv.padding, len(leading))}
    return pad_or_crop(ctx, total, margins).cast(dtype)
