"""The discrete Fourier transform of each column of a matrix, as a few matrix products.

A length is split into small factors, as Cooley and Tukey do, and each factor is one product with its DFT matrix. A
length that has a large prime factor, or that only the call knows, becomes Bluestein's convolution of a length that
can be split.
"""

import math
from collections.abc import Sequence

import sympy

from fxlower import ops
from fxlower.frontend.lowering import Context
from fxlower.frontend.rules.complexes import Complex
from fxlower.ir import Dim, DType, dims
from fxlower.ops import Tensor

_USUAL_FACTOR = 32
"""A larger factor costs more arithmetic for each element than the further pass over memory that it saves."""
_LARGEST_FACTOR = 128
"""Up to this length, a prime is cheaper as one product than as a convolution."""
_FACTORS_OF_UNKNOWN_LENGTH = 4
"""The graph is fixed, so it is the factors that grow with the length: to 38 for a million points."""


def of_complex(ctx: Context, z: Complex) -> Complex:
    factors = _factors(z.shape[0])
    return _factored(ctx, z, factors) if factors else _by_convolution(ctx, z, z.shape[0])


def of_real(ctx: Context, x: Tensor, count: Dim) -> Complex:
    """The first `count` frequencies."""
    length, frequencies = x.shape[0], ctx.iota(count)
    if factors := _factors(length):
        spectrum = _factored_real(ctx, x, factors, frequencies)
    else:
        spectrum = _by_convolution(ctx, x, count)
    # Rounding errors would decide the sign of these frequencies' angles.
    return Complex(spectrum.real, _is_own_mirror(frequencies, length).where(0, spectrum.imag))


def inverse_of_half(ctx: Context, half: Complex, length: Dim) -> Tensor:
    """The real signal, times its length, whose spectrum starts so.

    The spectrum's real part is even and its imaginary part is odd, so one real transform of their difference keeps
    them apart.
    """
    frequencies = ctx.iota(length)
    mirrored = frequencies.map("minimum", frequencies.like(length) - frequencies)
    odd = _is_own_mirror(frequencies, length).where(0, half.imag.take(0, mirrored))
    difference = half.real.take(0, mirrored) - (mirrored < frequencies).unsqueeze(1).where(-odd, odd)
    spectrum = of_real(ctx, difference, length)
    return spectrum.real - spectrum.imag


def _is_own_mirror(frequencies: Tensor, length: Dim) -> Tensor:
    """A column that marks the frequencies at which a real signal's spectrum is real."""
    return (frequencies.eq(0) | (2 * frequencies).eq(length)).unsqueeze(1)


def _factors(length: Dim) -> list[int] | None:
    """Few factors of similar size, the largest first. None if the length cannot be split into small ones."""
    if not isinstance(length, int):
        return None
    primes = sympy.factorint(length, multiple=True)
    if max(primes, default=1) > _LARGEST_FACTOR:
        return None
    factors = [1] * max(math.ceil(math.log2(length) / math.log2(_USUAL_FACTOR)), 1)
    for prime in reversed(primes):
        factors[factors.index(min(factors))] *= int(prime)
    return sorted((each for each in factors if each > 1), reverse=True) or [1]


def _part_dtype(x: Tensor | Complex) -> DType:
    return (x.real if isinstance(x, Complex) else x).dtype


def _roots(exponents: Tensor, order: Dim, dtype: DType) -> Complex:
    """exp(-2 pi i exponents / order), for integers that are not negative. The angle is reduced before it is rounded."""
    angles = exponents.map("rem", order).cast(DType.F64) / order * (-2 * math.pi)
    return Complex(angles.map("cos").cast(dtype), angles.map("sin").cast(dtype))


def _table(ctx: Context, rows: Dim, columns: Dim, order: Dim, dtype: DType) -> Complex:
    return _roots(ctx.iota(rows).unsqueeze(1) * ctx.iota(columns), order, dtype)


def _multiply(matrix: Complex, x: Tensor | Complex) -> Complex:
    """Multiplies complex matrices as one real product, with the imaginary parts below the real ones."""
    weights = ops.concat([matrix.real, matrix.imag], 0)
    if isinstance(x, Complex):
        weights = ops.concat([weights, ops.concat([-matrix.imag, matrix.real], 0)], 1)
        x = ops.concat([x.real, x.imag], 0)
    both, rows = weights @ x, matrix.shape[0]
    return Complex(both.slice(0, 0, rows), both.slice(0, rows, rows))


def _factored(ctx: Context, x: Tensor | Complex, factors: Sequence[Dim], residues: "Dim | None" = None) -> Complex:
    """The frequencies whose remainders by the first factor are below `residues`, in order. By default, all."""
    (first, *others), (length, width) = factors, x.shape
    dtype, residues, rest = _part_dtype(x), residues or first, dims.product(others)
    blocks = [first, rest * width]
    x = x.each(lambda part: part.reshape(blocks)) if isinstance(x, Complex) else x.reshape(blocks)
    partial = _multiply(_table(ctx, residues, first, first, dtype), x)
    if not others:
        return partial
    twiddles = _table(ctx, residues, rest, length, dtype).each(lambda part: part.unsqueeze(2))
    turned = partial.each(lambda part: part.reshape([residues, rest, width])) * twiddles
    columns = turned.each(lambda part: part.swap_axes(0, 1).reshape([rest, residues * width]))
    return _factored(ctx, columns, others).each(lambda part: part.reshape([rest * residues, width]))


def _factored_real(ctx: Context, x: Tensor, factors: Sequence[int], frequencies: Tensor) -> Complex:
    """Half of the frequencies are computed. The others are the conjugates of their mirror images."""
    first, residues = factors[0], factors[0] // 2 + 1
    is_computed = frequencies.map("rem", first) < residues
    sources = is_computed.where(frequencies, frequencies.like(x.shape[0]) - frequencies)
    rows = sources / first * residues + sources.map("rem", first)
    found = _factored(ctx, x, factors, residues).each(lambda part: part.take(0, rows))
    return Complex(found.real, is_computed.unsqueeze(1).where(found.imag, -found.imag))


def _by_convolution(ctx: Context, x: Tensor | Complex, count: Dim) -> Complex:
    """The first `count` frequencies. Since 2jk is j*j + k*k - (k - j)**2, they are a convolution with a chirp."""
    length, dtype = x.shape[0], _part_dtype(x)
    factors = _factors_covering(ctx, length + count - 1)
    padded = dims.product(factors)

    def chirp(places: Tensor) -> Complex:
        return _roots((places * places).unsqueeze(1), 2 * length, dtype)

    signal = chirp(ctx.iota(length)) * x if isinstance(x, Complex) else chirp(ctx.iota(length)).scaled(x)
    signal = signal.each(lambda part: part.pad([(0, padded - length), (0, 0)]))
    places = ctx.iota(padded)
    kernel = chirp((places < count).where(places, places - padded)).conjugate()
    product = _factored(ctx, signal, factors) * _factored(ctx, kernel, factors).each(lambda part: part / padded)
    convolved = _factored(ctx, product.conjugate(), factors).conjugate()
    return convolved.each(lambda part: part.slice(0, 0, count)) * chirp(ctx.iota(count))


def _factors_covering(ctx: Context, least: Dim) -> list[Dim]:
    """Small factors whose product is `least` or a little more."""
    if isinstance(least, int):
        count = math.ceil(math.log(least, _USUAL_FACTOR))
        factor = math.ceil(least ** (1 / count))
    else:
        count = _FACTORS_OF_UNKNOWN_LENGTH
        factor = ctx.item(ctx.scalar(least, DType.F64).map("pow", 1 / count).cast(DType.I64) + 1)
        ctx.sizes.require(factor, ">=", 1, "a factor of a length must be positive")
    factors = [factor] * (count - 1)
    return [*factors, dims.ceil_div(least, dims.product(factors))]
