"""Small formulas that several families share."""

import math

from fxlower import ops
from fxlower.ir import DType
from fxlower.ops import Tensor

SAME_WIDTH_INTEGER = {DType.F16: DType.I16, DType.BF16: DType.I16, DType.F32: DType.I32, DType.F64: DType.I64}


def is_nan(x: Tensor) -> Tensor:
    return x.ne(x)


def is_inf(x: Tensor) -> Tensor:
    return x.map("abs").eq(math.inf)


def bits(x: Tensor) -> Tensor:
    return x.apply(ops.Bitcast(SAME_WIDTH_INTEGER[x.dtype]))


def copysign(magnitude: Tensor, sign: Tensor) -> Tensor:
    size = magnitude.map("abs")
    return (bits(sign) < 0).where(-size, size)


def sign(x: Tensor) -> Tensor:
    """0 for NaN."""
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def ceil(x: Tensor) -> Tensor:
    return -(-x).map("floor")


def trunc(x: Tensor) -> Tensor:
    return (x < 0).where(ceil(x), x.map("floor"))


def rsqrt(x: Tensor) -> Tensor:
    return 1 / x.map("sqrt")


def hypot(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.map("abs"), b.map("abs")
    long, short = a.map("maximum", b), a.map("minimum", b)
    ratio = short / long
    length = long.eq(0).where(0, long * (1 + ratio * ratio).map("sqrt"))
    return (a.eq(math.inf) | b.eq(math.inf)).where(math.inf, length)


def sigmoid(x: Tensor) -> Tensor:
    return x.apply(ops.Sigmoid())


def clip(x: Tensor, low: ops.Operand, high: ops.Operand) -> Tensor:
    return x.map("maximum", low).map("minimum", high)


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    total = a.map("maximum", b) + (-(a - b).map("abs")).map("exp").map("log1p")
    return (is_inf(a) & a.eq(b)).where(a, total)


def log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    """Keeps the axes."""
    peak = x.reduce("max", axes)
    shift = is_inf(peak).where(0, peak)
    return (x - shift).map("exp").reduce("sum", axes).map("log") + shift
