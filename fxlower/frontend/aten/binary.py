"""Arithmetic, comparisons and logic on two or three broadcast operands."""

import math
import operator
from collections.abc import Callable
from functools import partial

from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.aten.reductions import orderable
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import (
    ARITHMETIC,
    BITS,
    EVERY_DTYPE,
    accept,
    align,
    convert,
    convert_checked,
    floating,
    is_tensor,
    promote,
    result_type,
    same_dtype,
)
from fxlower.ir import DType, dims
from fxlower.ops import Operand, Tensor, scalar
from fxlower.runtime.dtypes import FLOATS, INTEGERS

Formula = Callable[[Tensor, Tensor], Tensor]


def _scaled(ctx: Context, x: Tensor, alpha: Operand, dtype: DType) -> Tensor:
    if result_type(alpha).is_float and not dtype.is_float:
        raise Unsupported("an integer result cannot have a float alpha")
    if alpha == 1:
        return x
    factor = convert_checked(ctx, alpha, dtype).widened()
    return x & factor if dtype is DType.BOOL else x * factor


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(ctx: Context, left: Operand, right: Operand, alpha: Operand = 1) -> Tensor:
    dtype = result_type(left, right)
    a, b = promote(ctx, dtype, left, right)
    b = _scaled(ctx, b, alpha, dtype)
    return a | b if dtype is DType.BOOL else (a + b).cast(dtype)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(ctx: Context, left: Operand, right: Operand, alpha: Operand = 1) -> Tensor:
    for operand in (left, right):
        accept(result_type(operand), ARITHMETIC)
    dtype = result_type(left, right)
    a, b = promote(ctx, dtype, left, right)
    return (a - _scaled(ctx, b, alpha, dtype)).cast(dtype)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(ctx: Context, left: Operand, right: Operand, alpha: Operand = 1) -> Tensor:
    return sub(ctx, right, left, alpha)


def _is_single(operand: Operand) -> bool:
    return not isinstance(operand, Tensor) or operand.numel == 1


def _factors(ctx: Context, dtype: DType, left: Operand, right: Operand) -> list[Tensor]:
    """A lone multiplier or divisor is not rounded to 16 bits, so that `half * 70000.0` can be finite."""
    second = convert(ctx, right, dtype.widened if _is_single(right) else dtype)
    return align(ctx, convert(ctx, left, dtype).widened(), second.widened())


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def mul(ctx: Context, left: Operand, right: Operand) -> Tensor:
    dtype = result_type(left, right)
    a, b = _factors(ctx, dtype, left, right)
    return a & b if dtype is DType.BOOL else (a * b).cast(dtype)


@lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(ctx: Context, left: Operand, right: Operand, *, rounding_mode: str | None = None) -> Tensor:
    dtype = result_type(left, right)
    dtype = floating(dtype) if rounding_mode is None else accept(dtype, ARITHMETIC)
    a, b = _factors(ctx, dtype, left, right)
    _check_divisor(a, b)
    steps = dtype.widened if _is_single(right) else dtype
    match rounding_mode:
        case None:
            quotient = a / b
        case "trunc":
            quotient = floats.trunc((a / b).cast(steps).widened()) if dtype.is_float else a / b
        case "floor" if dtype.is_float:
            quotient = _floor_divide_floats(a, b, steps)
        case "floor":
            quotient = a / b - _overshoots(a.map("rem", b), b).cast(dtype)
        case _:
            raise RuntimeError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    return quotient.cast(dtype)


def _check_divisor(dividend: Tensor, divisor: Tensor) -> None:
    if divisor.dtype.is_integer:
        nothing_to_divide = scalar(dividend.builder, dims.minimum(dividend.numel, 1), DType.I64).eq(0)
        (divisor.ne(0) | nothing_to_divide).check(RuntimeError, "ZeroDivisionError")


def _overshoots(remainder: Tensor, divisor: Tensor) -> Tensor:
    """Where truncating division went past flooring division."""
    return remainder.ne(0) & ((remainder < 0) ^ (divisor < 0))


def _floor_divide_floats(a: Tensor, b: Tensor, steps: DType) -> Tensor:
    """Python's algorithm, for which `a == b * (a // b) + a % b`. Each step is rounded to `steps`."""

    def rounded(x: Tensor) -> Tensor:
        return x.cast(steps).widened()

    remainder = a.map("rem", b)
    near = rounded(rounded(rounded(a - remainder) / b) - _overshoots(remainder, b).cast(a.dtype))
    whole = near.map("floor")
    whole += (near - whole > 0.5).cast(a.dtype)
    return b.eq(0).where(a / b, near.eq(0).where(floats.copysign(near, a / b), whole))


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(ctx: Context, left: Operand, right: Operand) -> Tensor:
    return div(ctx, left, right, rounding_mode="floor")


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    _check_divisor(a, b)
    return a.map("rem", b)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    remainder = _fmod(a, b)
    return _overshoots(remainder, b).where(remainder + b, remainder)


_SIMPLE_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: lambda x: x.like(1).broadcast(x.shape),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.map("sqrt"),
    -0.5: floats.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def power(ctx: Context, base: Operand, exponent: Operand) -> Tensor:
    dtype = accept(result_type(base, exponent), ARITHMETIC)
    if not is_tensor(exponent):
        convert_checked(ctx, exponent, dtype)
        if dtype.is_integer and not isinstance(exponent, Tensor):
            ctx.sizes.require(exponent + 0, ">=", 0, "Integers to negative integer powers are not allowed")
        if isinstance(exponent, int | float) and exponent in _SIMPLE_POWERS:
            return _SIMPLE_POWERS[exponent](*promote(ctx, dtype, base)).cast(dtype)
    a, b = promote(ctx, dtype, base, exponent)
    return a.map("pow", b).cast(dtype)


def _extreme(function: str, a: Tensor, b: Tensor) -> Tensor:
    return orderable(a).map(function, orderable(b))


def _extreme_of_numbers(function: str, a: Tensor, b: Tensor) -> Tensor:
    return floats.is_nan(a).where(b, floats.is_nan(b).where(a, _extreme(function, a, b).cast(a.dtype)))


def _times_log(function: str, a: Tensor, b: Tensor) -> Tensor:
    return (a.eq(0) & b.eq(b)).where(0, a * b.map(function))


def _log_add_exp2(a: Tensor, b: Tensor) -> Tensor:
    total = a.map("maximum", b) + a.like(2).map("pow", -(a - b).map("abs")).map("log1p") / math.log(2)
    return (floats.is_inf(a) & a.eq(b)).where(a, total)


def _closed(formula: Formula, accepted: frozenset[DType], ctx: Context, left: Operand, right: Operand) -> Tensor:
    dtype = accept(result_type(left, right), accepted)
    return formula(*promote(ctx, dtype, left, right)).cast(dtype)


def _real(formula: Formula, ctx: Context, left: Operand, right: Operand) -> Tensor:
    dtype = floating(result_type(left, right))
    return formula(*promote(ctx, dtype, left, right)).cast(dtype)


def _comparison(formula: Formula, ctx: Context, left: Operand, right: Operand) -> Tensor:
    return formula(*map(orderable, promote(ctx, result_type(left, right), left, right)))


def _logical(formula: Formula, ctx: Context, left: Operand, right: Operand) -> Tensor:
    return formula(*promote(ctx, DType.BOOL, *promote(ctx, result_type(left, right), left, right)))


_TABLE: dict[str, Callable[[Context, Operand, Operand], Tensor]] = {
    "fmod": partial(_closed, _fmod, ARITHMETIC),
    "remainder": partial(_closed, _remainder, ARITHMETIC),
    "maximum": partial(_closed, partial(_extreme, "maximum"), EVERY_DTYPE),
    "minimum": partial(_closed, partial(_extreme, "minimum"), EVERY_DTYPE),
    "fmax": partial(_closed, partial(_extreme_of_numbers, "maximum"), EVERY_DTYPE),
    "fmin": partial(_closed, partial(_extreme_of_numbers, "minimum"), EVERY_DTYPE),
    "bitwise_and": partial(_closed, operator.and_, BITS),
    "bitwise_or": partial(_closed, operator.or_, BITS),
    "bitwise_xor": partial(_closed, operator.xor, BITS),
    "bitwise_left_shift": partial(_closed, lambda a, b: a.map("shift_left", b), INTEGERS),
    "bitwise_right_shift": partial(_closed, lambda a, b: a.map("shift_right", b), INTEGERS),
    "__lshift__": partial(_closed, lambda a, b: a.map("shift_left", b), INTEGERS),
    "__rshift__": partial(_closed, lambda a, b: a.map("shift_right", b), INTEGERS),
    "hypot": partial(_closed, floats.hypot, FLOATS),
    "logaddexp": partial(_closed, floats.log_add_exp, FLOATS),
    "logaddexp2": partial(_closed, _log_add_exp2, FLOATS),
    "atan2": partial(_real, lambda a, b: a.map("atan2", b)),
    "copysign": partial(_real, floats.copysign),
    "xlogy": partial(_real, partial(_times_log, "log")),
    "special_xlog1py": partial(_real, partial(_times_log, "log1p")),
    "eq": partial(_comparison, Tensor.eq),
    "ne": partial(_comparison, Tensor.ne),
    "lt": partial(_comparison, operator.lt),
    "le": partial(_comparison, operator.le),
    "gt": partial(_comparison, operator.gt),
    "ge": partial(_comparison, operator.ge),
    "logical_and": partial(_logical, operator.and_),
    "logical_or": partial(_logical, operator.or_),
    "logical_xor": partial(_logical, operator.xor),
}
for _name, _lowering in _TABLE.items():
    lowers(getattr(aten, _name))(_lowering)


@lowers(aten.ldexp.Tensor)
def ldexp(ctx: Context, x: Tensor, exponent: Tensor) -> Tensor:
    """Eager scales a float by an integer exponent exactly. Otherwise it multiplies by a power, which can overflow."""
    if exponent.dtype.is_float or not x.dtype.is_float:
        two = 2.0 if x.dtype is DType.F32 or not x.dtype.is_float else x.like(2)
        return mul(ctx, x, power(ctx, two, exponent))
    dtype = x.dtype
    x, exponent = promote(ctx, DType.F64, x, exponent)
    half = (exponent / 2).map("floor")  # So that neither power need be infinite.
    return (x * x.like(2).map("pow", half) * x.like(2).map("pow", exponent - half)).cast(dtype)


@lowers(aten.clamp.default, aten.clamp.Tensor)
def clamp(ctx: Context, x: Tensor, low: "Operand | None" = None, high: "Operand | None" = None) -> Tensor:
    bounds = {function: bound for function, bound in (("maximum", low), ("minimum", high)) if bound is not None}
    if not bounds:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    dtype = result_type(x, *bounds.values())
    if len(bounds) == 2 or not all(map(is_tensor, bounds.values())):
        accept(dtype, ARITHMETIC)
    for function, bound in bounds.items():
        x = _extreme(function, *promote(ctx, dtype, x, convert_checked(ctx, bound, dtype))).cast(dtype)
    return x


@lowers(aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp_min(ctx: Context, x: Tensor, low: Operand) -> Tensor:
    return clamp(ctx, x, low)


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(ctx: Context, x: Tensor, high: Operand) -> Tensor:
    return clamp(ctx, x, None, high)


@lowers(aten.where.self)
def where(ctx: Context, condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    accept(condition.dtype, (DType.BOOL, DType.U8))
    dtype = result_type(then, otherwise)
    condition, a, b = align(ctx, condition.cast(DType.BOOL), convert(ctx, then, dtype), convert(ctx, otherwise, dtype))
    return condition.where(a, b)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(ctx: Context, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    accept(mask.dtype, (DType.BOOL,))
    if is_tensor(value) and value.rank:
        raise RuntimeError(f"masked_fill only supports a 0-dimensional value tensor, but got {value.type}")
    return where(ctx, mask, convert_checked(ctx, value, x.dtype), x)


@lowers(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(ctx: Context, start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    dtype = same_dtype(start, end, weight if is_tensor(weight) and weight.rank else None, accepted=FLOATS)
    a, b, share = promote(ctx, dtype.widened, start, end, weight)
    return (share.map("abs") < 0.5).where(a + share * (b - a), b - (b - a) * (1 - share)).cast(dtype)


@lowers(aten.addcmul.default)
def addcmul(ctx: Context, x: Tensor, first: Tensor, second: Tensor, *, value: Operand = 1) -> Tensor:
    dtype = accept(result_type(x, first, second), ARITHMETIC)
    x, a, b = promote(ctx, dtype, x, first, second)
    return (x + convert_checked(ctx, value, x.dtype) * a * b).cast(dtype)


@lowers(aten.addcdiv.default)
def addcdiv(ctx: Context, x: Tensor, first: Tensor, second: Tensor, *, value: Operand = 1) -> Tensor:
    accept(result_type(first, second), FLOATS)
    dtype = result_type(x, first, second)
    x, a, b = promote(ctx, dtype, x, first, second)
    return (x + convert_checked(ctx, value, x.dtype) * a / b).cast(dtype)
