"""Distances between rows, and their gradients."""

import math

from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import aten, require_rank, static_float
from fxlower.frontend.aten.assembly import add_at
from fxlower.frontend.aten.reductions import p_norm
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.rules.promotion import accept, align, same_dtype
from fxlower.ir import DType, ShapeError, dims
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import REALS

_MOST_ROWS_COMPARED_DIRECTLY = 25


def _length(gap: Tensor, order: float) -> Tensor:
    """The norm along the last axis. Unlike the 0-norm, a count of differences passes NaN on."""
    if order == 0:
        gap, order = floats.ceil(gap.map("abs")).map("minimum", 1), 1
    return p_norm(gap, order, [gap.rank - 1]).squeeze(gap.rank - 1)


@lowers(aten._cdist_forward.default)
def cdist(ctx: Context, a: Tensor, b: Tensor, order: Operand, mode: int | None) -> Tensor:
    same_dtype(a, b, accepted=REALS)
    if min(a.rank, b.rank) < 2 or static_float(order) < 0:
        raise ShapeError(f"cdist needs matrices and a non-negative p, not {a.type}, {b.type} and {order}")
    ctx.sizes.require_equal(a.shape[-1], b.shape[-1], "X1 and X2 must have the same number of columns")
    has_many_rows = any((ctx.sizes.hint(x.shape[-2]) or 0) > _MOST_ROWS_COMPARED_DIRECTLY for x in (a, b))
    if order == 2 and (mode == 1 or (not mode and has_many_rows)):
        distances: Tensor = ctx.call(aten._euclidean_dist.default, a, b)
        return distances
    a, b = align(ctx, a.unsqueeze(a.rank - 1), b.unsqueeze(b.rank - 2))
    gap = a - b
    if order == math.inf:  # Unlike pdist's, this maximum skips NaN.
        gap = floats.is_nan(gap).where(0, gap)
    return _length(gap, static_float(order))


def _distance_gradient(grad: Tensor, gap: Tensor, distance: Tensor, order: float) -> Tensor:
    """The gradient with respect to each coordinate of the gap between two points."""
    size = gap.map("abs")
    if order in (0, 1, math.inf):
        counts = size.eq(distance).cast(gap.dtype) if order == math.inf else order
        return grad * floats.sign(gap) * counts
    share = gap / distance if order == 2 else floats.sign(gap) * (size / distance).map("pow", order - 1)
    return gap.eq(0).where(0, grad * share)


@lowers(aten._cdist_backward.default)
def cdist_backward(ctx: Context, grad: Tensor, a: Tensor, b: Tensor, order: Operand, distances: Tensor) -> Tensor:
    dtype = same_dtype(grad, a, b, accepted=REALS)
    if 0 in (a.numel, b.numel):
        return ctx.full(a.shape, 0, dtype)  # Only here is the batch not broadcast.
    gap, last = a.unsqueeze(a.rank - 1) - b.unsqueeze(b.rank - 2), grad.rank
    pulls = _distance_gradient(grad.unsqueeze(last), gap, distances.unsqueeze(last), static_float(order))
    return pulls.reduce("sum", [last - 1]).squeeze(last - 1)


def _pairs(ctx: Context, x: Tensor) -> tuple[Tensor, Tensor]:
    """The two rows of each pair. Counted from the last, the pairs come in runs of length 1, 2, 3 ..."""
    accept(x.dtype, REALS)
    require_rank(x, "the input", 2)
    count = dims.floor_div(x.shape[0] * (x.shape[0] - 1), 2)
    back, last = ctx.scalar(count - 1, DType.I64) - ctx.iota(count), ctx.scalar(x.shape[0] - 1, DType.I64)
    length = (((back * 8 + 1).cast(DType.F64).map("sqrt") + 1) / 2).cast(DType.I64)
    return last - length, last - (back - length * (length - 1) / 2)


@lowers(aten._pdist_forward.default)
def pdist(ctx: Context, x: Tensor, order: Operand) -> Tensor:
    first, second = _pairs(ctx, x)
    return _length(x.take(0, first) - x.take(0, second), static_float(order))


@lowers(aten._pdist_backward.default)
def pdist_backward(ctx: Context, grad: Tensor, x: Tensor, order: Operand, distances: Tensor) -> Tensor:
    first, second = _pairs(ctx, x)
    gap = x.take(0, first) - x.take(0, second)
    pulls = _distance_gradient(grad.unsqueeze(1), gap, distances.unsqueeze(1), static_float(order))
    return add_at(ctx, pulls, 0, first, x.shape[0]) - add_at(ctx, pulls, 0, second, x.shape[0])
