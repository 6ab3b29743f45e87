"""The losses that check their data, which torch's decompositions do not, and distances."""

import math
from typing import NamedTuple

from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import along, at_least_1d, aten, require_rank, static_float
from fxlower.frontend.aten.assembly import add_at
from fxlower.frontend.aten.indexing import checked
from fxlower.frontend.aten.reductions import p_norm
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.promotion import accept, align, convert, expand, same_dtype
from fxlower.ir import Dim, DType, ShapeError, dims
from fxlower.ir.dtypes import FLOATS, REALS
from fxlower.ops import Operand, Tensor

_NONE, _MEAN = 0, 1
"""aten's codes for a reduction; any other sums."""
_MOST_ROWS_COMPARED_DIRECTLY = 25


def _sum(x: Tensor) -> Tensor:
    return x.reduce("sum", range(x.rank)).reshape([])


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else _sum(losses) / losses.numel if reduction == _MEAN else _sum(losses)


class _Targets(NamedTuple):
    """The last three have the scores' rank, with size 1 along the axis of the classes."""

    axis: int
    classes: Tensor
    counted: Tensor
    weights: Tensor


def _targets(x: Tensor, target: Tensor, weight: Tensor | None, ignored: Dim) -> _Targets:
    dtype, axis = same_dtype(x, weight, accepted=FLOATS), min(x.rank - 1, 1)
    require_rank(x, "the input", 1, 2, 4)
    accept(target.dtype, (DType.I64, DType.U8))
    if x.rank > 1:
        x.sizes.require_same_shape(target.shape, (x.shape[0], *x.shape[2:]), "the target must fit the input")
    target = target.cast(DType.I64).unsqueeze(axis) if x.rank > 1 else target.cast(DType.I64).reshape([1])
    counted = target.ne(ignored)
    valid = ~counted | ((target >= 0) & (target < x.shape[axis]))
    valid.check(IndexError, f"Target is out of bounds for {dims.show(x.shape[axis])} classes")
    if weight is None:
        return _Targets(axis, target, counted, counted.cast(dtype.widened))
    weights = weight.widened().reshape([x.shape[axis]]).take(0, target)
    return _Targets(axis, target, counted, counted.where(weights, 0))


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    ctx: Context, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Dim
) -> tuple[Tensor, Tensor]:
    axis, classes, counted, weights = _targets(x, target, weight, ignored)
    losses = counted.where(-x.gather(axis, classes).widened() * weights, 0).squeeze(axis)
    if reduction == _NONE and x.rank > 1:
        return losses.cast(x.dtype), ctx.scalar(0, x.dtype)
    total = _sum(losses) / _sum(weights) if reduction == _MEAN else _sum(losses)
    return total.cast(x.dtype), _sum(weights).cast(x.dtype)


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    ctx: Context,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: Dim,
    total: Tensor,
) -> Tensor:
    axis, classes, counted, weights = _targets(x, target, weight, ignored)
    grad = grad.widened() / total.widened() if reduction == _MEAN else grad.widened()
    grad = grad.reshape(classes.shape if reduction == _NONE else [])
    chosen = along(ctx.iota(x.shape[axis]), axis, x.rank).eq(classes) & counted
    return chosen.where(-grad * weights, 0).cast(x.dtype)


@lowers(aten.binary_cross_entropy.default)
def binary_cross_entropy(ctx: Context, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    dtype, p, target = same_dtype(x, target, accepted=FLOATS), x.widened(), target.widened().reshape(x.shape)
    for name, each in (("input", p), ("target", target)):
        ((each >= 0) & (each <= 1)).check(RuntimeError, f"all elements of {name} should be between 0 and 1")
    losses = (target - 1) * (-p).map("log1p").map("maximum", -100) - target * p.map("log").map("maximum", -100)
    if weight is not None:
        losses = ctx.call(aten.mul.Tensor, losses, weight)
    return _reduced(losses, reduction).cast(dtype)


@lowers(aten.soft_margin_loss.default)
def soft_margin_loss(ctx: Context, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    """Eager rounds after each step, so a float16 exponential can overflow."""
    dtype = same_dtype(x, target, accepted=FLOATS)
    losses = -x.widened() * expand(ctx, target, x.shape).widened()
    for function in ("exp", "log1p"):
        losses = losses.cast(dtype).widened().map(function)
    return _reduced(losses.cast(dtype).widened(), reduction).cast(dtype)


@lowers(aten.multi_margin_loss.default)
def multi_margin_loss(
    ctx: Context, x: Tensor, target: Tensor, power: Operand, margin: Operand, weight: Tensor | None, reduction: int
) -> Tensor:
    dtype = same_dtype(x, weight, accepted=REALS)
    require_rank(x, "the input", 0, 1, 2)
    if power not in (1, 2):
        raise ShapeError("only p == 1 and p == 2 supported")
    scores = x if x.rank == 2 else x.reshape([1, x.numel])
    count = scores.shape[1]
    classes = checked(target.reshape([scores.shape[0], 1]), count, RuntimeError, "multi_margin_loss: the classes")
    excess = convert(ctx, margin, dtype) - scores.gather(1, classes) + scores
    losses = excess if power == 1 else excess * excess
    if weight is not None:
        losses *= weight.reshape([count]).take(0, classes)
    losses = ((excess > 0) & ctx.iota(count).ne(classes)).where(losses, 0).mean([1])
    return _reduced(losses.reshape(at_least_1d(target).shape if x.rank == 2 else target.shape), reduction)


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
    last = max(a.rank, b.rank) - 1
    return p_norm(a - b, static_float(order), [last]).squeeze(last)


def _distance_gradient(grad: Tensor, gap: Tensor, distance: Tensor, order: float) -> Tensor:
    """With respect to each coordinate of the gap between two points."""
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
    return p_norm(x.take(0, first) - x.take(0, second), static_float(order), [1]).squeeze(1)


@lowers(aten._pdist_backward.default)
def pdist_backward(ctx: Context, grad: Tensor, x: Tensor, order: Operand, distances: Tensor) -> Tensor:
    first, second = _pairs(ctx, x)
    gap = x.take(0, first) - x.take(0, second)
    pulls = _distance_gradient(grad.unsqueeze(1), gap, distances.unsqueeze(1), static_float(order))
    return add_at(ctx, pulls, 0, first, x.shape[0]) - add_at(ctx, pulls, 0, second, x.shape[0])
