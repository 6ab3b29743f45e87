"""Ops that build a tensor from the elements of others, at positions that sizes alone decide."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from fxlower import ops
from fxlower.frontend.aten import views
from fxlower.frontend.aten.arguments import (
    along,
    as_list,
    at_least_1d,
    aten,
    existing_axis,
    flatten_from,
    from_end,
    require_rank,
    with_dim,
    wrap_axes,
    wrap_axis,
)
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.rules.promotion import ARITHMETIC, accept, convert, convert_checked, expand, result_type
from fxlower.ir import Dim, DType, ShapeError, dims
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import FLOATS

_SHORTEST_HOP, _MOST_HOPS = 8, 8
"""Windows are added up without a scatter if the step between them fills a vector, and few of them overlap."""


@lowers(aten.cat.default)
def cat(ctx: Context, parts: Sequence[Tensor], dim: int) -> Tensor:
    if not parts:
        raise ValueError("torch.cat(): expected a non-empty list of Tensors")
    if any(part.rank == 0 for part in parts):
        raise ShapeError("zero-dimensional tensor cannot be concatenated")
    dtype = result_type(*parts)
    # An empty vector may stand beside tensors of any rank.
    parts = [part for part in parts if part.shape != (0,)]
    if not parts:
        return ctx.full([0], 0, dtype)
    return ops.concat([part.cast(dtype) for part in parts], wrap_axis(dim, parts[0].rank))


@lowers(aten.stack.default)
def stack(ctx: Context, parts: Sequence[Tensor], dim: int) -> Tensor:
    if not parts:
        raise ShapeError("stack expects a non-empty TensorList")
    axis, dtype = wrap_axis(dim, parts[0].rank + 1), result_type(*map(at_least_1d, parts))
    for part in parts:
        ctx.sizes.require_same_shape(part.shape, parts[0].shape, "stack expects each tensor to be equal size")
    return ops.concat([part.cast(dtype).unsqueeze(axis) for part in parts], axis)


@lowers(aten.repeat.default)
def repeat(ctx: Context, x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    if len(repeats) < x.rank:
        raise ShapeError(f"repeat needs a count for each axis of {x.type}, but got {len(repeats)}")
    x = x.reshape([*[1] * (len(repeats) - x.rank), *x.shape])
    for axis, times in reversed(list(enumerate(repeats))):
        if times != 1:
            copies = x.unsqueeze(axis).broadcast(with_dim(x.shape, axis, times, x.shape[axis]))
            x = copies.reshape(with_dim(x.shape, axis, times * x.shape[axis]))
    return x


def reverse(x: Tensor, axis: int) -> Tensor:
    return x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)


@lowers(aten.flip.default)
def flip(ctx: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in wrap_axes(axes, x.rank):
        x = reverse(x, axis)
    return x


@lowers(aten.roll.default)
def roll(ctx: Context, x: Tensor, shifts: Sequence[Dim], axes: Sequence[int]) -> Tensor:
    shifts, axes = as_list(shifts), as_list(axes)
    if not axes and len(shifts) == 1:
        return roll(ctx, x.reshape([x.numel]), shifts, [0]).reshape(x.shape)
    if not shifts or len(shifts) != len(axes):
        raise ShapeError(f"shifts and dimensions must align. shifts: {len(shifts)}, dims: {len(axes)}")
    if x.numel == 0:
        return x
    for shift, dim in zip(shifts, axes, strict=True):
        axis = existing_axis(dim, x, "roll")
        extent = x.shape[axis]
        if ctx.sizes.is_at_least(extent, dims.maximum(shift, -shift)):
            cut = extent - from_end(ctx, shift, extent)
        else:
            cut = dims.mod(-shift, ctx.sizes.simplify(dims.maximum(extent, 1))) * dims.minimum(extent, 1)
        x = ops.concat([x.slice(axis, cut, extent - cut), x.slice(axis, 0, cut)], axis).reshape(x.shape)
    return x


def _triangle(keeps: Callable[[Tensor, Dim], Tensor], ctx: Context, x: Tensor, diagonal: Dim) -> Tensor:
    if x.rank < 2:
        raise ShapeError(f"a triangle needs at least 2 dimensions, but got {x.type}")
    return keeps(ctx.iota(x.shape[-1]) - ctx.iota(x.shape[-2]).unsqueeze(1), diagonal).where(x, 0)


lowers(aten.tril.default)(partial(_triangle, Tensor.__le__))
lowers(aten.triu.default)(partial(_triangle, Tensor.__ge__))


def _widths(x_rank: int, padding: Sequence[Dim]) -> dict[int, tuple[Dim, Dim]]:
    """aten lists (before, after) from the last axis backwards."""
    if len(padding) % 2 or len(padding) > 2 * x_rank:
        raise ShapeError(f"the padding {list(padding)} must be pairs, for at most {x_rank} dimensions")
    return {x_rank - 1 - pair: (padding[2 * pair], padding[2 * pair + 1]) for pair in range(len(padding) // 2)}


def pad_or_crop(ctx: Context, x: Tensor, widths: dict[int, tuple[Dim, Dim]], fill: Operand = 0) -> Tensor:
    def positive(width: Dim) -> Dim:
        return ctx.sizes.simplify(dims.maximum(width, 0))

    for axis, (before, after) in widths.items():
        kept = x.shape[axis] - positive(-before) - positive(-after)
        ctx.sizes.require(kept, ">=", 0, "negative padding cannot remove more than the input has")
        x = x.slice(axis, positive(-before), kept)
    pairs = (widths.get(axis, (0, 0)) for axis in range(x.rank))
    return x.pad([(positive(before), positive(after)) for before, after in pairs], fill)


@lowers(aten.constant_pad_nd.default)
def constant_pad(ctx: Context, x: Tensor, padding: Sequence[Dim], value: Operand) -> Tensor:
    return pad_or_crop(ctx, x, _widths(x.rank, padding), convert_checked(ctx, value, x.dtype))


def _reflected(ctx: Context, extent: Dim, before: Dim, after: Dim) -> Tensor:
    for width in (before, after):
        ctx.sizes.require(extent, ">=", width + 1, "Padding size should be less than the input dimension")
    distance = (ctx.iota(before + extent + after) - before).map("abs")
    return distance.map("minimum", distance.like(2 * extent - 2) - distance)


def _replicated(ctx: Context, extent: Dim, before: Dim, after: Dim) -> Tensor:
    ctx.sizes.require(extent, ">=", 1, "an empty dimension cannot be replicated")
    return (ctx.iota(before + extent + after) - before).map("maximum", 0).map("minimum", extent - 1)


Sources = Callable[[Context, Dim, Dim, Dim], Tensor]


def _mirror(x: Tensor, axis: int, before: Dim, after: Dim) -> tuple[Tensor, Tensor]:
    return x.slice(axis, before, before, -1), x.slice(axis, x.shape[axis] - 2, after, -1)


def _edges(x: Tensor, axis: int, before: Dim, after: Dim) -> tuple[Tensor, Tensor]:
    first, last = x.slice(axis, 0, 1), x.slice(axis, x.shape[axis] - 1, 1)
    return first.broadcast(with_dim(x.shape, axis, before)), last.broadcast(with_dim(x.shape, axis, after))


def _pad_from_inside(sources: Sources, ctx: Context, x: Tensor, padding: Sequence[Dim]) -> Tensor:
    accept(x.dtype, ARITHMETIC)
    require_rank(x, "the input", len(padding) // 2 + 1, len(padding) // 2 + 2)
    for axis, widths in reversed(_widths(x.rank, padding).items()):
        if widths == (0, 0):
            continue
        positions = sources(ctx, x.shape[axis], *widths)
        if axis == x.rank - 1 and all(ctx.sizes.is_at_least(width, 0) for width in widths):
            # Along the last axis a `take` would gather each element.
            before, after = (_mirror if sources is _reflected else _edges)(x, axis, *widths)
            x = ops.concat([before, x, after], axis)
        else:
            x = x.take(axis, positions)
    return x


def add_at(ctx: Context, updates: Tensor, axis: int, positions: Tensor, extent: Dim) -> Tensor:
    """The transpose of `take`: the axes of `updates` that `positions` spans, from `axis` on, become one of `extent`."""
    before, after = updates.shape[:axis], updates.shape[axis + positions.rank :]
    indices = positions.reshape([*[1] * len(before), positions.numel, *[1] * len(after)])
    zeros = ctx.full([*before, extent, *after], 0, updates.dtype)
    return zeros.scatter(axis, indices, updates.reshape([*before, positions.numel, *after]), "add")


def _pad_backward(sources: Sources, ctx: Context, grad: Tensor, x: Tensor, padding: Sequence[Dim]) -> Tensor:
    dtype, grad = accept(grad.dtype, FLOATS), grad.widened()
    for axis, widths in _widths(x.rank, padding).items():
        grad = add_at(ctx, grad, axis, sources(ctx, x.shape[axis], *widths), x.shape[axis])
    return grad.cast(dtype)


for _mode, _sources in (("reflection", _reflected), ("replication", _replicated)):
    for _rank in (1, 2, 3):
        lowers(getattr(aten, f"{_mode}_pad{_rank}d").default)(partial(_pad_from_inside, _sources))
        lowers(getattr(aten, f"{_mode}_pad{_rank}d_backward").default)(partial(_pad_backward, _sources))


def _overwrite(ctx: Context, x: Tensor, span: views.SliceArguments, source: Tensor) -> Tensor:
    shape = with_dim(x.shape, span.axis, span.size)
    ctx.sizes.require_same_shape(source.shape, tuple(shape), "expected src to have a size equal to the slice of self")
    return x.with_slice(source.cast(x.dtype), span.axis, span.start, span.step)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    ctx: Context, x: Tensor, source: Tensor, dim: int, start: "Dim | None", end: "Dim | None", step: int
) -> Tensor:
    return _overwrite(ctx, x, views.slice_span(ctx, x, dim, start, end, step), source)


@lowers(aten.select_scatter.default)
def select_scatter(ctx: Context, x: Tensor, source: Tensor, dim: int, index: Dim) -> Tensor:
    span = views.select_span(ctx, x, dim, index)
    return _overwrite(ctx, x, span, source.unsqueeze(span.axis))


def inverse_permutation(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(ctx: Context, x: Tensor, source: Tensor, offset: Dim, first: int, second: int) -> Tensor:
    order, positions = views.locate_diagonal(ctx, x.shape, offset, first, second)
    moved = x.transpose(order)
    message = "expected src to have a size equal to the diagonal of self"
    ctx.sizes.require_same_shape(source.shape, (*moved.shape[:-2], positions.numel), message)
    indices = positions.reshape([*[1] * (x.rank - 2), positions.numel])
    written = flatten_from(moved, x.rank - 2).scatter(x.rank - 2, indices, source.cast(x.dtype))
    return written.reshape(moved.shape).transpose(inverse_permutation(order))


def as_strided_scatter(
    ctx: Context,
    order: Sequence[int],
    x: Tensor,
    source: Tensor,
    shape: Sequence[Dim],
    strides: Sequence[Dim],
    offset: "Dim | None",
) -> Tensor:
    """Lowers the op for an `x` that fills its storage, with its axes in this order."""
    ctx.sizes.require_same_shape(source.shape, tuple(shape), "expected src to have the size of the view of self")
    start, writes = offset or 0, dims.minimum(source.numel, 1)
    positions, last = ctx.scalar(start, DType.I64), start
    for size, stride in zip(shape, strides, strict=True):
        least = dims.minimum(size - 1, writes)
        ctx.sizes.require(stride, ">=", least, "the view repeats an element, so it cannot be written")
        positions, last = positions.unsqueeze(positions.rank) + ctx.iota(size) * stride, last + (size - 1) * stride
    ctx.sizes.require(x.numel, ">=", (last + 1) * writes, "the view is out of the storage's bounds")
    stored = x.transpose(order)
    written = flatten_from(stored, 0).scatter(0, flatten_from(positions, 0), flatten_from(source.cast(x.dtype), 0))
    return written.reshape(stored.shape).transpose(inverse_permutation(order))


@lowers(aten.diag_embed.default)
def diag_embed(ctx: Context, x: Tensor, offset: Dim, first: int, second: int) -> Tensor:
    side = x.shape[existing_axis(-1, x, "diag_embed")] + dims.maximum(offset, -offset)
    shape = list(x.shape[:-1])
    for axis in sorted(wrap_axes([first, second], x.rank + 1)):
        shape.insert(axis, side)
    return diagonal_scatter(ctx, ctx.full(shape, 0, x.dtype), x, offset, first, second)


@lowers(aten.slice_backward.default)
def slice_backward(
    ctx: Context, grad: Tensor, shape: Sequence[Dim], dim: int, start: Dim, end: Dim, step: int
) -> Tensor:
    zeros = ctx.full(shape, 0, grad.dtype)
    span = views.slice_span(ctx, zeros, dim, start, end, step)
    if step != 1:
        return _overwrite(ctx, zeros, span, grad)
    after = shape[span.axis] - span.start - span.size
    return grad.pad([(span.start, after) if axis == span.axis else (0, 0) for axis in range(grad.rank)])


@lowers(aten.select_backward.default)
def select_backward(ctx: Context, grad: Tensor, shape: Sequence[Dim], dim: int, index: Dim) -> Tensor:
    axis = wrap_axis(dim, len(shape))
    chosen = ctx.iota(shape[axis]).eq(from_end(ctx, index, shape[axis]))
    return along(chosen, axis, len(shape)).where(grad.unsqueeze(axis), 0)


@lowers(aten.diagonal_backward.default)
def diagonal_backward(ctx: Context, grad: Tensor, shape: Sequence[Dim], offset: Dim, first: int, second: int) -> Tensor:
    return diagonal_scatter(ctx, ctx.full(shape, 0, grad.dtype), grad, offset, first, second)


@lowers(aten.unfold_backward.default)
def unfold_backward(ctx: Context, grad: Tensor, shape: Sequence[Dim], dim: int, size: Dim, step: Dim) -> Tensor:
    dtype, axis = accept(grad.dtype, ARITHMETIC), wrap_axis(dim, len(shape))
    extent = shape[axis] if shape else 1
    windows = grad.move_axis(-1, axis + 1) if shape else grad.unsqueeze(0)
    positions = views.unfold_positions(ctx, extent, size, step).slice(0, 0, windows.shape[axis])
    is_known = isinstance(size, int) and isinstance(step, int) and windows.shape[axis + 1 : axis + 2] == (size,)
    if is_known and _SHORTEST_HOP <= step < size <= _MOST_HOPS * step:
        total = _overlapped(windows.widened(), axis, step, extent).cast(dtype)
    else:
        total = add_at(ctx, windows.widened(), axis, positions, extent).cast(dtype)
    return expand(ctx, total, shape) if shape else total.reshape([])


def _overlapped(windows: Tensor, axis: int, hop: int, extent: Dim) -> Tensor:
    """The sum of the windows, from a shifted copy of each hop-long piece of them. The earliest is added first."""
    (count, size), hops = windows.shape[axis : axis + 2], dims.ceil_div(extent, hop)
    shifted = []
    for shift, start in enumerate(range(0, size, hop)):
        piece, widths = windows.slice(axis + 1, start, min(hop, size - start)), [(0, 0)] * windows.rank
        widths[axis : axis + 2] = (shift, hops - count - shift), (0, hop - piece.shape[axis + 1])
        shifted.append(piece.pad(widths))
    total = reduce(Tensor.__add__, reversed(shifted))
    return total.reshape([*windows.shape[:axis], hops * hop, *windows.shape[axis + 2 :]]).slice(axis, 0, extent)


@lowers(aten.copy.default)
def copy(ctx: Context, x: Tensor, source: Operand, non_blocking: bool) -> Tensor:
    return expand(ctx, convert(ctx, source, x.dtype), x.shape)
