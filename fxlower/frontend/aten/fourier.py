"""The three ops to which torch reduces all of `torch.fft`, `stft` and `istft`."""

from collections.abc import Callable, Sequence

from fxlower.frontend.aten.arguments import aten, wrap_axes
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.rules.complexes import lowers_complex
from fxlower.frontend.rules.promotion import accept
from fxlower.ir import Dim, DType, dims
from fxlower.ops import Complex, Fourier, Tensor, concat
from fxlower.runtime.dtypes import REALS


def _transform(z: Complex, axes: Sequence[int], *, forward: bool) -> Complex:
    for axis in axes:
        z = Complex.from_pairs(z.real.apply(Fourier("forward" if forward else "inverse", axis, z.shape[axis]), z.imag))
    return z


def _normalizer(ctx: Context, normalization: int, lengths: Sequence[Dim]) -> Callable[[Tensor], Tensor]:
    """What divides by 1, by the root of the number of points, or by that number. On an operand it needs no pass."""
    for length in lengths:
        ctx.sizes.require(length, ">=", 1, "Invalid number of data points specified", RuntimeError)
    points = ctx.scalar(dims.product(lengths), DType.F64)
    factor = 1 / (points.map("sqrt") if normalization == 1 else points)
    return lambda x: x * factor.cast(x.dtype) if normalization else x


def _with_mirror_image(half: Complex, axis: int, length: Dim) -> Complex:
    """The whole spectrum of a real signal."""
    missing = length - half.shape[axis]
    image = half.each(lambda part: part.slice(axis, missing, missing, -1)).conjugate()
    return Complex(concat([half.real, image.real], axis), concat([half.imag, image.imag], axis))


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(ctx: Context, z: Complex, dim: Sequence[int], normalization: int, forward: bool) -> Complex:
    axes = wrap_axes(dim, z.real.rank)
    normalize = _normalizer(ctx, normalization, [z.shape[axis] for axis in axes])
    return _transform(z.each(normalize), axes, forward=forward)


@lowers(aten._fft_r2c.default)
def real_to_complex(ctx: Context, x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Complex:
    accept(x.dtype, REALS)
    *others, last = axes = wrap_axes(dim, x.rank)
    normalize = _normalizer(ctx, normalization, [x.shape[axis] for axis in axes])
    half = Complex.from_pairs(normalize(x).apply(Fourier("of_real", last, x.shape[last])))
    return _transform(half if onesided else _with_mirror_image(half, last, x.shape[last]), others, forward=True)


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(ctx: Context, z: Complex, dim: Sequence[int], normalization: int, length: Dim) -> Tensor:
    *others, last = wrap_axes(dim, z.real.rank)
    normalize = _normalizer(ctx, normalization, [length, *(z.shape[axis] for axis in others)])
    count = dims.floor_div(length, 2) + 1
    ctx.sizes.require(z.shape[last], ">=", count, "the spectrum is too short", RuntimeError)
    half = _transform(z.each(lambda part: normalize(part.slice(last, 0, count))), others, forward=False)
    return half.real.apply(Fourier("to_real", last, length), half.imag)
