"""Embedding tables, looked up one row at a time or in bags."""

from functools import partial

from fxlower import ops
from fxlower.frontend.aten.arguments import aten, require_rank
from fxlower.frontend.aten.assembly import add_at
from fxlower.frontend.aten.indexing import INDEX_DTYPES, checked
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import accept, same_dtype
from fxlower.ir import Dim, DType
from fxlower.ops import Tensor
from fxlower.runtime.dtypes import FLOATS

_SUM, _MEAN, _MAX = range(3)


@lowers(aten.embedding.default)
def embedding(ctx: Context, table: Tensor, indices: Tensor, padding: Dim, by_frequency: bool, sparse: bool) -> Tensor:
    require_rank(table, "the weight", 2)
    return table.take(0, checked(indices, table.shape[0], IndexError, "self: an embedding table"))


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    ctx: Context, grad: Tensor, indices: Tensor, rows: Dim, padding: Dim, by_frequency: bool
) -> Tensor:
    dtype, grad, indices = accept(grad.dtype, FLOATS), grad.widened(), indices.cast(DType.I64)
    if by_frequency:
        counts = add_at(ctx, ctx.full(indices.shape, 1, grad.dtype), 0, indices, rows)
        grad /= counts.unsqueeze(1).take(0, indices)
    if padding != -1:
        grad = indices.eq(padding).unsqueeze(indices.rank).where(0, grad)
    return add_at(ctx, grad, 0, indices, rows).cast(dtype)


def _bag_of_each(ctx: Context, offsets: Tensor, count: Dim) -> Tensor:
    """For each of `count` indices, the last bag that starts at or before it."""
    offsets = offsets.cast(DType.I64)
    before = offsets.take(0, ctx.iota(offsets.numel) - 1)
    in_order = (before <= offsets) & (offsets <= count) & (ctx.iota(offsets.numel).ne(0) | offsets.eq(0))
    in_order.check(RuntimeError, "offsets must start at 0, never fall, and stay within the indices")
    starts = add_at(ctx, ctx.full(offsets.shape, 1, DType.I64), 0, offsets, count + 1)
    return starts.slice(0, 0, count).apply(ops.Scan("sum", 0)) - 1


def _bag_maxima(ctx: Context, rows: Tensor, indices: Tensor, bag: Tensor, bags: Dim) -> tuple[Tensor, Tensor]:
    """Each bag's maximum.

    As in eager, a later row replaces an earlier only if it is greater: a NaN counts only in a bag's first row.
    """
    count, shape, column = indices.numel, [bags, rows.shape[1]], bag.unsqueeze(1)
    place = ctx.iota(count).unsqueeze(1)
    first = ctx.full([bags, 1], count, DType.I64).scatter(0, column, place, "min").take(0, bag)
    keys = rows.eq(rows).where(rows, place.eq(first).where(rows.like(float("inf")), float("-inf")))
    peaks = ctx.full(shape, float("-inf"), rows.dtype).scatter(0, column, keys, "max")
    winner = ctx.full(shape, count, DType.I64).scatter(
        0, column, keys.eq(peaks.take(0, bag)).where(place, count), "min"
    )
    return (winner < count).where(rows.gather(0, winner), 0), (winner < count).where(indices.take(0, winner), 0)


def _embedding_bag(
    for_backward: bool,
    ctx: Context,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: Dim,
) -> tuple[Tensor, ...]:
    """The bags; and for the backward pass each index's bag, each bag's size, and the row of each maximum."""
    dtype, index_dtype = (
        same_dtype(table, weights, accepted=FLOATS),
        same_dtype(indices, offsets, accepted=INDEX_DTYPES),
    )
    if (table.rank, indices.rank, offsets.rank) != (2, 1, 1) or (weights is not None and mode != _SUM):
        raise Unsupported("its operands are not a table and two vectors")
    bags = offsets.numel - int(has_last_offset)
    ctx.sizes.require(bags, ">=", 0, "include_last_offset: number of offset should be at least 1")
    indices = checked(indices, table.shape[0], RuntimeError, "embedding_bag: a table")
    owner, rows = _bag_of_each(ctx, offsets, indices.numel), table.take(0, indices).widened()
    if weights is not None:
        rows *= weights.widened().reshape([indices.numel, 1])
    # Padding goes to one more bag, which is dropped.
    bag = indices.eq(padding).where(bags, owner)
    bounds = offsets.cast(DType.I64).pad([(0, 1)], indices.numel).slice(0, 0, bags + 1)
    if ctx.sizes.is_at_least(-1, padding):
        counted, sizes = rows, bounds.slice(0, 1, bags) - bounds.slice(0, 0, bags)
    else:
        is_counted = indices.ne(padding).unsqueeze(1)
        counted, sizes = (
            is_counted.where(rows, 0),
            is_counted.cast(DType.I64).apply(ops.SegmentSum(), bounds).squeeze(1),
        )
    if mode == _MAX:
        result, winners = (each.slice(0, 0, bags) for each in _bag_maxima(ctx, rows, indices, bag, bags + 1))
    else:
        result, winners = counted.apply(ops.SegmentSum(), bounds), ctx.full([bags], 0, DType.I64)
    if mode == _MEAN:
        result /= sizes.map("maximum", 1).cast(result.dtype).unsqueeze(1)
    layouts = (ctx.example_layout(each) for each in (table, weights) if each is not None)
    is_dense = all(strides[-1] == 1 for _, strides in filter(None, layouts))
    if mode == _SUM and dtype in (DType.F32, DType.F16) and is_dense and ctx.sizes.is_at_least(-1, padding):
        owner = owner.slice(0, 0, 0)  # Eager's fast kernel leaves this out.
    if not for_backward:
        sizes = sizes.pad([(0, offsets.numel - bags)])
    return result.cast(dtype), *(each.cast(index_dtype) for each in (owner, sizes, winners))


lowers(aten._embedding_bag.default)(partial(_embedding_bag, True))
lowers(aten._embedding_bag_forward_only.default)(partial(_embedding_bag, False))


@lowers(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    ctx: Context,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owner: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: Dim,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: Dim,
) -> Tensor:
    if by_frequency:
        raise Unsupported("eager counts the frequencies of a bag's indices in a way of its own")
    dtype, grad = accept(grad.dtype, FLOATS), grad.widened()
    sizes = sizes.slice(0, 0, grad.shape[0]).unsqueeze(1)
    if mode == _MAX:
        zeros = ctx.full([rows, grad.shape[1]], 0, grad.dtype)
        return zeros.scatter(0, winners.cast(DType.I64), (sizes > 0).where(grad, 0), "add").cast(dtype)
    if mode == _MEAN:
        grad /= sizes.map("maximum", 1).cast(grad.dtype)
    shares = _gradient_of_each(ctx, grad, indices, offsets)
    if weights is not None:
        shares *= weights.widened().unsqueeze(1)
    return embedding_backward(ctx, shares, indices, rows, padding, False).cast(dtype)


def _gradient_of_each(ctx: Context, grad: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    bag = _bag_of_each(ctx, offsets, indices.numel)
    return (bag < grad.shape[0]).unsqueeze(1).where(grad.take(0, bag), 0)


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def sample_weights_backward(
    ctx: Context, grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, owner: Tensor, mode: int, padding: Dim
) -> Tensor:
    products = (
        _gradient_of_each(ctx, grad.widened(), indices, offsets) * table.take(0, indices.cast(DType.I64)).widened()
    )
    return indices.eq(padding).where(0, products.reduce("sum", [1]).squeeze(1)).cast(grad.dtype)
