"""Interpolation, one axis at a time. Coordinates are computed in eager's precision, so the same pixels are read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import aten, require_rank, static_float, with_dim
from fxlower.frontend.aten.assembly import add_at
from fxlower.frontend.aten.windows import Taps
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import accept, convert
from fxlower.frontend.torch_private import real_tensors
from fxlower.ir import Dim, DType, ShapeError, dims
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import FLOATS, REALS


class _Axis(NamedTuple):
    ctx: Context
    source: Dim
    target: Dim
    factor: "Operand | None"
    """The user's scale factor, which gives other coordinates than the sizes would."""
    align_corners: bool
    dtype: DType
    is_vectorised: Tensor
    """Which of its two kernels eager takes for the nearest pixel. They do not always read the same one."""

    @property
    def step(self) -> Tensor:
        """The distance between neighbours of the result, in the source."""
        if self.align_corners:
            span = (self.source - 1) * dims.minimum(self.target - 1, 1)
            return self.ctx.scalar(span, self.dtype) / dims.maximum(self.target - 1, 1)
        if self.factor is None or (isinstance(self.factor, float) and self.factor <= 0):
            return self.ctx.scalar(self.source, self.dtype) / self.target
        return (1 / convert(self.ctx, self.factor, DType.F64)).cast(self.dtype)

    @property
    def places(self) -> Tensor:
        return self.ctx.iota(self.target).cast(self.dtype)

    @property
    def centres(self) -> Tensor:
        if self.align_corners:
            return self.step * self.places
        # Eager fuses this multiply and add, so it rounds once.
        return (self.step.cast(DType.F64) * (self.places + 0.5).cast(DType.F64) - 0.5).cast(self.dtype)

    @property
    def always(self) -> Tensor:
        return self.ctx.scalar(True, DType.BOOL)

    @property
    def unchanged(self) -> Tensor:
        return self.grows_by(0)

    def grows_by(self, count: Dim) -> Tensor:
        return self.ctx.scalar(self.target - self.source - count, DType.I64).eq(0)

    def inside(self, positions: Tensor) -> Tensor:
        return floats.clip(positions.cast(DType.I64), 0, self.source - 1)


def _nearest(axis: _Axis) -> Tensor:
    """The vectorised kernel works in f32, and ignores the factor of an axis that keeps or doubles its size."""
    narrow = axis._replace(dtype=DType.F32)
    step = axis.unchanged.where(1, axis.grows_by(axis.source).where(0.5, narrow.step))
    return axis.inside(axis.is_vectorised.where(narrow.places * step, (axis.places * axis.step).cast(DType.F32)))


def _nearest_exact(axis: _Axis) -> Tensor:
    narrow = axis._replace(dtype=DType.F32)
    generic = (axis.centres + 0.5).cast(DType.F32)
    return axis.inside(axis.is_vectorised.where((narrow.places + 0.5) * narrow.step, generic))


def _linear(axis: _Axis) -> Taps:
    centres = axis.unchanged.where(axis.places, axis.centres.map("maximum", 0))
    left = axis.inside(centres)
    share = floats.clip(centres - left.cast(axis.dtype), 0, 1).unsqueeze(0)
    offsets = axis.unchanged.where(0, axis.ctx.iota(2).unsqueeze(1))  # Even a weight of 0 spreads an infinity, as NaN.
    return Taps(axis.inside(left + offsets), axis.always, ops.concat([1 - share, share], 0))


def cubic_kernel(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return (distance <= 1).where(near, (distance < 2).where(far, 0))


def _cubic(axis: _Axis) -> Taps:
    centres, offsets = axis.centres, (axis.ctx.iota(4) - 1).unsqueeze(1).cast(axis.dtype)
    left = centres.map("floor").map("minimum", axis.source - 1)
    share = floats.clip(centres - left, 0, 1)
    return Taps(axis.inside(left + offsets), axis.always, cubic_kernel((offsets - share).map("abs"), -0.75))


def _antialiased(radius: int, kernel: Callable[[Tensor], Tensor], axis: _Axis) -> Taps:
    """The taps of an antialiased resize.

    When shrinking, the kernel is stretched to cover the source; it is renormalised where a border cuts it.
    """
    # An upper bound on the step, whichever way that was found.
    longest = dims.ceil_div(axis.source, dims.maximum(axis.target - 1, 1))
    stretch, centres = axis.step.map("maximum", 1), axis.step * (axis.places + 0.5)
    first = (centres - stretch * radius + 0.5).cast(DType.I64).map("maximum", 0)
    end = (centres + stretch * radius + 0.5).cast(DType.I64).map("minimum", axis.source)
    positions = first + axis.ctx.iota(dims.minimum(2 * radius * longest + 1, axis.source)).unsqueeze(1)
    weights = (positions < end).where(kernel(((positions.cast(axis.dtype) - centres + 0.5) / stretch).map("abs")), 0)
    total = weights.reduce("sum", [0])
    return Taps(positions, positions < end, weights / total.eq(0).where(1, total))


def _copying_if(condition: Tensor, axis: _Axis, taps: Taps) -> Taps:
    is_first = axis.ctx.iota(taps.positions.shape[0]).unsqueeze(1).eq(0)
    copying = (axis.ctx.iota(axis.target), is_first, 1)
    return Taps(*map(condition.where, copying, taps))


Sampler = Callable[[_Axis], Tensor | Taps]
_NEAREST: tuple[Sampler, ...] = (_nearest, _nearest_exact)


def _is_vectorised(ctx: Context, x: Tensor, target: Sequence[Dim]) -> Tensor:
    """Whether eager takes its vectorised kernel: for more than three channels that come last, and for small images."""
    is_small = ctx.scalar(sum(target), DType.I64) <= 128 if x.rank == 4 else ctx.scalar(False, DType.BOOL)
    if x.rank == 3 or (layout := ctx.example_layout(x)) is None:
        return is_small
    with real_tensors():
        is_channels_last = torch.empty_strided(*layout, device="meta").movedim(1, -1).is_contiguous()
    return is_small | (ctx.scalar(x.shape[1], DType.I64) > 3) if is_channels_last else is_small


def _axes(
    sampler: Sampler,
    ctx: Context,
    dtype: DType,
    source: Sequence[Dim],
    target: Sequence[Dim],
    options: Sequence[Any],
    is_vectorised: Tensor,
) -> list[_Axis]:
    align_corners, *factors = (False, *options) if sampler in _NEAREST else options
    if len(target) != len(source):
        raise ShapeError(f"the output size {list(target)} must have an entry for each of {len(source)} spatial axes")
    for size in (*source, *target):
        ctx.sizes.require(size, ">=", 1, "Input and output sizes should be greater than 0")
    working = dtype.widened if dtype.is_float else DType.F32
    return [
        _Axis(ctx, *row, align_corners, working, is_vectorised) for row in zip(source, target, factors, strict=True)
    ]


def _resample(sampler: Sampler, count: int, ctx: Context, x: Tensor, target: Sequence[Dim], *options: Any) -> Tensor:
    require_rank(x, "the input", count + 2)
    if x.dtype is DType.U8 and sampler not in _NEAREST:
        raise Unsupported("eager interpolates uint8 in fixed point")
    is_antialiased = sampler not in (*_NEAREST, _linear, _cubic)
    dtype = accept(x.dtype, REALS if is_antialiased else FLOATS | {DType.U8})
    axes = _axes(sampler, ctx, dtype, x.shape[2:], target, options, _is_vectorised(ctx, x, target))
    # The last axis is gathered, so it is resampled while the others are at their shortest.
    shrinking = [at for at, axis in enumerate(axes[:-1]) if (ctx.sizes.hint(axis.target - axis.source) or 0) < 0]
    for at in dict.fromkeys([*shrinking, *reversed(range(count))]):
        position, axis = at + 2, axes[at]
        times = dims.floor_div(axis.target, axis.source)
        if (
            sampler in _NEAREST
            and times in (1, 2, 4, 8)
            and axis.factor in (None, times)
            and axis.target == dims.normal(times * axis.source)
        ):
            copies = x.unsqueeze(position + 1).broadcast(with_dim(x.shape, position, axis.source, times))
            x = copies.reshape(with_dim(x.shape, position, axis.target))
        elif isinstance(taps := sampler(axis), Taps):
            # Eager's antialiasing copies an axis that keeps its size, whatever the scale factor. Its backward does not.
            x = (_copying_if(axis.unchanged, axis, taps) if is_antialiased else taps).collect(x.widened(), position)
        else:
            x = x.take(position, taps)
    return x.cast(dtype)


def _resample_by_size_or_factor(
    sampler: Sampler, count: int, ctx: Context, x: Tensor, target: Any, *options: Any
) -> Tensor:
    *flags, factors = options
    if (target is None) == (factors is None):
        raise ShapeError("Must specify exactly one of output_size and scale_factors")
    if target is None:
        target = [
            _scaled_size(ctx, size, static_float(factor)) for size, factor in zip(x.shape[2:], factors, strict=True)
        ]
    return _resample(sampler, count, ctx, x, target, *flags, *(factors or [None] * count))


def _scaled_size(ctx: Context, size: Dim, factor: float) -> Dim:
    numerator, denominator = factor.as_integer_ratio()
    if isinstance(size, int) or denominator <= 2**16:
        return int(size * factor) if isinstance(size, int) else dims.floor_div(size * numerator, denominator)
    return ctx.item((ctx.scalar(size, DType.F64) * factor).cast(DType.I64))  # The product is rounded first.


def _resample_backward(
    sampler: Sampler, ctx: Context, grad: Tensor, target: Sequence[Dim], shape: Sequence[Dim], *options: Any
) -> Tensor:
    dtype, spread = accept(grad.dtype, FLOATS), grad.widened()
    axes = _axes(sampler, ctx, dtype, shape[2:], target, options, ctx.scalar(True, DType.BOOL))
    for position, axis in enumerate(axes, 2):
        if not isinstance(taps := sampler(axis), Taps):
            spread = add_at(ctx, spread, position, taps, axis.source)
            continue
        if sampler is _cubic:  # Eager copies the gradient of an image that keeps its size, whatever the scale factors.
            taps = _copying_if(axes[0].unchanged & axes[1].unchanged, axis, taps)
        spread = taps.spread(ctx, spread, position, axis.source)
    return spread.cast(dtype)


SAMPLERS: dict[str, tuple[Sampler, int]] = {
    **{f"upsample_nearest{count}d": (_nearest, count) for count in (1, 2, 3)},
    **{f"_upsample_nearest_exact{count}d": (_nearest_exact, count) for count in (1, 2, 3)},
    "upsample_linear1d": (_linear, 1),
    "upsample_bilinear2d": (_linear, 2),
    "upsample_trilinear3d": (_linear, 3),
    "upsample_bicubic2d": (_cubic, 2),
    "_upsample_bilinear2d_aa": (partial(_antialiased, 1, lambda distance: (1 - distance).map("maximum", 0)), 2),
    "_upsample_bicubic2d_aa": (partial(_antialiased, 2, partial(cubic_kernel, a=-0.5)), 2),
}
for _name, (_sampler, _count) in SAMPLERS.items():
    lowers(getattr(aten, _name).default)(partial(_resample, _sampler, _count))
    lowers(getattr(aten, _name).vec)(partial(_resample_by_size_or_factor, _sampler, _count))
    lowers(getattr(aten, f"{_name}_backward").default)(partial(_resample_backward, _sampler))
