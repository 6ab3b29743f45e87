"""The three ops to which torch reduces all of `torch.fft`, `stft` and `istft`."""

from collections.abc import Callable, Sequence

from fxlower.frontend.aten import dft
from fxlower.frontend.aten.arguments import aten, with_dim, wrap_axes
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.rules.complexes import Complex, lowers_complex
from fxlower.frontend.rules.promotion import accept
from fxlower.ir import Dim, DType, dims
from fxlower.ops import Tensor
from fxlower.runtime.dtypes import REALS


def _columns(x: Tensor, axis: int) -> Tensor:
    """A matrix with a column for each line along the axis."""
    return x.move_axis(axis, 0).reshape([x.shape[axis], dims.product(with_dim(x.shape, axis))])


def _from_columns(shape: Sequence[Dim], axis: int) -> Callable[[Tensor], Tensor]:
    """What undoes `_columns` of a tensor of this shape, for columns of any length."""
    return lambda columns: columns.reshape([columns.shape[0], *with_dim(shape, axis)]).move_axis(0, axis)


def _transform_axis(ctx: Context, z: Complex, axis: int) -> Complex:
    return dft.of_complex(ctx, z.each(lambda part: _columns(part, axis))).each(_from_columns(z.shape, axis))


def _transform(ctx: Context, z: Complex, axes: Sequence[int], *, forward: bool) -> Complex:
    """The inverse transform is the forward one with the two parts exchanged, before and after."""
    z = z if forward else Complex(z.imag, z.real)
    for axis in axes:
        z = _transform_axis(ctx, z, axis)
    return z if forward else Complex(z.imag, z.real)


def _normalizer(ctx: Context, normalization: int, lengths: Sequence[Dim]) -> Callable[[Tensor], Tensor]:
    """What divides a result by 1, by the root of the number of points, or by that number."""
    for length in lengths:
        ctx.sizes.require(length, ">=", 1, "Invalid number of data points specified", RuntimeError)
    points = ctx.scalar(dims.product(lengths), DType.F64)
    factor = 1 / (points.map("sqrt") if normalization == 1 else points)
    return lambda x: x * factor.cast(x.dtype) if normalization else x


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(ctx: Context, z: Complex, dim: Sequence[int], normalization: int, forward: bool) -> Complex:
    axes = wrap_axes(dim, z.real.rank)
    normalize = _normalizer(ctx, normalization, [z.shape[axis] for axis in axes])
    return _transform(ctx, z, axes, forward=forward).each(normalize)


@lowers(aten._fft_r2c.default)
def real_to_complex(ctx: Context, x: Tensor, dim: Sequence[int], normalization: int, onesided: bool) -> Complex:
    accept(x.dtype, REALS)
    *others, last = axes = wrap_axes(dim, x.rank)
    normalize = _normalizer(ctx, normalization, [x.shape[axis] for axis in axes])
    count = dims.floor_div(x.shape[last], 2) + 1 if onesided else x.shape[last]
    spectrum = dft.of_real(ctx, _columns(x, last), count).each(_from_columns(x.shape, last))
    return _transform(ctx, spectrum, others, forward=True).each(normalize)


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(ctx: Context, z: Complex, dim: Sequence[int], normalization: int, length: Dim) -> Tensor:
    *others, last = wrap_axes(dim, z.real.rank)
    normalize = _normalizer(ctx, normalization, [length, *(z.shape[axis] for axis in others)])
    ctx.sizes.require(z.shape[last], ">=", dims.floor_div(length, 2) + 1, "the spectrum is too short", RuntimeError)
    half = _transform(ctx, z, others, forward=False).each(lambda part: _columns(part, last))
    return normalize(_from_columns(z.shape, last)(dft.inverse_of_half(ctx, half, length)))
