"""Ops that rest on order: sorting, selection by rank, and searching."""

from functools import partial

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import at_least_1d, aten, wrap_axis
from fxlower.frontend.aten.reductions import orderable, require_elements
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.rules.promotion import ARITHMETIC, accept, convert, result_type
from fxlower.ir import Dim, DType, ShapeError, dims
from fxlower.ops import Operand, Tensor

_LONGEST_SEARCH = 2**32


def _order(x: Tensor, axis: int, count: Dim, largest: bool = False) -> Tensor:
    return orderable(x).apply(ops.Topk(axis, count, largest))


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    ctx: Context, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    axis, line = wrap_axis(dim, x.rank), at_least_1d(x)
    order = _order(line, axis, line.shape[axis], descending)
    return line.gather(axis, order).reshape(x.shape), order.reshape(x.shape)


@lowers(aten.topk.default)
def topk(ctx: Context, x: Tensor, k: Dim, dim: int, largest: bool, in_order: bool) -> tuple[Tensor, Tensor]:
    accept(x.dtype, ARITHMETIC)
    axis, line = wrap_axis(dim, x.rank), at_least_1d(x)
    order = _order(line, axis, k if x.rank else dims.maximum(k, 1), largest)
    shape = order.shape if x.rank else ()
    return line.gather(axis, order).reshape(shape), order.reshape(shape)


def _line(ctx: Context, x: Tensor, dim: int) -> tuple[Tensor, int]:
    accept(x.dtype, ARITHMETIC)
    axis, line = wrap_axis(dim, x.rank), at_least_1d(x)
    require_elements(ctx, line, [axis], IndexError)
    return line, axis


def _picked(x: Tensor, axis: int, position: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = at_least_1d(x).gather(axis, position)
    return (values, position) if keepdim and x.rank else (values.squeeze(axis), position.squeeze(axis))


@lowers(aten.kthvalue.default)
def kthvalue(ctx: Context, x: Tensor, k: Dim, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    line, axis = _line(ctx, x, dim)
    ctx.sizes.require(k, ">=", 1, "kthvalue(): selected number k out of range")
    return _picked(x, axis, _order(line, axis, k).slice(axis, k - 1, 1), keepdim)


def _median(skips_nan: bool, ctx: Context, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The lower of the two middles. NaNs sort last."""
    line, axis = _line(ctx, x, dim)
    numbers = (~floats.is_nan(line.widened())).cast(DType.I64).reduce("sum", [axis])
    rank = (numbers - 1) / 2
    if not skips_nan:
        rank = (numbers < line.shape[axis]).where(numbers, rank)
    return _picked(x, axis, _order(line, axis, line.shape[axis]).gather(axis, rank), keepdim)


def _median_of_all(skips_nan: bool, ctx: Context, x: Tensor) -> Tensor:
    """The median of all elements. That of none is NaN, converted to the dtype."""
    nothing = 1 - dims.minimum(x.numel, 1)
    return _median(skips_nan, ctx, x.reshape([x.numel]).pad([(0, nothing)], float("nan")), 0, False)[0]


lowers(aten.median.dim)(partial(_median, False))
lowers(aten.nanmedian.dim)(partial(_median, True))
lowers(aten.median.default)(partial(_median_of_all, False))
lowers(aten.nanmedian.default)(partial(_median_of_all, True))


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    ctx: Context,
    sequence: Tensor,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Eager's bisection, step for step, so that even a sequence that is not sorted gives eager's answer."""
    if side not in (None, "left", "right") or (side == "left" and right) or sequence.rank == 0:
        raise ShapeError("searchsorted needs a sequence with a dimension, and one side: 'left' or 'right'")
    dtype, axis, length = accept(result_type(sequence, values), ARITHMETIC), sequence.rank - 1, sequence.shape[-1]
    sequence, wanted = sequence.cast(dtype).widened(), convert(ctx, values, dtype).widened()
    if sorter is not None:
        ctx.sizes.require_same_shape(sorter.shape, sequence.shape, "the sorter must have the sequence's shape")
        sequence = ctx.call(aten.gather.default, sequence, axis, sorter)
    if axis:
        ctx.sizes.require_same_shape(wanted.shape[:-1], sequence.shape[:-1], "the leading dimensions must match")
    ctx.sizes.require(_LONGEST_SEARCH, ">=", length, "the sequence is too long to search")
    low, high = ctx.full(wanted.shape, 0, DType.I64), ctx.full(wanted.shape, length, DType.I64)
    for _ in range(int(min(ctx.sizes.range(length).high, _LONGEST_SEARCH)).bit_length()):
        middle = (low + high).map("shift_right", 1)
        probe = sequence.gather(axis, middle) if axis else sequence.take(0, middle)
        found = (probe > wanted if right or side == "right" else probe >= wanted) | low.eq(high)
        low, high = found.where(low, middle + 1), found.where(middle, high)
    return low.cast(DType.I32 if out_int32 else DType.I64)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(
    ctx: Context, values: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    if boundaries.rank != 1:
        raise ShapeError(f"boundaries tensor must be 1 dimension, but got {boundaries.type}")
    return searchsorted(ctx, boundaries, values, out_int32=out_int32, right=right)


@lowers(aten.mode.default)
def mode(ctx: Context, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The smallest of the commonest values: the first of the longest runs in sorted order."""
    line, axis = _line(ctx, x, dim)
    order, place = _order(line, axis, line.shape[axis]), ctx.iota(line.shape[axis])
    values = line.widened().gather(axis, order)
    runs = values.ne(values.take(axis, place - 1)).cast(DType.I64).apply(ops.Scan("sum", axis))
    runs -= runs.slice(axis, 0, 1)
    lengths = ctx.full(line.shape, 0, DType.I64).scatter(axis, runs, ctx.full(line.shape, 1, DType.I64), "add")
    last = lengths.apply(ops.Scan("sum", axis)).gather(axis, lengths.apply(ops.ArgReduce("max", axis))) - 1
    return _picked(x, axis, order.gather(axis, last), keepdim)
