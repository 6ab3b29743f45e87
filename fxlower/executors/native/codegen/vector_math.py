"""Transcendental functions on vectors.

The f32 activations are inline polynomials, good to about two units in the last place, since they sit in epilogues
where a call would spill every register. The coefficients are minimax fits over the ranges named beside them. All
other functions call SLEEF, as eager does, or the C library where SLEEF gives up early.
"""

import functools
import math
from collections.abc import Callable, Sequence

from fxlower.executors.native.codegen.function import BITS, Value, concatenate

_LN2_HIGH = 0.693359375  # Has few enough bits that its multiples are exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding it leaves no bits for a fraction.
_EXPONENT_BIAS = 127

_EXPM1 = (0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825101)
"""(exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2."""
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151265, 0.00132647271)
"""2^r, for |r| <= 1/2."""
_ERF_NEAR = (0.128379166, -0.376126271, 0.112836002, -0.0268544447, 0.00518953546, -0.000802084232, 7.88912301e-05)
"""erf(x) / x - 1 in terms of x^2, for |x| <= 1."""
_LOG2_ERFC = (-0.00104862818, -1.62373298, -0.924585127, -0.145247044, 0.0297863923, -0.00381229113, 0.000222947917)
"""log2(erfc(x)), for 1 <= x <= 4."""
_LOG2_TAIL = (-1.0, -1.15110732, -0.459183659, -0.0525871908, 0.00721555354, -0.000266987139, -0.000127455855,
              2.61159711e-05, -1.66077651e-06)  # fmt: skip
"""log2 of the normal distribution's tail beyond x, for 0 <= x <= 5.6."""

_C_LIBRARY = {"sinh", "cosh", "asinh", "acosh", "fmod"}
_SLEEF_SUFFIXES = {8: "avx2", 16: "avx512f"}


def apply(function: str, *operands: Value) -> Value:
    fn = operands[0].fn
    operands = tuple(fn.unify(*operands))
    if operands[0].lanes > fn.target.lanes:
        return _in_pieces(functools.partial(apply, function), operands, fn.target.lanes)
    if operands[0].element == "float" and function in _INLINE:
        return _INLINE[function](*operands)
    return (_call_per_lane if function in _C_LIBRARY or operands[0].lanes == 1 else _call_sleef)(function, operands)


def exp(x: Value) -> Value:
    power, fraction = _reduce(x.max(-104).min(89))
    return _scale(fraction + 1, power, is_extreme=True)


def softmax_weight(x: Value) -> Value:
    """exp for x <= 0. What would be denormal is zero: it cannot matter beside the largest weight, and is slow."""
    return x.fn.select(x < -80, 0, _exp2(x.max(-80) * math.log2(math.e)))


def tanh(x: Value) -> Value:
    power, fraction = _reduce(x.fn.intrinsic("fabs", x).min(10) * 2)
    scale = _scale(x.fn.constant(1, "float", x.lanes), power)
    expm1 = scale.fma(fraction, scale - 1)
    return x.fn.intrinsic("copysign", expm1 / (expm1 + 2), x)


def erf(x: Value) -> Value:
    magnitude = x.fn.intrinsic("fabs", x)
    near = _polynomial(x * x, _ERF_NEAR).fma(x, x)
    far = x.fn.intrinsic("copysign", 1 - _exp2(_polynomial(magnitude.min(4), _LOG2_ERFC)), x)
    return x.fn.select(magnitude > 1, far, near)


def gelu(x: Value) -> Value:
    magnitude = x.fn.intrinsic("fabs", x)
    # Past its range the polynomial is meaningless, but selecting is cheaper than clamping as well.
    tail = x.fn.select(magnitude < 5.6, _exp2(_polynomial(magnitude, _LOG2_TAIL)), 0)
    return x * x.fn.select(x < 0, tail, 1 - tail)


_INLINE: dict[str, Callable[..., Value]] = {"exp": exp, "tanh": tanh, "erf": erf, "gelu": gelu}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.fn.constant(coefficients[-1], x.element)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _reduce(x: Value) -> tuple[Value, Value]:
    """(n, f), where exp(x) = 2^n * (1 + f)."""
    power = x.fma(math.log2(math.e), _ROUNDER) - _ROUNDER
    rest = power.fma(-_LN2_LOW, power.fma(-_LN2_HIGH, x))
    return power, _polynomial(rest, _EXPM1).fma(rest * rest, rest)


def _exp2(x: Value) -> Value:
    power = (x + _ROUNDER) - _ROUNDER
    return _scale(_polynomial(x - power, _EXP2), power)


def _scale(x: Value, power: Value, *, is_extreme: bool = False) -> Value:
    """x * 2^power, for a whole power of magnitude up to 126, or 250 if it `is_extreme`."""
    fn = x.fn
    if x.lanes == 16 and fn.target.has_avx512:
        every_lane, current_rounding = fn.constant(-1, "i16"), fn.constant(4, "i32")
        return fn.call("llvm.x86.avx512.mask.scalef.ps.512", "float", [x, power, x, every_lane, current_rounding], 16)
    if is_extreme:
        half = power.fma(0.5, _ROUNDER) - _ROUNDER
        return _scale(_scale(x, half), power - half)
    return x * ((power + (_ROUNDER + _EXPONENT_BIAS)).bitcast("i32") << 23).bitcast("float")


def _call_per_lane(function: str, operands: Sequence[Value]) -> Value:
    fn, element, lanes = operands[0].fn, operands[0].element, operands[0].lanes
    name = function + "f" * (element == "float")
    if lanes == 1:
        return fn.call(name, element, operands)
    buffers = [fn.allocate(element, lanes) for _ in operands]
    for buffer, operand in zip(buffers, operands, strict=True):
        buffer.store(operand)
    with fn.loop(0, lanes) as lane:
        (buffers[0] + lane).store(fn.call(name, element, [(buffer + lane).load() for buffer in buffers]))
    return buffers[0].load(lanes)


def _call_sleef(function: str, operands: Sequence[Value]) -> Value:
    fn, element, lanes = operands[0].fn, operands[0].element, operands[0].lanes
    width = lanes * 32 // BITS[element]
    name = f"Sleef_{function}{element[0]}{width}_u10{_SLEEF_SUFFIXES[lanes]}"
    return _in_pieces(lambda *pieces: fn.call(name, element, pieces, width), operands, width)


def _in_pieces(function: Callable[..., Value], operands: Sequence[Value], width: int) -> Value:
    starts = range(0, operands[0].lanes, width)
    return concatenate([function(*(x.shuffle(range(start, start + width)) for x in operands)) for start in starts])
