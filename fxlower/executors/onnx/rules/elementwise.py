"""Elementwise functions, casts, `where` and `check`."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from fxlower.executors.onnx.emitter import Emitter, onnx_dtype, translate
from fxlower.executors.onnx.rules import fusions
from fxlower.executors.onnx.rules.common import NARROW, number_of, via
from fxlower.ir import DType, Node, Value
from fxlower.ops import Bitcast, Cast, Check, Elementwise, Tensor, Where, constant, constant_of

RENAMED = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "maximum": "Max",
    "minimum": "Min",
}
"""Any function that is not named in this file has its own name in ONNX."""
BITWISE = ("not", "and", "or", "xor")


@translate.register
def _elementwise(op: Elementwise, e: Emitter, node: Node) -> ir.Value:
    function, dtype = op.function, node.inputs[0].type.dtype
    operands = [e[value] for value in node.inputs]
    if function in BITWISE:
        return e.op(("" if dtype is DType.BOOL else "Bitwise") + function.capitalize(), *operands)
    if dtype in NARROW:
        return via(DType.I32, e, node)
    if fused := fusions.absorbing(e, node):
        return fused
    if function in FORMULAS:
        return e.inline(FORMULAS[function], *node.inputs)
    if dtype.is_integer and function in ("div", "rem"):
        return _integer_division(e, function, *node.inputs)
    if dtype.is_integer and function == "pow":
        return e.inline(_integer_power, *node.inputs)
    if function == "rem":
        return e.op("Mod", *operands, fmod=1)
    result = e.op(RENAMED.get(function, function.capitalize()), *operands)
    if function == "tanh":  # The kernel reaches 1.0000002, which makes NaN of sqrt(1 - y*y).
        return e.op("Clip", result, e.scalar(-1, dtype), e.scalar(1, dtype))
    return result


def _integer_division(e: Emitter, function: str, dividend: Value, divisor: Value) -> ir.Value:
    """Div raises for a divisor of 0, and kills the process for the lowest integer over -1."""
    a, b, dtype, known = e[dividend], e[divisor], divisor.type.dtype, constant_of(divisor)
    factor = None
    if known is None or np.isin(known, (0, -1)).any():
        one = e.scalar(1, dtype)
        special = e.op("Or", *(e.op("Equal", b, e.scalar(number, dtype)) for number in (0, -1)))
        b, factor = e.op("Where", special, one, b), e.op("Where", special, b, one)
    quotient = e.op("Div", a, b)
    if function == "rem":
        return e.op("Sub", a, e.op("Mul", quotient, b))
    return e.op("Mul", quotient, factor) if factor else quotient


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """A power by squaring, since Pow goes through floats. The exponent is a constant that is not negative."""
    remaining, result = int(number_of(exponent.value) or 0), base.like(1).broadcast(base.shape)
    while remaining:
        if remaining & 1:
            result *= base
        base, remaining = base * base, remaining >> 1
    return result


def _log1p(x: Tensor) -> Tensor:
    """Kahan's formula: the quotient undoes the rounding of 1 + x."""
    u = 1 + x
    return (u.eq(1) | u.eq(math.inf)).where(x, u.map("log") * (x / (u - 1)))


def _expm1(x: Tensor) -> Tensor:
    """Kahan's formula, near 0, where exp(x) - 1 cancels."""
    u = x.map("exp")
    return u.eq(1).where(x, (x.map("abs") < 1).where((u - 1) * (x / u.map("log")), u - 1))


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    def has_sign(t: Tensor) -> Tensor:
        return (t < 0) | (1 / t < 0)

    rise, run = y.map("abs"), x.map("abs")
    angle = rise.eq(run).where(rise.ne(0).cast(y.dtype), rise / run).map("atan")
    angle = has_sign(x).where(math.pi - angle, angle)
    return has_sign(y).where(-angle, angle)


def _power_of_two(count: Tensor) -> Tensor:
    """Wraps at the top bit, and is 0 for a count that is negative or too large."""
    bits = 8 * count.dtype.itemsize
    table = constant(count.builder, np.left_shift(1, np.arange(bits + 1, dtype=count.dtype.numpy)))
    return table.take(0, (count < 0).where(bits, count).cast(DType.I64))


def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    sign = -(x < 0).cast(x.dtype)
    return ((x ^ sign) / _power_of_two(count)) ^ sign


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "atan2": _atan2,
    "shift_left": lambda x, count: x * _power_of_two(count),
    "shift_right": _shift_right,
}


@translate.register
def _where(op: Where, e: Emitter, node: Node) -> ir.Value:
    (condition, then, otherwise), out = node.inputs, node.output.type
    if out.dtype is DType.BOOL:
        return e.inline(lambda c, x, y: (c & x) | (~c & y), *node.inputs)
    if out.dtype in NARROW or out.dtype.is_half:
        return via(DType.F32 if out.dtype.is_half else DType.I32, e, node)
    # The kernel turns a -0.0 of its true branch into 0.0.
    if not _may_hold_negative_zero(then):
        return e.op("Where", e[condition], e[then], e[otherwise])
    if not _may_hold_negative_zero(otherwise):
        negated = e.op("Xor", e[condition], e.scalar(True, DType.BOOL))  # An optimizer would undo a Not.
        return e.op("Where", negated, e[otherwise], e[then])

    def select(e: Emitter) -> ir.Value:
        choice, *branches = (
            e.op("Expand", value, e.shape((1, *out.shape)))
            for value in (e.cast(e[condition], DType.I32), e[otherwise], e[then])
        )
        return e.reshape(e.op("GatherElements", e.op("Concat", *branches, axis=0), choice, axis=0), out.shape)

    return e.unless_empty(out.shape, out, select)


def _may_hold_negative_zero(value: Value) -> bool:
    known = constant_of(value)
    return value.type.dtype.is_float and (known is None or bool(np.signbit(known[known == 0]).any()))


@translate.register
def _cast(op: Cast, e: Emitter, node: Node) -> ir.Value:
    source = node.inputs[0].type.dtype
    steps = [source]
    if source.is_half or op.dtype.is_half:
        steps.append(DType.F32)
    if steps[-1].is_float and op.dtype.is_integer:
        steps.append(DType.I64 if op.dtype in (DType.U8, DType.I64) else DType.I32)
    result = e[node.inputs[0]]
    for before, after in zip(steps, [*steps[1:], op.dtype], strict=True):
        if before is not after:
            result = e.cast(result, after)
    return result


@translate.register
def _bitcast(op: Bitcast, e: Emitter, node: Node) -> ir.Value:
    return e.op("BitCast", e[node.inputs[0]], to=onnx_dtype(op.dtype))


@translate.register
def _check(op: Check, e: Emitter, node: Node) -> None:
    failures = e.op("Reshape", e.cast(e.op("Not", e[node.inputs[0]]), DType.I32), e.shape([-1]))
    e.checks.append((op, e.op("ReduceSum", failures)))
