"""Ops that make complex tensors, take them apart, or mix their parts element by element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.aten.complex_linear import parts_of
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.complexes import PART_DTYPES, lowers_complex
from fxlower.frontend.rules.promotion import broadcast_together, floating, promote, result_type, same_dtype
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import DType, ShapeError
from fxlower.ops import Complex, Tensor
from fxlower.runtime.dtypes import REALS


@lowers(aten.view_as_complex.default, aten.view_as_complex_copy.default)
def view_as_complex(ctx: Context, pairs: Tensor) -> Complex:
    same_dtype(pairs, accepted=REALS)
    if pairs.rank == 0:
        raise ShapeError("Input tensor must have one or more dimensions")
    ctx.sizes.require_equal(pairs.shape[-1], 2, "Tensor must have a last dimension of size 2")
    return Complex.from_pairs(pairs)


@lowers(aten.complex.default)
def from_parts(ctx: Context, real: Tensor, imag: Tensor) -> Complex:
    same_dtype(real, imag, accepted=REALS)
    return Complex(*broadcast_together(ctx, real, imag))


@lowers(aten.polar.default)
def polar(ctx: Context, length: Tensor, angle: Tensor) -> Complex:
    return _polar(*promote(ctx, same_dtype(length, angle, accepted=REALS), length, angle))


def _polar(length: Tensor, angle: Tensor) -> Complex:
    return Complex(length * angle.map("cos"), length * angle.map("sin"))


def _length(z: Complex) -> Tensor:
    return floats.hypot(z.real, z.imag)


def _angle(z: Complex) -> Tensor:
    return z.imag.map("atan2", z.real)


def _where(condition: Tensor, then: Complex, otherwise: Complex) -> Complex:
    return Complex(condition.where(then.real, otherwise.real), condition.where(then.imag, otherwise.imag))


def _sign(z: Complex) -> Complex:
    length = _length(z)
    return z.each(lambda part: length.eq(0).where(0, part / length))


def _quotient(a: Complex, b: Complex) -> Complex:
    """The divisor is scaled by its larger part, so that its square neither overflows nor vanishes."""
    larger = b.real.map("abs").map("maximum", b.imag.map("abs"))
    unit = b.each(lambda part: floats.is_inf(part).where(floats.sign(part), part / larger))
    square = unit.real * unit.real + unit.imag * unit.imag
    return _where(larger.eq(0), a, (a * unit.conjugate()).each(lambda part: part / square)).each(lambda x: x / larger)


def _reciprocal(z: Complex) -> Complex:
    return _quotient(Complex(z.real.like(1), z.real.like(0)), z)


def _exp(z: Complex) -> Complex:
    result = _polar(z.real.map("exp"), z.real.eq(-math.inf).where(0, z.imag))
    return Complex(result.real, z.imag.eq(0).where(z.imag, result.imag))


def _log(z: Complex) -> Complex:
    return Complex(_length(z).map("log"), _angle(z))


def _sqrt(z: Complex) -> Complex:
    """The larger part comes from a sum of positive terms, and the smaller from that, so nothing cancels."""
    large = (_length(z) / 2 + z.real.map("abs") / 2).map("sqrt")
    small, is_left = large.eq(0).where(0, z.imag.map("abs") / (2 * large)), z.real < 0
    return Complex(is_left.where(small, large), floats.copysign(is_left.where(large, small), z.imag))


def _sin(z: Complex) -> Complex:
    return Complex(z.real.map("sin") * z.imag.map("cosh"), z.real.map("cos") * z.imag.map("sinh"))


def _cos(z: Complex) -> Complex:
    return Complex(z.real.map("cos") * z.imag.map("cosh"), -z.real.map("sin") * z.imag.map("sinh"))


_UNARY: dict[OpOverload, Callable[[Complex], Complex | Tensor]] = {
    **dict.fromkeys((aten._conj.default, aten._conj_copy.default, aten._conj_physical.default), Complex.conjugate),
    **dict.fromkeys((aten.view_as_real.default, aten.view_as_real_copy.default), Complex.pairs),
    aten.abs.default: _length,
    aten.angle.default: _angle,
    aten.cos.default: _cos,
    aten.exp.default: _exp,
    aten.isinf.default: lambda z: floats.is_inf(z.real) | floats.is_inf(z.imag),
    aten.isnan.default: lambda z: floats.is_nan(z.real) | floats.is_nan(z.imag),
    aten.log.default: _log,
    aten.reciprocal.default: _reciprocal,
    aten.rsqrt.default: lambda z: _reciprocal(_sqrt(z)),
    aten.sgn.default: _sign,
    aten.sin.default: _sin,
    aten.sqrt.default: _sqrt,
}


def _unary(formula: Callable[[Complex], Complex | Tensor], ctx: Context, z: Complex) -> Complex | Tensor:
    return formula(z)


for _target, _formula in _UNARY.items():
    lowers_complex(_target)(partial(_unary, _formula))


def _promoted(ctx: Context, left: Any, right: Any) -> tuple[Complex, Complex]:
    """Two tensors or numbers, real or complex, as aligned complex tensors of their result's dtype."""
    parts = *parts_of(ctx, left), *parts_of(ctx, right)
    a, b, c, d = promote(ctx, floating(result_type(*parts)), *parts)
    return Complex(a, b), Complex(c, d)


@lowers_complex(aten.mul.Tensor, aten.mul.Scalar)
def mul(ctx: Context, left: Any, right: Any) -> Complex:
    a, b = _promoted(ctx, left, right)
    return a * b


@lowers_complex(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(ctx: Context, left: Any, right: Any, *, rounding_mode: str | None = None) -> Complex:
    if rounding_mode:
        raise Unsupported("a complex quotient cannot be rounded")
    return _quotient(*_promoted(ctx, left, right))


@lowers_complex(aten.eq.Tensor, aten.eq.Scalar)
def eq(ctx: Context, left: Any, right: Any) -> Tensor:
    a, b = _promoted(ctx, left, right)
    return a.real.eq(b.real) & a.imag.eq(b.imag)


@lowers_complex(aten.ne.Tensor, aten.ne.Scalar)
def ne(ctx: Context, left: Any, right: Any) -> Tensor:
    return ~eq(ctx, left, right)


_SIMPLE_POWERS: dict[complex, Callable[[Complex], Complex]] = {
    -2: lambda z: _reciprocal(z * z),
    -1: _reciprocal,
    -0.5: lambda z: _reciprocal(_sqrt(z)),
    0: lambda z: Complex(z.real.like(1), z.real.like(0)).each(lambda part: part.broadcast(z.shape)),
    0.5: _sqrt,
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
}


@lowers_complex(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(ctx: Context, base: Any, exponent: Any) -> Complex:
    z, w = _promoted(ctx, base, exponent)
    if isinstance(exponent, int | float | complex) and exponent in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[exponent](z)
    wide, dtype = partial(Tensor.cast, dtype=DType.F64), z.real.dtype  # `exp` magnifies the logarithm's rounding.
    return _exp(w.each(wide) * _log(z.each(wide))).each(lambda part: part.cast(dtype))


@lowers_complex(aten.linalg_vector_norm.default)
def vector_norm(ctx: Context, z: Any, *args: Any, dtype: torch.dtype | None = None) -> Any:
    if not isinstance(z, Complex) or dtype not in (None, *PART_DTYPES):
        raise Unsupported("its operand and its dtype must both be complex")
    wide = z.each(lambda part: part.cast(PART_DTYPES[dtype])) if dtype else z
    return ctx.call(aten.linalg_vector_norm.default, _length(wide), *args)
