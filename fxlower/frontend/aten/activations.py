"""Activation functions and their gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fxlower import ops
from fxlower.frontend import torch_private
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import at_least_1d, aten, wrap_axis
from fxlower.frontend.lowering import Context, Unsupported, core_dtype, lowers
from fxlower.frontend.rules.promotion import (
    ARITHMETIC,
    accept,
    align,
    convert,
    is_tensor,
    promote,
    result_type,
    same_dtype,
)
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import DType, dims
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import FLOATS

Formula = Callable[..., Tensor]


def pointwise(target: OpOverload, accepted: frozenset[DType] = FLOATS) -> Callable[[Formula], Formula]:
    """Register a formula that gets its tensors promoted and widened, and whose result is rounded once."""

    def register(formula: Formula) -> Formula:
        @lowers(target)
        def lowering(ctx: Context, *args: Any, **kwargs: Any) -> Tensor:
            dtype = accept(result_type(*filter(is_tensor, args)), accepted)
            if not dtype.is_float and any(isinstance(arg, float) and not arg.is_integer() for arg in args):
                raise Unsupported("an integer tensor has a fractional parameter")
            tensors = iter(align(ctx, *(arg.cast(dtype.widened) for arg in args if isinstance(arg, Tensor))))
            return formula(*(next(tensors) if isinstance(arg, Tensor) else arg for arg in args), **kwargs).cast(dtype)

        return formula

    return register


@pointwise(aten.relu.default, ARITHMETIC)
def relu(x: Tensor) -> Tensor:
    return x.map("maximum", 0)


@pointwise(aten.threshold.default, ARITHMETIC)
def threshold(x: Tensor, limit: Operand, value: Operand) -> Tensor:
    return (x <= limit).where(value, x)


@pointwise(aten.threshold_backward.default, ARITHMETIC)
def threshold_backward(grad: Tensor, x: Tensor, limit: Operand) -> Tensor:
    return (x <= limit).where(0, grad)


@pointwise(aten.hardtanh.default, ARITHMETIC - {DType.U8})
def hardtanh(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return floats.clip(x, low, high)


@pointwise(aten.hardtanh_backward.default)
def hardtanh_backward(grad: Tensor, x: Tensor, low: Operand, high: Operand) -> Tensor:
    return ((x <= low) | (x >= high)).where(0, grad)


@lowers(aten.hardshrink.default)
def hardshrink(ctx: Context, x: Tensor, limit: Operand) -> Tensor:
    wide, limit = promote(ctx, accept(x.dtype, FLOATS), x, limit)
    return (wide.map("abs") <= limit).where(0, x)


@lowers(aten.softshrink.default)
def softshrink(ctx: Context, x: Tensor, limit: Operand) -> Tensor:
    """Tracing has checked the limit's range."""
    dtype = accept(x.dtype, FLOATS)
    x, limit = x.widened(), convert(ctx, limit, dtype if _softshrink_rounds_its_limit() else dtype.widened).widened()
    return (x.map("abs") > limit).where(x - floats.sign(x) * limit, x * 0).cast(dtype)


@functools.cache
def _softshrink_rounds_its_limit() -> bool:
    """Whether `softshrink` rounds its limit to 16 bits, as the other shrinks do. That depends on PyTorch's release."""
    with torch_private.real_tensors():
        return not torch.nn.functional.softshrink(torch.tensor(0.3, dtype=torch.bfloat16, device="cpu"), 0.3)


@lowers(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def shrink_backward(ctx: Context, grad: Tensor, x: Tensor, limit: Operand) -> Tensor:
    dtype = accept(result_type(grad, x), FLOATS)
    grad, x, limit = promote(ctx, dtype, grad, x, limit)
    return (x.map("abs") > limit).where(grad, 0).cast(dtype)


@pointwise(aten.leaky_relu.default)
def leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return (x > 0).where(x, x * slope)


pointwise(aten._prelu_kernel.default)(leaky_relu)


@pointwise(aten.leaky_relu_backward.default)
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: Operand, is_result: bool) -> Tensor:
    if is_result and not (isinstance(slope, int | float) and slope >= 0):
        raise Unsupported("the sign of the input cannot be told from the result")
    return (x > 0).where(grad, grad * slope)


@pointwise(aten.gelu.default)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise RuntimeError("approximate argument must be either none or tanh.")
    return x.apply(ops.Gelu(approximate == "tanh"))


@pointwise(aten.gelu_backward.default)
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    square = x * x
    if approximate == "tanh":
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        curve = (scale * (x + cubic * (square * x))).map("tanh")
        return grad * (0.5 * (1 + curve) + 0.5 * x * (1 - curve * curve) * (scale * (1 + 3 * cubic * square)))
    density = (square * -0.5).map("exp") * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + (x * math.sqrt(0.5)).map("erf")) + x * density)


@pointwise(aten.silu.default)
def silu(x: Tensor) -> Tensor:
    return x * floats.sigmoid(x)


@pointwise(aten.silu_backward.default)
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = floats.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise(aten.sigmoid_backward.default)
def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y) * y


@pointwise(aten.tanh_backward.default)
def tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return grad * (1 - y * y)


@pointwise(aten.hardsigmoid.default)
def hardsigmoid(x: Tensor) -> Tensor:
    return floats.clip(x + 3, 0, 6) / 6


@pointwise(aten.hardswish.default)
def hardswish(x: Tensor) -> Tensor:
    return x * floats.clip(x + 3, 0, 6) / 6


@pointwise(aten.elu.default)
def elu(x: Tensor, alpha: Operand, scale: Operand, input_scale: Operand) -> Tensor:
    return (x < 0).where((x * input_scale).map("expm1") * (x.like(alpha) * scale), x * scale)


@pointwise(aten.celu.default)
def celu(x: Tensor, alpha: Operand) -> Tensor:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return elu(x, alpha, 1, 1 / x.like(alpha))


@pointwise(aten.softplus.default)
def softplus(x: Tensor, beta: Operand, limit: Operand) -> Tensor:
    scaled = x * beta
    return (scaled > limit).where(x, scaled.map("exp").map("log1p") / beta)


@pointwise(aten.mish.default)
def mish(x: Tensor) -> Tensor:
    return x * x.map("exp").map("log1p").map("tanh")


@pointwise(aten.mish_backward.default)
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    curve = x.map("exp").map("log1p").map("tanh")
    return grad * (curve + x * floats.sigmoid(x) * (1 - curve * curve))


@lowers(aten.log_sigmoid_forward.default)
def log_sigmoid(ctx: Context, x: Tensor) -> tuple[Tensor, Tensor]:
    dtype, x = accept(x.dtype, FLOATS), x.widened()
    decay = (-x.map("abs")).map("exp")
    return (x.map("minimum", 0) - decay.map("log1p")).cast(dtype), decay.cast(dtype)


@lowers(aten.glu.default)
def glu(ctx: Context, x: Tensor, dim: int) -> Tensor:
    dtype, x, axis = accept(x.dtype, FLOATS), at_least_1d(x).widened(), wrap_axis(dim, x.rank)
    half = dims.floor_div(x.shape[axis], 2)
    ctx.sizes.require_equal(x.shape[axis], 2 * half, "Halving dimension must be even")
    return (x.slice(axis, 0, half) * floats.sigmoid(x.slice(axis, half, half))).cast(dtype)


def _over_axis(x: Tensor, dim: int, half_to_float: bool, formula: Callable[[Tensor, int], Tensor]) -> Tensor:
    if half_to_float:
        raise Unsupported("half_to_float is not supported on the CPU")
    dtype = accept(x.dtype, FLOATS)
    return formula(at_least_1d(x).widened(), wrap_axis(dim, x.rank)).cast(dtype).reshape(x.shape)


@lowers(aten._softmax.default)
def softmax(ctx: Context, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _over_axis(x, dim, half_to_float, lambda x, axis: x.apply(ops.Softmax(axis)))


@lowers(aten._safe_softmax.default)
def safe_softmax(ctx: Context, x: Tensor, dim: int, dtype: Any) -> Tensor:
    def formula(x: Tensor, axis: int) -> Tensor:
        return x.reduce("max", [axis]).eq(-math.inf).where(0, x.apply(ops.Softmax(axis)))

    return _over_axis(x.cast(core_dtype(dtype)) if dtype else x, dim, False, formula)


@lowers(aten._log_softmax.default)
def log_softmax(ctx: Context, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    def formula(x: Tensor, axis: int) -> Tensor:
        shifted = x - x.reduce("max", [axis])
        return shifted - shifted.map("exp").reduce("sum", [axis]).map("log")

    return _over_axis(x, dim, half_to_float, formula)


@lowers(aten._softmax_backward_data.default)
def softmax_backward(ctx: Context, grad: Tensor, y: Tensor, dim: int, input_dtype: Any) -> Tensor:
    def formula(grad: Tensor, axis: int) -> Tensor:
        return y.widened() * (grad - (grad * y.widened()).reduce("sum", [axis]))

    return _over_axis(grad, dim, core_dtype(input_dtype) is not same_dtype(grad, y), formula)


@lowers(aten._log_softmax_backward_data.default)
def log_softmax_backward(ctx: Context, grad: Tensor, y: Tensor, dim: int, input_dtype: Any) -> Tensor:
    def formula(grad: Tensor, axis: int) -> Tensor:
        return grad - y.widened().map("exp") * grad.reduce("sum", [axis])

    return _over_axis(grad, dim, core_dtype(input_dtype) is not same_dtype(grad, y), formula)
