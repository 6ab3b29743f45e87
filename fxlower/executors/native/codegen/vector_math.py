"""Transcendental functions on vectors.

They are inline, since they sit in loops and epilogues where a call would spill every register. They are good
to about two units in the last place. The coefficients of the f32 activations are minimax fits over the ranges named
beside them; the others are Taylor's. Only `erf` and `pow` in f64 call the C library, a lane at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence

from fxlower.executors.native.codegen import elementary
from fxlower.executors.native.codegen.elementary import polynomial
from fxlower.executors.native.codegen.function import Register, in_pieces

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


def apply(function: str, *operands: Register) -> Register:
    fn = operands[0].fn
    operands = tuple(fn.unify(*operands))
    inline = (_ACTIVATIONS.get(function) if operands[0].element == "float" else None) or elementary.FUNCTIONS.get(
        function
    )
    return in_pieces(inline or functools.partial(elementary.from_c_library, function), operands, fn.isa.lanes)


def exp(x: Register) -> Register:
    power, fraction = _reduce(x.max(-104).min(89))
    return _scale(fraction + 1, power, is_extreme=True)


def softmax_weight(x: Register) -> Register:
    """exp for x <= 0. What would be denormal is zero: it cannot matter beside the largest weight, and is slow."""
    return x.fn.select(x < -80, 0, _exp2(x.max(-80) * math.log2(math.e)))


def tanh(x: Register) -> Register:
    power, fraction = _reduce(x.fn.intrinsic("fabs", x).min(10) * 2)
    scale = _scale(x.fn.constant(1, "float", x.lanes), power)
    expm1 = scale.fma(fraction, scale - 1)
    return x.fn.intrinsic("copysign", expm1 / (expm1 + 2), x)


def erf(x: Register) -> Register:
    magnitude = x.fn.intrinsic("fabs", x)
    near = polynomial(x * x, _ERF_NEAR).fma(x, x)
    far = x.fn.intrinsic("copysign", 1 - _exp2(polynomial(magnitude.min(4), _LOG2_ERFC)), x)
    return x.fn.select(magnitude > 1, far, near)


def gelu(x: Register) -> Register:
    magnitude = x.fn.intrinsic("fabs", x)
    # Past its range the polynomial is meaningless, but selecting is cheaper than clamping as well.
    tail = x.fn.select(magnitude < 5.6, _exp2(_in_two_chains(magnitude, _LOG2_TAIL)), 0)
    return x * x.fn.select(x < 0, tail, 1 - tail)


_ACTIVATIONS: dict[str, Callable[..., Register]] = {"exp": exp, "tanh": tanh, "erf": erf, "gelu": gelu}


def _in_two_chains(x: Register, coefficients: Sequence[float]) -> Register:
    """A polynomial by its even and odd powers. One long chain would be bound by the latency of its steps."""
    square = x * x
    return polynomial(square, coefficients[1::2]).fma(x, polynomial(square, coefficients[::2]))


def _reduce(x: Register) -> tuple[Register, Register]:
    """(n, f), where exp(x) = 2^n * (1 + f)."""
    power = x.fma(math.log2(math.e), _ROUNDER) - _ROUNDER
    rest = power.fma(-_LN2_LOW, power.fma(-_LN2_HIGH, x))
    return power, polynomial(rest, _EXPM1).fma(rest * rest, rest)


def _exp2(x: Register) -> Register:
    power = (x + _ROUNDER) - _ROUNDER
    return _scale(polynomial(x - power, _EXP2), power)


def _scale(x: Register, power: Register, *, is_extreme: bool = False) -> Register:
    """x * 2^power, for a whole power of magnitude up to 126, or 250 if it `is_extreme`."""
    if (scaled := x.fn.isa.scaled(x, power)) is not None:
        return scaled
    if is_extreme:
        half = power.fma(0.5, _ROUNDER) - _ROUNDER
        return _scale(_scale(x, half), power - half)
    return x * ((power + (_ROUNDER + _EXPONENT_BIAS)).bitcast("i32") << 23).bitcast("float")
