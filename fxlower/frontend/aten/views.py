"""Ops that eager answers with a view, and their `_copy` twins. The core graph has no aliasing, so they are the same."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from fxlower import ops
from fxlower.frontend.aten.arguments import (
    as_list,
    at_least_1d,
    aten,
    existing_axis,
    from_end,
    is_negative,
    require_rank,
    static_int,
    with_dim,
    wrap_axes,
    wrap_axis,
)
from fxlower.frontend.lowering import Context, Unsupported, core_dtype, lowers
from fxlower.frontend.rules.promotion import expand
from fxlower.ir import Dim, DType, ShapeError, dims
from fxlower.ops import Tensor

_INTEGERS_BY_WIDTH = {1: DType.U8, 2: DType.I16, 4: DType.I32, 8: DType.I64}
_NO_END = 2**62
"""A slice that is open at its end arrives with the largest i64."""


@lowers(aten.alias, aten.alias_copy, aten.detach, aten.detach_copy, aten.clone, aten.contiguous)
@lowers(aten.lift_fresh, aten.lift_fresh_copy, aten._conj_physical, aten.resolve_conj, aten.resolve_neg)
def identity(ctx: Context, x: Tensor, *, memory_format: object = None) -> Tensor:
    return x


def solve_shape(ctx: Context, entries: Sequence[Dim], numel: Dim) -> list[Dim]:
    """Replace -1, also where only the call can tell which entry holds it. 0 is a size like any other."""
    sizes = ctx.sizes
    message = f"shape [{', '.join(map(dims.show, entries))}] is invalid for input of size {dims.show(numel)}"
    for entry in entries:
        hint = sizes.hint(entry)
        sizes.require(entry, ">=", 0 if hint is not None and hint >= 0 else -1, message)
    free = [is_negative(ctx, entry) for entry in entries]
    if all(flag == 0 for flag in free):
        return list(entries)
    sizes.require(1, ">=", sum(free), "only one dimension can be inferred")
    known = dims.product(sizes.simplify(dims.maximum(entry, -entry)) for entry in entries)
    sizes.require(known, ">=", sum(free), f"{message}: beside a size of 0, -1 can be any value")
    missing = dims.floor_div(numel, known if sum(free) == 1 else dims.maximum(known, 1))
    return [
        entry if flag == 0 else missing if flag == 1 else dims.maximum(entry, flag * missing)
        for entry, flag in zip(entries, free, strict=True)
    ]


@lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view.default, aten.reshape.default)
@lowers(aten._reshape_copy.default, aten._reshape_alias.default, aten._reshape_alias_copy.default)
def view(ctx: Context, x: Tensor, shape: Sequence[Dim], strides: object = None) -> Tensor:
    return x.reshape(solve_shape(ctx, as_list(shape), x.numel))


@lowers(aten._reshape_from_tensor.default)
def reshape_from_tensor(ctx: Context, x: Tensor, shape: Tensor) -> Tensor:
    require_rank(shape, "the shape", 1)
    if shape.dtype is not DType.I64 or not isinstance(rank := shape.shape[0], int):
        raise ShapeError(f"the shape must be an i64 vector of known length, which is the rank, but it is {shape.type}")
    return view(ctx, x, [ctx.item(shape.slice(0, axis, 1)) for axis in range(rank)])


@lowers(aten.view_as.default, aten.reshape_as.default)
def view_as(ctx: Context, x: Tensor, other: Tensor) -> Tensor:
    return x.reshape(other.shape)


@lowers(aten.flatten.using_ints)
def flatten(ctx: Context, x: Tensor, start: int, end: int) -> Tensor:
    if (start, end) == (0, -1):
        return x.reshape([x.numel])
    start, end = wrap_axis(start, x.rank), wrap_axis(end, x.rank) + 1
    if start >= end:
        raise ShapeError("flatten() has invalid args: start_dim cannot come after end_dim")
    return x.reshape([*x.shape[:start], dims.product(x.shape[start:end]), *x.shape[end:]])


@lowers(aten.unflatten.int)
def unflatten(ctx: Context, x: Tensor, dim: int, entries: Sequence[Dim]) -> Tensor:
    axis = existing_axis(dim, x, "unflatten")
    if not entries:
        raise ShapeError("unflatten: sizes must be non-empty")
    parts = solve_shape(ctx, entries, x.shape[axis])
    message = f"unflatten: Provided sizes {list(entries)} don't multiply up to the size of dim {axis} of {x.type}"
    ctx.sizes.require_equal(dims.product(parts), x.shape[axis], message)
    return x.reshape(with_dim(x.shape, axis, *parts))


@lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze_copy)
def squeeze(ctx: Context, x: Tensor, axes: int | Sequence[int] | None = None) -> Tensor:
    """Ignores an axis whose size is not 1. The rank must be the same in every call, so that is then required."""
    named = range(x.rank) if axes is None else wrap_axes(axes, x.rank)
    ones = [axis for axis in named if ctx.is_one(x.shape[axis])]
    for axis in named:
        if axis not in ones:
            ctx.sizes.require(x.shape[axis], "!=", 1, f"squeeze was compiled to keep axis {axis} of {x.type}")
    return x.squeeze(*ones)


@lowers(aten.unsqueeze.default, aten.unsqueeze_copy.default)
def unsqueeze(ctx: Context, x: Tensor, dim: int) -> Tensor:
    return x.unsqueeze(wrap_axis(dim, x.rank + 1))


def _reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    """The same bits as another dtype of the same width."""
    return x.apply(ops.Bitcast(dtype)) if x.dtype.is_float or dtype.is_float else x.cast(dtype)


@lowers(aten.view.dtype, aten.view_copy.dtype)
def view_dtype(ctx: Context, x: Tensor, dtype: Any) -> Tensor:
    """At another width, elements along the last axis are split or joined, lowest bytes first."""
    target = core_dtype(dtype)
    if target is DType.BOOL and x.dtype is not target:
        raise Unsupported("a bool has no defined bits")
    if target.itemsize == x.dtype.itemsize:
        return x if target is x.dtype else _reinterpreted(x, target)
    if x.rank == 0:
        raise ShapeError(f"self.dim() cannot be 0 to view {x.dtype} as {target} (different element sizes)")
    narrow, wide = sorted((x.dtype.itemsize, target.itemsize))
    bits, parts = _reinterpreted(x, _INTEGERS_BY_WIDTH[x.dtype.itemsize]).cast(DType.I64), wide // narrow
    shifts = ctx.iota(parts) * (8 * narrow)
    if target.itemsize == narrow:
        bits = flatten(ctx, bits.unsqueeze(x.rank).map("shift_right", shifts), -2, -1)
    else:
        pieces = unflatten(ctx, bits, -1, [dims.floor_div(x.shape[-1], parts), parts]) & (256**narrow - 1)
        bits = pieces.map("shift_left", shifts).reduce("sum", [x.rank]).squeeze(x.rank)
    return _reinterpreted(bits.cast(_INTEGERS_BY_WIDTH[target.itemsize]), target)


@lowers(aten.permute.default, aten.permute_copy.default)
def permute(ctx: Context, x: Tensor, order: Sequence[int]) -> Tensor:
    if len(order) != x.rank:
        raise ShapeError(f"permute: the order {list(order)} does not list each axis of {x.type}")
    return x.transpose(wrap_axes(order, x.rank))


@lowers(aten.transpose.int, aten.transpose_copy.int)
def transpose(ctx: Context, x: Tensor, first: int, second: int) -> Tensor:
    first, second = wrap_axis(first, x.rank), wrap_axis(second, x.rank)
    return x if first == second else x.swap_axes(first, second)


@lowers(aten.t.default, aten.t_copy.default)
def t(ctx: Context, x: Tensor) -> Tensor:
    require_rank(x, "the operand of t()", 0, 1, 2)
    return transpose(ctx, x, 0, -1)


@lowers(aten.expand.default, aten.expand_copy.default)
def expand_view(ctx: Context, x: Tensor, shape: Sequence[Dim], *, implicit: bool = False) -> Tensor:
    entries = enumerate(shape, x.rank - len(shape))
    return expand(ctx, x, [x.shape[axis] if entry == -1 and axis >= 0 else entry for axis, entry in entries])


class SliceArguments(NamedTuple):
    """The arguments of a core slice."""

    axis: int
    start: Dim
    size: Dim
    step: int = 1


def slice_span(ctx: Context, x: Tensor, dim: int, start: "Dim | None", end: "Dim | None", step: int) -> SliceArguments:
    """Python's clamping, exact for every size."""
    axis = existing_axis(dim, x, "slice")
    extent, simplify = x.shape[axis], ctx.sizes.simplify
    if static_int(step) <= 0:
        raise ShapeError("slice step must be positive")

    def clamped(bound: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= _NO_END:
            return extent if bound > 0 else 0
        return simplify(dims.minimum(simplify(dims.maximum(from_end(ctx, bound, extent), 0)), extent))

    first, last = 0 if start is None else clamped(start), extent if end is None else clamped(end)
    length = last - first
    start, end = start or 0, _NO_END if end is None else end
    if isinstance(start, int) and isinstance(end, int) and start > -_NO_END and not start < 0 <= end < _NO_END:
        # The extent appears once in these, so that the size of a slice of a slice does not double in length.
        kept = simplify(dims.minimum(extent, -start)) if start < 0 else extent - start
        length = kept if end >= _NO_END else kept + end if end < 0 else simplify(dims.minimum(kept, end - start))
    return SliceArguments(axis, first, simplify(dims.ceil_div(simplify(dims.maximum(length, 0)), step)), step)


def select_span(ctx: Context, x: Tensor, dim: int, index: Dim) -> SliceArguments:
    axis = existing_axis(dim, x, "select")
    message = f"select(): index {dims.show(index)} out of range for {x.type} at dimension {axis}"
    ctx.sizes.require(x.shape[axis], ">=", index + 1, message, IndexError)
    ctx.sizes.require(x.shape[axis], ">=", -index, message, IndexError)
    return SliceArguments(axis, from_end(ctx, index, x.shape[axis]), 1)


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_view(ctx: Context, x: Tensor, dim: int, start: "Dim | None", end: "Dim | None", step: int) -> Tensor:
    return x.slice(*slice_span(ctx, x, dim, start, end, step))


@lowers(aten.select.int, aten.select_copy.int)
def select(ctx: Context, x: Tensor, dim: int, index: Dim) -> Tensor:
    span = select_span(ctx, x, dim, index)
    return x.slice(*span).squeeze(span.axis)


@lowers(aten.narrow.default, aten.narrow_copy.default)
def narrow(ctx: Context, x: Tensor, dim: int, start: Dim, length: Dim) -> Tensor:
    if x.rank == 0:
        raise ShapeError("narrow() cannot be applied to a 0-dim tensor")
    axis = wrap_axis(dim, x.rank)
    extent, require = x.shape[axis], ctx.sizes.require
    require(length, ">=", 0, "narrow(): length must be non-negative")
    for distance in (start, -start):
        require(extent, ">=", distance, "narrow(): start out of range", IndexError)
    start = from_end(ctx, start, extent)
    require(extent, ">=", start + length, "narrow(): start + length exceeds dimension size")
    return x.slice(axis, start, length)


def _fixed_count(ctx: Context, count: Callable[..., Dim], name: str, *sizes: Dim) -> int:
    """The number of results, given those sizes. It is part of the graph, so it stays what it was when traced."""
    symbolic, traced = count(*sizes), list(map(ctx.traced_value, sizes))
    fixed = ctx.sizes.hint(symbolic)
    if fixed is None and None not in traced:
        fixed = ctx.sizes.hint(count(*traced))
    if fixed is None:
        raise ShapeError(f"{name}: the number of results, {dims.show(symbolic)}, must be known at compile time")
    ctx.sizes.require_equal(symbolic, fixed, f"{name} was compiled for {fixed} results")
    return fixed


@lowers(aten.split_with_sizes.default, aten.split_with_sizes_copy.default, aten.unsafe_split_with_sizes.default)
def split_with_sizes(ctx: Context, x: Tensor, lengths: Sequence[Dim], dim: int) -> list[Tensor]:
    if x.rank == 0:
        raise ShapeError("split expects at least a 1-dimensional tensor")
    axis = wrap_axis(dim, x.rank)
    for length in lengths:
        ctx.sizes.require(length, ">=", 0, "split_with_sizes expects split_sizes have only non-negative entries")
    ctx.sizes.require_equal(sum(lengths), x.shape[axis], f"split_sizes must sum exactly to dim {axis} of {x.type}")
    return [x.slice(axis, start, end - start) for start, end in pairwise(accumulate(lengths, initial=0))]


@lowers(aten.split.Tensor, aten.split_copy.Tensor, aten.unsafe_split.Tensor)
def split(ctx: Context, x: Tensor, length: Dim, dim: int) -> list[Tensor]:
    axis = wrap_axis(dim, x.rank)
    extent = at_least_1d(x).shape[axis]
    ctx.sizes.require(length, ">=", dims.minimum(extent, 1), "split_size must be positive, or 0 for an empty dimension")
    count = 1
    if x.rank and length != 0:
        count = _fixed_count(
            ctx, lambda size, each: dims.maximum(dims.ceil_div(size, each), 1), "split", x.shape[axis], length
        )
    return split_with_sizes(ctx, x, [*[length] * (count - 1), extent - length * (count - 1)], dim)


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(ctx: Context, x: Tensor, dim: int) -> list[Tensor]:
    axis = existing_axis(dim, x, "unbind")
    return [
        select(ctx, x, axis, index) for index in range(_fixed_count(ctx, lambda size: size, "unbind", x.shape[axis]))
    ]


class Diagonal(NamedTuple):
    """A diagonal, as positions in a tensor whose two axes were moved last and merged."""

    order: list[int]
    positions: Tensor


def locate_diagonal(ctx: Context, shape: Sequence[Dim], offset: Dim, first: int, second: int) -> Diagonal:
    first, second = wrap_axis(first, len(shape)), wrap_axis(second, len(shape))
    if first == second:
        raise ShapeError(f"diagonal dimensions cannot be identical {first}, {second}")
    row, column = dims.maximum(-offset, 0), dims.maximum(offset, 0)
    length = dims.maximum(dims.minimum(shape[first] - row, shape[second] - column), 0)
    order = [*(axis for axis in range(len(shape)) if axis not in (first, second)), first, second]
    return Diagonal(order, ctx.iota(length) * (shape[second] + 1) + (row * shape[second] + column))


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(ctx: Context, x: Tensor, offset: Dim, first: int, second: int) -> Tensor:
    order, positions = locate_diagonal(ctx, x.shape, offset, first, second)
    return flatten(ctx, x.transpose(order), -2, -1).take(x.rank - 2, positions)


def unfold_positions(ctx: Context, extent: Dim, size: Dim, step: Dim) -> Tensor:
    """[windows, size]."""
    ctx.sizes.require(extent, ">=", size, "unfold: the size cannot be larger than the dimension")
    ctx.sizes.require(step, ">=", 1, "unfold: the step must be positive")
    return (ctx.iota(dims.floor_div(extent - size, step) + 1) * step).unsqueeze(1) + ctx.iota(size)


@lowers(aten.unfold.default, aten.unfold_copy.default)
def unfold(ctx: Context, x: Tensor, dim: int, size: Dim, step: Dim) -> Tensor:
    axis, data = wrap_axis(dim, x.rank), at_least_1d(x)
    windows = data.take(axis, unfold_positions(ctx, data.shape[axis], size, step))
    return windows.move_axis(axis + 1, -1) if x.rank else windows.slice(0, 0, 1).squeeze(0)
