"""Reads and writes at positions given by data. Core ops clamp, so each lowering first checks as eager would."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fxlower.frontend.aten.arguments import at_least_1d, aten, require_rank, with_dim, wrap_axis
from fxlower.frontend.aten.assembly import add_at, inverse_permutation
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import (
    ARITHMETIC,
    accept,
    align,
    broadcast_together,
    convert_checked,
    expand,
    is_tensor,
    same_dtype,
)
from fxlower.ir import Dim, DType, Shape, ShapeError, dims
from fxlower.ops import Operand, Scan, Tensor, broadcast_shapes, concat, full, iota
from fxlower.ops.indexing import Combine

INDEX_DTYPES = (DType.I64, DType.I32)
_MASK_DTYPES = (DType.BOOL, DType.U8)
_COMBINES: dict[str, Combine] = {
    "sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amin": "min", "amax": "max",
}  # fmt: skip


def checked(indices: Tensor, size: Dim, error: type[Exception], what: str, *, wraps: bool = False) -> Tensor:
    """Indices as non-negative i64, after a check that raises `error` for one that is out of range."""
    accept(indices.dtype, INDEX_DTYPES)
    indices = indices.cast(DType.I64)
    if wraps:
        indices = (indices < 0).where(indices + size, indices)
    ((indices >= 0) & (indices < size)).check(error, f"index out of range in {what} with size {dims.show(size)}")
    return indices


def combine_at(x: Tensor, axis: int, indices: Tensor, updates: Tensor, combine: Combine) -> Tensor:
    """A scatter on any dtype."""
    if combine == "replace":
        return x.scatter(axis, indices, updates)
    working, count = DType.I64 if x.dtype is DType.BOOL else x.dtype.widened, indices.shape[axis]
    if working is x.dtype or indices.numel != count or 2 * dims.typical(count) > dims.typical(x.shape[axis]):
        return x.cast(working).scatter(axis, indices, updates.cast(working), combine).cast(x.dtype)
    # Only the slices that change are widened. Of the updates that share an index, the last stands for all.
    places = indices.reshape([count])
    lasts = full(x.builder, [x.shape[axis]], 0, DType.I64).scatter(0, places, iota(x.builder, count)).take(0, places)
    totals = (
        x.take(axis, places).cast(working).scatter(axis, lasts.reshape(indices.shape), updates.cast(working), combine)
    )
    return x.scatter(axis, indices, totals.cast(x.dtype))


def _reduce_at(
    ctx: Context, x: Tensor, axis: int, indices: Tensor, updates: Tensor, how: str, with_self: bool
) -> Tensor:
    if how not in _COMBINES or (how == "mean" and x.dtype is DType.BOOL):
        raise Unsupported(f"the reduction {how!r} is not defined here")
    combine = _COMBINES[how]
    if not with_self:
        neutral = {"add": 0, "mul": 1, "min": x.dtype.highest, "max": x.dtype.lowest}[combine]
        x = x.scatter(axis, indices, ctx.full(updates.shape, neutral, x.dtype))
    total = combine_at(x, axis, indices, updates, combine)
    if how != "mean":
        return total
    counts = ctx.full(x.shape, int(with_self), DType.I64).scatter(
        axis, indices, ctx.full(updates.shape, 1, DType.I64), "add"
    )
    rounding = None if x.dtype.is_float else "floor"
    mean: Tensor = ctx.call(aten.div.Tensor_mode, total, counts.map("maximum", 1).cast(x.dtype), rounding_mode=rounding)
    return mean


def _index_vector(index: Tensor) -> Tensor:
    if index.rank > 1:
        raise IndexError(f"the index is supposed to be a vector, but it is {index.type}")
    return at_least_1d(index)


@lowers(aten.index_select.default)
def index_select(ctx: Context, x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, data = wrap_axis(dim, x.rank), at_least_1d(x)
    error = RuntimeError if axis == 1 else IndexError  # Eager has a kernel of its own for that axis.
    picked = data.take(axis, checked(_index_vector(index), data.shape[axis], error, f"index_select: dimension {axis}"))
    return picked if x.rank else picked.reshape([])


@lowers(aten.take.default)
def take(ctx: Context, x: Tensor, index: Tensor) -> Tensor:
    accept(index.dtype, [DType.I64])
    return x.reshape([x.numel]).take(0, checked(index, x.numel, IndexError, "take: a tensor", wraps=True))


@lowers(aten.put.default)
def put(ctx: Context, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    same_dtype(x, source)
    accept(index.dtype, [DType.I64])
    ctx.sizes.require(source.numel, "==", index.numel, "put: source and index must have as many elements", IndexError)
    index = checked(index.reshape([index.numel]), x.numel, IndexError, "put: a tensor", wraps=True)
    written = combine_at(
        x.reshape([x.numel]), 0, index, source.reshape(index.shape), "add" if accumulate else "replace"
    )
    return written.reshape(x.shape)


class _Slices(NamedTuple):
    """The operands of a scatter of whole slices."""

    x: Tensor
    axis: int
    indices: Tensor
    updates: Tensor


def _slices(x: Tensor, dim: int, index: Tensor, source: Tensor, error: type[Exception], name: str) -> _Slices:
    same_dtype(x, source)
    axis, x, source, index = wrap_axis(dim, x.rank), at_least_1d(x), at_least_1d(source), _index_vector(index)
    message = f"{name}: the source must have one slice of self for each index"
    x.sizes.require_same_shape(source.shape, tuple(with_dim(x.shape, axis, index.numel)), message)
    index = checked(index, x.shape[axis], error, f"{name}: dimension {axis}")
    return _Slices(x, axis, index.reshape(with_dim([1] * x.rank, axis, index.numel)), source)


@lowers(aten.index_copy.default)
def index_copy(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    accept(index.dtype, [DType.I64])
    return combine_at(*_slices(x, dim, index, source, IndexError, "index_copy"), "replace").reshape(x.shape)


@lowers(aten.index_add.default)
def index_add(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1) -> Tensor:
    # Eager hands this case to scatter_add, whose error has another type.
    as_scatter = x.rank > 1 and wrap_axis(dim, x.rank) in (0, x.rank - 1) and index.dtype is DType.I64 and alpha == 1
    if alpha != 1:
        source = ctx.call(aten.mul.Tensor, source, convert_checked(ctx, alpha, source.dtype))
    error = RuntimeError if as_scatter else IndexError
    return combine_at(*_slices(x, dim, index, source, error, "index_add"), "add").reshape(x.shape)


@lowers(aten.index_reduce.default)
def index_reduce(
    ctx: Context, x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    accept(x.dtype, ARITHMETIC)
    if how not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(f"index_reduce(): Expected reduce to be one of prod, mean, amax or amin but got {how}")
    return _reduce_at(ctx, *_slices(x, dim, index, source, IndexError, "index_reduce"), how, include_self).reshape(
        x.shape
    )


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(ctx: Context, x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    accept(index.dtype, [DType.I64])
    if is_tensor(value):
        require_rank(value, "the value", 0)
    axis, data = wrap_axis(dim, x.rank), at_least_1d(x)
    index = checked(_index_vector(index), data.shape[axis], IndexError, f"index_fill: dimension {axis}", wraps=True)
    filled = convert_checked(ctx, value, x.dtype).broadcast(with_dim(data.shape, axis, index.numel))
    return data.scatter(axis, index.reshape(with_dim([1] * data.rank, axis, index.numel)), filled).reshape(x.shape)


def _crop(x: Tensor, shape: Sequence[Dim], name: str) -> Tensor:
    if x.rank != len(shape):
        raise ShapeError(f"Index tensor must have the same number of dimensions as {name}, which is {x.type}")
    for axis, size in enumerate(shape):
        x.sizes.require(x.shape[axis], ">=", size, f"the index must be no larger than {name} at dimension {axis}")
        x = x.slice(axis, 0, size)
    return x


def _corner(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The part of `x` that an index tensor reaches: it may be smaller along the other axes."""
    return _crop(x, with_dim(index.shape, axis, x.shape[axis]) if index.rank == x.rank else index.shape, "self")


@lowers(aten.gather.default)
def gather(ctx: Context, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    axis, data = wrap_axis(dim, x.rank), at_least_1d(x)
    if index.numel == 0:
        return ctx.full(index.shape, 0, x.dtype)
    indices = checked(at_least_1d(index), data.shape[axis], RuntimeError, f"gather: dimension {axis}")
    return _corner(data, axis, indices).gather(axis, indices).reshape(index.shape)


def _scatter(
    ctx: Context, x: Tensor, dim: int, index: Tensor, source: Operand, how: str | None, with_self: bool
) -> Tensor:
    axis, data = wrap_axis(dim, x.rank), at_least_1d(x)
    if index.numel == 0:
        return x
    indices = checked(at_least_1d(index), data.shape[axis], RuntimeError, f"scatter: dimension {axis}")
    if is_tensor(source):
        same_dtype(x, source)
        updates = _crop(at_least_1d(source), indices.shape, "src")
    else:
        updates = convert_checked(ctx, source, x.dtype).broadcast(indices.shape)
    corner = _corner(data, axis, indices)
    if how is None:
        corner = corner.scatter(axis, indices, updates)
    else:
        corner = _reduce_at(ctx, corner, axis, indices, updates, how, with_self)
    return _with_corner(data, corner).reshape(x.shape)


def _with_corner(x: Tensor, corner: Tensor, axis: int = 0) -> Tensor:
    """The inverse of `_crop`."""
    if axis == x.rank:
        return corner
    return x.with_slice(_with_corner(x.slice(axis, 0, corner.shape[axis]), corner, axis + 1), axis, 0)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(ctx: Context, x: Tensor, dim: int, index: Tensor, source: Operand, *, reduce: str | None = None) -> Tensor:
    return _scatter(ctx, x, dim, index, source, reduce, True)


lowers(aten.scatter_add.default)(partial(scatter, reduce="add"))


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    ctx: Context, x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True
) -> Tensor:
    return _scatter(ctx, x, dim, index, source, how, include_self)


class _Selection(NamedTuple):
    """Advanced indexing, reduced to one index tensor along one axis."""

    order: list[int]
    """The permutation that makes the indexed axes neighbours."""
    merged: Tensor
    """The data, permuted, with those axes merged."""
    axis: int
    positions: Tensor

    @property
    def shape(self) -> Shape:
        return tuple(with_dim(self.merged.shape, self.axis, *self.positions.shape))


def _check_mask(ctx: Context, mask: Tensor, sizes: Sequence[Dim]) -> None:
    if mask.rank > len(sizes):
        raise IndexError(f"too many indices: the mask {mask.type} has more dimensions than are left")
    for have, want in zip(mask.shape, sizes, strict=False):
        ctx.sizes.require(have, "==", want, "The shape of the mask does not match the indexed tensor", IndexError)


def _index_per_axis(ctx: Context, x: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """A mask stands for the coordinates of its true elements."""
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASK_DTYPES:
            expanded.append(index)
            continue
        if index.rank == 0:
            raise Unsupported("a mask has no axes")
        _check_mask(ctx, index, x.shape[len(expanded) :])
        coordinates = ctx.nonzero(index.cast(DType.BOOL))
        expanded += [coordinates.slice(1, column, 1).squeeze(1) for column in range(index.rank)]
    if len(expanded) > x.rank:
        raise IndexError(f"too many indices for tensor of dimension {x.rank} (got {len(expanded)})")
    if all(index is None for index in expanded):
        raise Unsupported("it has no index")
    return {axis: index for axis, index in enumerate(expanded) if index is not None}


def _select(ctx: Context, x: Tensor, indices: Sequence[Tensor | None], *, trusted: bool = False) -> _Selection:
    per_axis = _index_per_axis(ctx, x, indices)
    axes, others = list(per_axis), [axis for axis in range(x.rank) if axis not in per_axis]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    aligned = align(ctx, *per_axis.values())
    shape = broadcast_shapes(ctx.sizes, *(index.shape for index in aligned))
    positions = None
    for axis, index in zip(axes, aligned, strict=True):
        size = x.shape[axis]
        if trusted or dims.product(shape) == 0:
            index = (index < 0).where(index + size, index).cast(DType.I64)
        else:
            index = checked(index, size, IndexError, f"dimension {axis}", wraps=True)
        positions = index if positions is None else positions * size + index
    assert positions is not None
    order, rest = [*others[:first], *axes, *others[first:]], [x.shape[axis] for axis in others]
    merged = x.transpose(order).reshape([*rest[:first], dims.product(x.shape[axis] for axis in axes), *rest[first:]])
    return _Selection(order, merged, first, positions)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def advanced_index(ctx: Context, x: Tensor, indices: Sequence[Tensor | None], *, trusted: bool = False) -> Tensor:
    """Eager checks `_unsafe_index` too."""
    selection = _select(ctx, x, indices, trusted=trusted)
    return selection.merged.take(selection.axis, selection.positions)


@lowers(aten.index_put.default, aten._unsafe_index_put.default, aten._index_put_impl.default)
def index_put(
    ctx: Context, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool = False
) -> Tensor:
    same_dtype(x, values)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in _MASK_DTYPES and values.numel == 1:
        # One value for all of a mask needs no coordinates, and so no size that depends on data.
        (axis, mask), value = given[0], values.reshape([])
        _check_mask(ctx, mask, x.shape[axis:])
        mask = mask.cast(DType.BOOL).reshape([*mask.shape, *[1] * (x.rank - axis - mask.rank)])
        return mask.where(ctx.call(aten.add.Tensor, x, value) if accumulate else value, x)
    order, merged, axis, positions = selection = _select(ctx, x, indices)
    while values.rank > len(selection.shape):
        values = values.squeeze(0)
    updates = expand(ctx, values, selection.shape).reshape(with_dim(merged.shape, axis, positions.numel))
    positions = positions.reshape(with_dim([1] * merged.rank, axis, positions.numel))
    written = combine_at(merged, axis, positions, updates, "add" if accumulate else "replace")
    return written.reshape(x.shape[each] for each in order).transpose(inverse_permutation(order))


def _clamped(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    pairs = zip(indices, x.shape, strict=False)
    return [
        None if i is None else i.cast(DType.I64).map("maximum", -size).map("minimum", size - 1) for i, size in pairs
    ]


@lowers(aten._unsafe_masked_index.default)
def masked_index(ctx: Context, x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: Operand) -> Tensor:
    picked = advanced_index(ctx, x, _clamped(x, indices), trusted=True)
    return mask.cast(DType.BOOL).where(picked, convert_checked(ctx, fill, x.dtype))


@lowers(aten._unsafe_masked_index_put_accumulate.default)
def masked_accumulate(
    ctx: Context, x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor
) -> Tensor:
    return x if x.numel == 0 else index_put(ctx, x, _clamped(x, indices), mask.cast(DType.BOOL).where(values, 0), True)


@lowers(aten.nonzero.default)
def nonzero(ctx: Context, x: Tensor) -> Tensor:
    return ctx.nonzero(x.cast(DType.BOOL))


@lowers(aten.nonzero_static.default)
def nonzero_static(ctx: Context, x: Tensor, *, size: Dim, fill_value: Dim = -1) -> Tensor:
    found = x.cast(DType.BOOL).reshape([x.numel])
    rows = found.where(found.cast(DType.I64).apply(Scan("sum", 0)) - 1, size)
    # The last row takes all that is false or does not fit, and is dropped.
    flat = ctx.full([size + 1], -1, DType.I64).scatter(0, rows, ctx.iota(x.numel)).slice(0, 0, size).unsqueeze(1)
    columns = [(flat / dims.product(x.shape[axis + 1 :])).map("rem", x.shape[axis]) for axis in range(x.rank)]
    return (flat < 0).where(fill_value, concat(columns, 1) if columns else flat.slice(1, 0, 0))


@lowers(aten.masked_select.default)
def masked_select(ctx: Context, x: Tensor, mask: Tensor) -> Tensor:
    accept(mask.dtype, [DType.BOOL])
    x, mask = (each.reshape([each.numel]) for each in broadcast_together(ctx, x, mask))
    return x.take(0, ctx.nonzero(mask).squeeze(1))


@lowers(aten.masked_scatter.default)
def masked_scatter(ctx: Context, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    same_dtype(x, source)
    accept(mask.dtype, [DType.BOOL])
    x, mask = broadcast_together(ctx, x, mask)
    taken = mask.reshape([x.numel]).cast(DType.I64).apply(Scan("sum", 0))
    (taken <= source.numel).check(RuntimeError, "Number of elements of source < number of ones in mask")
    return mask.where(source.reshape([source.numel]).take(0, (taken - 1).reshape(x.shape)), x)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(ctx: Context, grad: Tensor, mask: Tensor, shape: Sequence[Dim]) -> Tensor:
    grad, mask = (each.reshape([each.numel]) for each in broadcast_together(ctx, grad, mask))
    count = dims.product(shape)
    places = mask.where(mask.cast(DType.I64).apply(Scan("sum", 0)) - 1, count)
    return ctx.full([count + 1], 0, grad.dtype).scatter(0, places, grad).slice(0, 0, count).reshape(shape)


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(ctx: Context, repeats: Tensor, *, output_size: "Dim | None" = None) -> Tensor:
    """Each position, as often as `repeats` says. A result's entry counts the runs that end at or before it."""
    dtype, repeats = accept(repeats.dtype, INDEX_DTYPES), repeats.cast(DType.I64)
    require_rank(repeats, "repeats", 1)
    (repeats >= 0).check(RuntimeError, "repeats can not be negative")
    total = repeats.reduce("sum", [0])
    if output_size is None:
        output_size = ctx.item(total)
        ctx.sizes.require(output_size, ">=", 0, "repeats can not be negative")
    else:
        total.eq(output_size).check(RuntimeError, "output_size does not match the sum of the repeats")
    ends = add_at(ctx, ctx.full(repeats.shape, 1, DType.I64), 0, repeats.apply(Scan("sum", 0)), output_size + 1)
    return ends.slice(0, 0, output_size).apply(Scan("sum", 0)).cast(dtype)
