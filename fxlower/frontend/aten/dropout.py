"""Dropout. Unless a program has its own generator, PyTorch draws the mask, so that seeds match.

That draw reads no data, so it need not split a compiled run.
"""

import torch

from fxlower.frontend.aten.arguments import aten, static_float
from fxlower.frontend.aten.assembly import inverse_permutation
from fxlower.frontend.aten.random import DRAWS_IN_TORCH, between, trials
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.rules.promotion import accept, convert
from fxlower.frontend.torch_private import real_tensors
from fxlower.ir import DType, TensorType
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import FLOATS


def _draw(shape: list[int], keep: float) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bool, device="cpu").bernoulli_(keep)


def _drawing_order(ctx: Context, x: Tensor) -> list[int]:
    """Eager fills an `empty_like` of the input in the order of its memory."""
    if (layout := ctx.example_layout(x)) is None:
        return list(range(x.rank))
    with real_tensors():
        strides = torch.empty_like(torch.empty_strided(*layout, device="meta")).stride()
    return sorted(range(x.rank), key=lambda axis: -strides[axis])


def _eagers_mask(ctx: Context, x: Tensor, keep: float) -> Tensor:
    order = _drawing_order(ctx, x)
    drawn = TensorType(DType.BOOL, tuple(x.shape[axis] for axis in order))
    mask = ctx.call_torch("aten.bernoulli.p", _draw, [list(drawn.shape), keep], drawn, DRAWS_IN_TORCH)
    return mask.transpose(inverse_permutation(order))


@lowers(aten.native_dropout.default)
def dropout(ctx: Context, x: Tensor, chance: Operand, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, ctx.full(x.shape, True, DType.BOOL)
    dtype, keep = accept(x.dtype, FLOATS), 1 - static_float(chance)
    if not 0 <= keep <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {chance}")
    if keep == 0:
        return (x.widened() * 0).cast(dtype), ctx.full(x.shape, False, DType.BOOL)
    mask = trials(ctx, x.shape, keep) if ctx.has_generator else _eagers_mask(ctx, x, keep)
    return _masked(x, mask, 1 / ctx.scalar(keep, dtype.widened)), mask


@lowers(aten.native_dropout_backward.default)
def dropout_backward(ctx: Context, grad: Tensor, mask: Tensor, scale: Operand) -> Tensor:
    return _masked(grad, mask, convert(ctx, scale, accept(grad.dtype, FLOATS).widened))


def _masked(x: Tensor, mask: Tensor, scale: Tensor) -> Tensor:
    """Multiplies, as eager does: a dropped NaN stays NaN."""
    return (x.widened() * (mask.cast(scale.dtype) * scale.cast(x.dtype).widened())).cast(x.dtype)


@lowers(aten.rrelu_with_noise_functional.default)
def randomized_relu(
    ctx: Context, x: Tensor, noise: Tensor, lower: Operand, upper: Operand, training: bool, generator: object
) -> tuple[Tensor, Tensor]:
    if training:
        wide = x.widened()
        noise = (wide <= 0).where(between(ctx, x.shape, x.dtype, lower, upper, generator), 1)
        return (wide * noise.widened()).cast(x.dtype), noise
    return ctx.call(aten.leaky_relu.default, x, (static_float(lower) + static_float(upper)) / 2), noise
