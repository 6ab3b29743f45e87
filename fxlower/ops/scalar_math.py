"""The elementwise functions that numpy lacks, or defines otherwise."""

import math
from functools import cache

import numpy as np

from fxlower.ir import Array

_ERF_POINTS_PER_UNIT = 128
_ERF_SATURATES = 6
_ERF_DEGREES = {np.dtype(np.float32): 3, np.dtype(np.float64): 7}


def divide(a: Array, b: Array) -> Array:
    """Integers truncate; dividing one by 0 gives 0, and the lowest by -1 wraps."""
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def power(base: Array, exponent: Array) -> Array:
    """Integers wrap; a negative integer exponent gives 0 unless the base is 1 or -1."""
    if base.dtype.kind == "f":
        # numpy takes a square root for a broadcast exponent of 0.5, which differs at -inf.
        result: Array = np.float_power(base, exponent).astype(base.dtype)
        return result
    magnitude = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros((), base.dtype), magnitude)


def erf(x: Array) -> Array:
    """Taylor's series around the nearest point of a table."""
    clipped = np.fmin(np.abs(x), _ERF_SATURATES)
    nearest = np.rint(clipped * _ERF_POINTS_PER_UNIT)
    offset, row = clipped - nearest / _ERF_POINTS_PER_UNIT, nearest.astype(np.intp)
    total = np.zeros_like(x)
    for coefficients in _erf_table(x.dtype)[::-1]:
        total = total * offset + coefficients.take(row)
    return np.where(np.isnan(x), x, np.copysign(total, x))


@cache
def _erf_table(dtype: np.dtype[np.floating]) -> Array:
    """Row n holds erf's nth derivative over n!, which is a Hermite polynomial times the Gaussian."""
    points = np.arange(_ERF_SATURATES * _ERF_POINTS_PER_UNIT + 1) / _ERF_POINTS_PER_UNIT
    gaussian = 2 / math.sqrt(math.pi) * np.exp(-points * points)
    hermites = (np.polynomial.Hermite.basis(n)(points) for n in range(_ERF_DEGREES[dtype]))
    slopes = ((-1) ** n * hermite * gaussian / math.factorial(n + 1) for n, hermite in enumerate(hermites))
    return np.array([[math.erf(point) for point in points], *slopes], dtype)
