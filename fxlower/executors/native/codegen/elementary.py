"""Elementary functions in either precision, by range reduction and Taylor series."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from fxlower.executors.native.codegen.function import Register, Variable

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436026")
_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529104874722961539")
_LARGEST_SQUARED = 1e18
_LARGEST_REDUCED_ANGLE = 2.0**30
"""Beyond this angle, three doubles of pi are too few."""


class _Format(NamedTuple):
    bits: str
    fraction_bits: int
    bias: int
    terms: int
    """The number of terms of a series in x^2 that converges like the sine's up to pi/4."""

    @property
    def rounder(self) -> float:
        """Adding it leaves no bits for a fraction, and the whole number in the lowest."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {"float": _Format("i32", 23, 127, 5), "double": _Format("i64", 52, 1023, 9)}


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    total = x.fn.constant(coefficients[-1], x.element)
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def from_c_library(function: str, *operands: Register) -> Register:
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


def _unless_special(ordinary: Register, is_special: Register, function: str, *operands: Register) -> Register:
    """Rare lanes are left to the C library."""
    result = Variable(ordinary)
    with ordinary.fn.when(is_special.any()):
        result.set(ordinary.fn.select(is_special, from_c_library(function, *operands), ordinary))
    return result.get()


def _parts(number: Fraction, count: int, bits: int) -> list[float]:
    """Numbers of so many bits each, whose sum is nearly this one."""
    parts = []
    for _ in range(count):
        fraction, exponent = math.frexp(number)
        parts.append(math.ldexp(round(fraction * 2**bits), exponent - bits))
        number -= Fraction(parts[-1])
    return parts


def _less_multiples(x: Register, period: Fraction, count: int) -> tuple[Register, Register]:
    """(n, r), where x = n * period + r and r is at most half a period."""
    form = _FORMATS[x.element]
    multiples = x.fma(float(1 / period), form.rounder) - form.rounder
    for part in _parts(period, count, form.fraction_bits + 1):
        x = multiples.fma(-part, x)
    return multiples, x


def _power_of_two(n: Register) -> Register:
    form = _FORMATS[n.element]
    return ((n + (form.rounder + form.bias)).bitcast(form.bits) << form.fraction_bits).bitcast(n.element)


def _exponential(x: Register, terms: int | None = None) -> tuple[Register, Register, Register]:
    """(a, b, f), where exp(x) = a * b * (1 + f). The powers of two are two, so that neither overflows."""
    form = _FORMATS[x.element]
    limit = (form.bias + form.fraction_bits + 2) * math.log(2)
    power, rest = _less_multiples(x.max(-limit).min(limit), _LN2, 2)
    series = [1 / math.factorial(n) for n in range(2, terms or form.terms * 3 // 2 + 2)]
    half = power.fma(0.5, form.rounder) - form.rounder
    return _power_of_two(half), _power_of_two(power - half), polynomial(rest, series).fma(rest * rest, rest)


def exp(x: Register, terms: int | None = None) -> Register:
    first, second, fraction = _exponential(x, terms)
    return first.fma(fraction, first) * second


def expm1(x: Register) -> Register:
    first, second, fraction = _exponential(x.max(-64))
    return x.fn.select(x.eq(0), x, first.fma(fraction, first - 1 / second) * second)


def tanh(x: Register) -> Register:
    grown = expm1(x.fn.intrinsic("fabs", x).min(20) * 2)
    return x.fn.intrinsic("copysign", grown / (grown + 2), x)


def _logarithm(x: Register, correction: Register | float = 0, terms: int | None = None) -> Register:
    """log(x) + correction, for a positive, normal and finite x."""
    form, fn = _FORMATS[x.element], x.fn
    bits = x.bitcast(form.bits)
    exponent = bits - fn.constant(math.sqrt(0.5), x.element).bitcast(form.bits) >> form.fraction_bits
    f = (bits - (exponent << form.fraction_bits)).bitcast(x.element) - 1
    rounder = fn.constant(form.rounder, x.element)
    power = (exponent + rounder.bitcast(form.bits)).bitcast(x.element) - rounder
    # log(1 + f) is 2 atanh(s). It is written as f plus a small term, so that the division's rounding hardly counts.
    s = f / (f + 2)
    odd = polynomial(s * s, [2 / (2 * n + 1) for n in range(1, terms or form.terms + 2)]) * (s * s)
    high, low = _parts(_LN2, 2, form.fraction_bits + 1)
    return power.fma(high, s.fma(odd - f, power.fma(low, correction)) + f)


def _with_edges(logarithm: Register, x: Register) -> Register:
    fn = x.fn
    return fn.select((x > 0) & (x < math.inf), logarithm, fn.select(x.eq(0), -math.inf, fn.select(x < 0, math.nan, x)))


def log(x: Register) -> Register:
    form, fn = _FORMATS[x.element], x.fn
    is_denormal, shift = x < 2.0 ** (1 - form.bias), form.fraction_bits + 1
    correction = fn.select(is_denormal, fn.constant(-shift * math.log(2), x.element), 0)
    return _with_edges(_logarithm(fn.select(is_denormal, x * 2.0**shift, x), correction), x)


def log1p(x: Register) -> Register:
    rounded = x + 1
    return x.fn.select(x.eq(0), x, _with_edges(_logarithm(rounded, (x - (rounded - 1)) / rounded), rounded))


def sine_and_cosine(x: Register) -> tuple[Register, Register]:
    fn, form, is_wide = x.fn, _FORMATS[x.element], x.element == "double"
    quarters, rest = _less_multiples(x if is_wide else x.convert("fpext", "double"), _HALF_PI, 2 + is_wide)
    quadrant = (quarters + _FORMATS["double"].rounder).bitcast("i64").convert("trunc", "i32")
    rest = rest if is_wide else rest.convert("fptrunc", "float")
    square, steps = rest * rest, range(1, form.terms + 1)
    sine = polynomial(square, [(-1) ** n / math.factorial(2 * n + 1) for n in steps[:-1]]).fma(square * rest, rest)
    cosine = polynomial(square, [1, *((-1) ** n / math.factorial(2 * n) for n in steps)])

    def turned(quadrant: Register) -> Register:
        value = fn.select((quadrant & 1).eq(0), sine, cosine)
        return fn.select((quadrant & 2).eq(0), value, -value)

    return fn.select(x.eq(0), x, turned(quadrant)), turned(quadrant + 1)


def _circular(function: str, combine: Callable[[Register, Register], Register]) -> Callable[[Register], Register]:
    def apply(x: Register) -> Register:
        is_large = x.fn.intrinsic("fabs", x) > _LARGEST_REDUCED_ANGLE
        return _unless_special(combine(*sine_and_cosine(x)), is_large, function, x)

    return apply


def power(x: Register, y: Register) -> Register:
    if x.element == "double":
        return from_c_library("pow", x, y)
    # In f64, but with only as many terms as a result in f32 needs.
    wide_x, wide_y = (each.convert("fpext", "double") for each in (x, y))
    ordinary = exp(_logarithm(wide_x, terms=7) * wide_y, terms=9).convert("fptrunc", "float")
    is_special = ~((x > 0) & (x < math.inf) & (x.fn.intrinsic("fabs", y) < math.inf))
    return _unless_special(ordinary, is_special, "pow", x, y)


def _magnitude(x: Register) -> Register:
    return x.fn.intrinsic("fabs", x)


def _signed_like(x: Register, magnitude: Register) -> Register:
    return x.fn.intrinsic("copysign", magnitude, x)


def _half_exp(x: Register) -> Register:
    """Half of exp(x). It is halved first, so that it overflows no sooner than it must."""
    first, second, fraction = _exponential(x)
    return (first * 0.5).fma(fraction, first * 0.5) * second


def cosh(x: Register) -> Register:
    half = _half_exp(_magnitude(x))
    return half + 0.25 / half


def sinh(x: Register) -> Register:
    size, series = _magnitude(x), [1 / math.factorial(2 * n + 1) for n in range(1, _FORMATS[x.element].terms + 1)]
    half = _half_exp(size)
    near = polynomial(x * x, series).fma(x * x * size, size)
    return _signed_like(x, x.fn.select(size < 1, near, half - 0.25 / half))


def _log_of_one_and(excess: Register, x: Register) -> Register:
    """log(1 + excess). Where x is too large to square, 1 + excess is 2x."""
    fn, is_large = x.fn, x > _LARGEST_SQUARED
    return log1p(fn.select(is_large, x, excess)) + fn.select(is_large, fn.constant(math.log(2), x.element), 0)


def asinh(x: Register) -> Register:
    size = _magnitude(x)
    return _signed_like(x, _log_of_one_and(size + x * x / (x.fn.intrinsic("sqrt", x.fma(x, 1)) + 1), size))


def acosh(x: Register) -> Register:
    return x.fn.select(x < 1, math.nan, _log_of_one_and(x - 1 + x.fn.intrinsic("sqrt", x.fma(x, -1)), x))


def atanh(x: Register) -> Register:
    size = _magnitude(x)
    return _signed_like(x, log1p(size * 2 / (1 - size)) * 0.5)


def _angle(rise: Register, run: Register) -> Register:
    """The angle of a point with no negative coordinate.

    It is reduced to within an eighth of pi of a multiple of a quarter.
    """
    fn, form, element = rise.fn, _FORMATS[rise.element], rise.element
    is_steep = rise > run
    slope = fn.select(is_steep, run, rise) / fn.select(is_steep, rise, run)
    is_middling = slope > math.tan(math.pi / 8)
    rest = fn.select(is_middling, (slope - 1) / (slope + 1), slope)
    rest = fn.select(is_steep, -rest, rest)
    quarters = fn.select(is_middling, 1, fn.select(is_steep, fn.constant(2, element), 0))
    high, low = _parts(_HALF_PI / 2, 2, form.fraction_bits + 1)
    series = [(-1) ** n / (2 * n + 1) for n in range(1, form.fraction_bits * 3 // 8 + 2)]
    return quarters.fma(high, polynomial(rest * rest, series).fma(rest * rest * rest, quarters * low) + rest)


def _turned_back(angle: Register, x: Register) -> Register:
    """The angle's mirror image where x has its sign bit, and otherwise the angle."""
    return x.fn.select(x.bitcast(_FORMATS[x.element].bits) < 0, math.pi - angle, angle)


def _other_side(x: Register) -> Register:
    return x.fn.intrinsic("sqrt", (-x).fma(x, 1))


def atan2(y: Register, x: Register) -> Register:
    angle = _signed_like(y, _turned_back(_angle(_magnitude(y), _magnitude(x)), x))
    return _unless_special(angle, angle.ne(angle), "atan2", y, x)


def fmod(x: Register, y: Register) -> Register:
    """Exact: while the rounded quotient has few enough bits, it is right or one too large."""
    fn, dividend, divisor = x.fn, _magnitude(x), _magnitude(y)
    quotient = fn.intrinsic("floor", dividend / divisor)
    rest = (-quotient).fma(divisor, dividend)
    is_special = ~(quotient < 2.0 ** _FORMATS[x.element].fraction_bits) | rest.ne(rest)
    return _unless_special(_signed_like(x, fn.select(rest < 0, rest + divisor, rest)), is_special, "fmod", x, y)


FUNCTIONS: dict[str, Callable[..., Register]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "sin": _circular("sin", lambda sine, cosine: sine),
    "cos": _circular("cos", lambda sine, cosine: cosine),
    "tan": _circular("tan", Register.__truediv__),
    "pow": power,
    "fmod": fmod,
    "asin": lambda x: _signed_like(x, _angle(_magnitude(x), _other_side(x))),
    "acos": lambda x: _turned_back(_angle(_other_side(x), _magnitude(x)), x),
    "atan": lambda x: _signed_like(x, _angle(_magnitude(x), x.fn.constant(1, x.element, x.lanes))),
    "atan2": atan2,
    "sinh": sinh,
    "cosh": cosh,
    "asinh": asinh,
    "acosh": acosh,
    "atanh": atanh,
}
