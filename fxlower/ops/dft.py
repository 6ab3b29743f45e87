"""The discrete Fourier transform of each column of a matrix, as a few matrix products.

A length is split into small factors, as Cooley and Tukey do, and each factor is one product with its DFT matrix. A
length that has a large prime factor, or that only the call knows, becomes Bluestein's convolution of a length that
can be split.
"""

import functools
import math
from collections.abc import Sequence

import sympy

from fxlower.ir import Builder, Dim, DType, dims
from fxlower.ops.complexes import Complex
from fxlower.ops.tensor import Tensor, concat, iota

_USUAL_FACTOR = 32
"""A larger factor costs more arithmetic for each element than the further pass over memory that it saves."""
_LARGEST_FACTOR = 128
"""Up to this length, a prime is cheaper as one product than as a convolution."""
_FACTORS_OF_UNKNOWN_LENGTH = 4
"""The graph is fixed, so it is the factors that grow with the length: to 38 for a million points."""
_GUESSED_FACTORS = 2, 4, 8, 16, 32, 64


def of_complex(z: Complex) -> Complex:
    factors = _factors(z.shape[0])
    return _factored(z, factors) if factors else _by_convolution(z, z.shape[0])


def of_real(x: Tensor, count: Dim) -> Complex:
    """The first `count` frequencies."""
    factors, frequencies = _factors(x.shape[0]), iota(x.builder, count)
    spectrum = _factored_real(x, factors, frequencies) if factors else _by_convolution(x, count)
    # Rounding errors would decide the sign of these frequencies' angles.
    return Complex(spectrum.real, _is_own_mirror(frequencies, x.shape[0]).where(0, spectrum.imag))


def inverse_of_half(half: Complex, length: Dim) -> Tensor:
    """The real signal, times its length, whose spectrum starts so.

    The spectrum's real part is even and its imaginary part is odd, so one real transform of their difference keeps
    them apart.
    """
    frequencies = iota(half.real.builder, length)
    mirrored = frequencies.map("minimum", frequencies.like(length) - frequencies)
    odd = _is_own_mirror(frequencies, length).where(0, half.imag.take(0, mirrored))
    difference = half.real.take(0, mirrored) - (mirrored < frequencies).unsqueeze(1).where(-odd, odd)
    spectrum = of_real(difference, length)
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


def _builder_and_dtype(x: Tensor | Complex) -> tuple[Builder, DType]:
    part = x.real if isinstance(x, Complex) else x
    return part.builder, part.dtype


def _roots(exponents: Tensor, order: Dim, dtype: DType) -> Complex:
    """exp(-2 pi i exponents / order), for integers that are not negative. The angle is reduced before it is rounded."""
    angles = exponents.map("rem", order).cast(DType.F64) / order * (-2 * math.pi)
    return Complex(angles.map("cos").cast(dtype), angles.map("sin").cast(dtype))


def _table(builder: Builder, rows: Dim, columns: Dim, order: Dim, dtype: DType) -> Complex:
    return _roots(iota(builder, rows).unsqueeze(1) * iota(builder, columns), order, dtype)


def _multiply(matrix: Complex, x: Tensor | Complex) -> Complex:
    """Multiplies complex matrices as one real product, with the imaginary parts below the real ones."""
    weights = concat([matrix.real, matrix.imag], 0)
    if isinstance(x, Complex):
        weights = concat([weights, concat([-matrix.imag, matrix.real], 0)], 1)
        x = concat([x.real, x.imag], 0)
    both, rows = weights @ x, matrix.shape[0]
    return Complex(both.slice(0, 0, rows), both.slice(0, rows, rows))


def _factored(x: Tensor | Complex, factors: Sequence[Dim], residues: "Dim | None" = None) -> Complex:
    """The frequencies whose remainders by the first factor are below `residues`, in order. By default, all."""
    (first, *others), (length, width) = factors, x.shape
    (builder, dtype), residues, rest = _builder_and_dtype(x), residues or first, dims.product(others)
    blocks = [first, rest * width]
    x = x.each(lambda part: part.reshape(blocks)) if isinstance(x, Complex) else x.reshape(blocks)
    partial = _multiply(_table(builder, residues, first, first, dtype), x)
    if not others:
        return partial
    twiddles = _table(builder, residues, rest, length, dtype).each(lambda part: part.unsqueeze(2))
    turned = partial.each(lambda part: part.reshape([residues, rest, width])) * twiddles
    columns = turned.each(lambda part: part.swap_axes(0, 1).reshape([rest, residues * width]))
    return _factored(columns, others).each(lambda part: part.reshape([rest * residues, width]))


def _factored_real(x: Tensor, factors: Sequence[int], frequencies: Tensor) -> Complex:
    """Half of the frequencies are computed. The others are the conjugates of their mirror images."""
    first, residues = factors[0], factors[0] // 2 + 1
    is_computed = frequencies.map("rem", first) < residues
    sources = is_computed.where(frequencies, frequencies.like(x.shape[0]) - frequencies)
    rows = sources / first * residues + sources.map("rem", first)
    found = _factored(x, factors, residues).each(lambda part: part.take(0, rows))
    return Complex(found.real, is_computed.unsqueeze(1).where(found.imag, -found.imag))


def _by_convolution(x: Tensor | Complex, count: Dim) -> Complex:
    """The first `count` frequencies. Since 2jk is j*j + k*k - (k - j)**2, they are a convolution with a chirp."""
    length, (builder, dtype) = x.shape[0], _builder_and_dtype(x)
    factors = _factors_covering(length + count - 1)
    padded = dims.product(factors)

    def chirp(places: Tensor) -> Complex:
        return _roots((places * places).unsqueeze(1), 2 * length, dtype)

    signal = chirp(iota(builder, length)) * x if isinstance(x, Complex) else chirp(iota(builder, length)).scaled(x)
    signal = signal.each(lambda part: part.pad([(0, padded - length), (0, 0)]))
    places = iota(builder, padded)
    kernel = chirp((places < count).where(places, places - padded)).conjugate()
    product = _factored(signal, factors) * _factored(kernel, factors).each(lambda part: part / padded)
    convolved = _factored(product.conjugate(), factors).conjugate()
    return convolved.each(lambda part: part.slice(0, 0, count)) * chirp(iota(builder, count))


def _factors_covering(least: Dim) -> list[Dim]:
    """Small factors whose product is `least` or a little more."""
    if isinstance(least, int):
        count = math.ceil(math.log(least, _USUAL_FACTOR))
        factor = math.ceil(least ** (1 / count))
    else:
        count = _FACTORS_OF_UNKNOWN_LENGTH
        # A size has no roots. A step of Newton's method never ends below one, so the least of several is nearest.
        steps = (dims.floor_div(least + (count - 1) * x**count, count * x ** (count - 1)) for x in _GUESSED_FACTORS)
        factor = functools.reduce(dims.minimum, steps)
    factors = [factor] * (count - 1)
    return [*factors, dims.ceil_div(least, dims.product(factors))]
