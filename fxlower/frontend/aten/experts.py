"""Grouped matrix products, and the counting that routes rows to their groups."""

from fxlower import ops
from fxlower.frontend.aten.arguments import aten, require_rank, static_float, static_int
from fxlower.frontend.aten.indexing import INDEX_DTYPES
from fxlower.frontend.lowering import Context, Unsupported, lowers, lowers_named
from fxlower.frontend.rules.promotion import accept, same_dtype
from fxlower.ir import Dim, DType
from fxlower.ops import Operand, Tensor
from fxlower.ops.groups import over_groups
from fxlower.runtime.dtypes import FLOATS, INTEGERS, REALS


@lowers(aten._grouped_mm.default)
def grouped_mm(
    ctx: Context, a: Tensor, b: Tensor, offsets: Tensor | None, bias: Tensor | None, out_dtype: object
) -> Tensor:
    """The offsets cut the matrix among the factors along its free axis, or two matrices along their shared one."""
    if bias is not None or (offsets is None) != (a.rank == b.rank == 3):
        raise Unsupported("eager refuses these arguments")
    if offsets is None:
        return ctx.call(aten.bmm.default, a, b)  # type: ignore[no-any-return]
    if a.rank == 3:
        return rows_times_matrices(ctx, b.swap_axes(0, 1), a.swap_axes(1, 2), offsets).swap_axes(0, 1)
    if b.rank == 3:
        return rows_times_matrices(ctx, a, b, offsets)
    return _outer_products(ctx, a.swap_axes(0, 1), b, offsets)


@lowers_named("transformers::grouped_mm_fallback")
def rows_times_matrices(ctx: Context, x: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    """x [S, K] and matrices [G, K, N]. Rows after the last offset give zeros."""
    dtype, ends = same_dtype(x, matrices, accepted=FLOATS), _ends(offsets)
    product = x.apply(ops.GroupedMatmul(), matrices.swap_axes(1, 2), ends)
    return _is_in_a_group(ctx.iota(x.shape[0]), ends).where(product, 0).cast(dtype)


@lowers_named("transformers::grouped_mm_fallback_backward")
def gradients(ctx: Context, x: Tensor, matrices: Tensor, offsets: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return rows_times_matrices(ctx, grad, matrices.swap_axes(1, 2), offsets), _outer_products(ctx, x, grad, offsets)


def _outer_products(ctx: Context, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """For each group, the transpose of its rows of `left` times its rows of `right`."""
    dtype, ends, rows = same_dtype(left, right, accepted=FLOATS), _ends(offsets), left.shape[0]
    ctx.sizes.require_equal(right.shape[0], rows, "the factors of a grouped product must have one depth")

    def step(group: Tensor, places: Tensor, total: Tensor, ends: Tensor, *factors: Tensor) -> Tensor:
        is_own = _is_in_a_group(places, ends.map("minimum", rows))
        a, b = (is_own.where(each.take(0, places), 0) for each in factors)
        return total.scatter(0, group.reshape([1, 1, 1]), (a.swap_axes(0, 1) @ b).unsqueeze(0), "add")

    zeros = ctx.full([ends.numel, left.shape[1], right.shape[1]], 0, dtype.widened)
    return over_groups(ends, rows, zeros, [ends, left, right], step).cast(dtype)


def _ends(offsets: Tensor) -> Tensor:
    accept(offsets.dtype, INDEX_DTYPES)
    require_rank(offsets, "the offsets", 1)
    ends = offsets.cast(DType.I64)
    (ends >= ends.pad([(1, 0)]).slice(0, 0, ends.numel)).check(RuntimeError, "the offsets of groups must not fall")
    return ends


def _is_in_a_group(rows: Tensor, ends: Tensor) -> Tensor:
    return (rows < ends.slice(0, ends.numel - 1, 1)).unsqueeze(1)


@lowers(aten.histc.default)
def histc(ctx: Context, x: Tensor, bins: Dim, low: Operand, high: Operand) -> Tensor:
    """Elements outside the range are not counted. A range of nothing stands for that of the elements."""
    accept(x.dtype, REALS)
    bins, low, high, x = static_int(bins), static_float(low), static_float(high), x.reshape([x.numel])
    if bins <= 0 or not 0 <= high - low < float("inf"):
        raise Unsupported("eager refuses these arguments")
    first, last = (ctx.scalar(each, DType.F64) for each in (low, high))
    if low == high:
        is_empty = ctx.scalar(x.numel, DType.I64).eq(0)
        first, last = (is_empty.where(first, x.reduce(kind, [0]).cast(DType.F64)) for kind in ("min", "max"))
        ((first - first) + (last - last)).eq(0).check(RuntimeError, "torch.histc: the range is not finite")
        margin = first.eq(last).cast(DType.F64)
        first, last = first - margin, last + margin
    first, last = first.cast(x.dtype), last.cast(x.dtype)
    place = ((x - first) * bins / (last - first)).cast(DType.I64).map("minimum", bins - 1)
    return _totals(ctx, bins, place, ((first <= x) & (x <= last)).cast(x.dtype))


@lowers(aten.bincount.default)
def bincount(ctx: Context, x: Tensor, weights: Tensor | None, least: Dim) -> Tensor:
    accept(x.dtype, INTEGERS)
    require_rank(x, "the input of bincount", 1)
    ctx.sizes.require(least, ">=", 0, "minlength should be >= 0")
    (x >= 0).check(RuntimeError, "bincount only supports 1-d non-negative integral inputs")
    places = x.cast(DType.I64)
    length = ctx.item((places + 1).reduce("max", [0]).map("maximum", least))
    ctx.sizes.require(length, ">=", least, "bincount gives at least `minlength` counts")
    if weights is None:
        return _totals(ctx, length, places, ctx.full(x.shape, 1, DType.I64))
    return _totals(ctx, length, places, weights.cast(DType.F32 if weights.dtype is DType.F32 else DType.F64))


def _totals(ctx: Context, length: Dim, places: Tensor, amounts: Tensor) -> Tensor:
    return ctx.full([length], 0, amounts.dtype).scatter(0, places, amounts, "add")
