"""Losses whose checks or rounding torch's decompositions miss."""

from typing import NamedTuple

from fxlower.frontend.aten.arguments import along, at_least_1d, aten, require_rank
from fxlower.frontend.aten.indexing import checked
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.rules.promotion import accept, convert, expand, same_dtype
from fxlower.ir import Dim, DType, ShapeError, dims
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import FLOATS, REALS

_NONE, _MEAN = 0, 1
"""aten's codes for a reduction; any other sums."""


def _sum(x: Tensor) -> Tensor:
    return x.reduce("sum", range(x.rank)).reshape([])


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else _sum(losses) / losses.numel if reduction == _MEAN else _sum(losses)


class _Targets(NamedTuple):
    """The classes that a loss compares with.

    The last three fields have the scores' rank, with size 1 along the axis of the classes.
    """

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
    if x.rank == target.rank == 1:  # Eager wants as many targets as classes, and reads the first.
        ctx.sizes.require_same_shape(target.shape, x.shape, "the target must fit the input")
        target = target.slice(0, 0, 1)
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
