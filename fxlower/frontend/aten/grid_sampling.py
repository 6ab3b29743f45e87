"""Sampling an image or a volume at coordinates that are data, and its gradients."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import aten, flatten_from, require_rank
from fxlower.frontend.aten.resampling import cubic_kernel
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import same_dtype
from fxlower.ir import Dim, DType, dims
from fxlower.ops import Tensor
from fxlower.runtime.dtypes import REALS

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Tap(NamedTuple):
    """One pixel that each sample reads along one axis. All are [batch, 1, samples]."""

    position: Tensor
    weight: Tensor
    slope: Tensor
    """The weight's derivative with respect to the grid."""


def _padded(place: Tensor, extent: Dim, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Brings a coordinate inside, and gives that map's derivative."""
    slope = place.like(1)
    if padding == _REFLECTION:
        low, span = (0.0, extent - 1) if align_corners else (-0.5, extent)
        period = place.like(dims.maximum(2 * span, 1))
        phase = (place - low).map("abs").map("rem", period)
        returning = phase > period - phase
        place, slope = returning.where(period - phase, phase) + low, (returning ^ (place < low)).where(-slope, slope)
    if padding == _ZEROS:
        return place, slope
    # A NaN lands on the first pixel.
    return (place > 0).where(place.map("minimum", extent - 1), 0), ((place > 0) & (place < extent - 1)).where(slope, 0)


def _cubic_slope(offset: Tensor) -> Tensor:
    distance, a = offset.map("abs"), -0.75
    near, far = (3 * (a + 2) * distance - 2 * (a + 3)) * distance, (3 * a * distance - 10 * a) * distance + 8 * a
    return (distance <= 1).where(near, far) * floats.sign(offset)


def _taps(coordinate: Tensor, extent: Dim, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    scale = coordinate.like(extent - 1 if align_corners else extent) / 2
    place = (coordinate + 1) * scale - (0 if align_corners else 0.5)
    if mode == _CUBIC:
        pixels = [place.map("floor") + step for step in range(-1, 3)]
        return [
            _Tap(
                _padded(pixel, extent, padding, align_corners)[0],
                cubic_kernel((place - pixel).map("abs"), -0.75),
                _cubic_slope(place - pixel) * scale,
            )
            for pixel in pixels
        ]
    place, slope = _padded(place, extent, padding, align_corners)
    if mode == _NEAREST:
        return [_Tap(place.map("round"), place.like(1), place.like(0))]
    left = place.map("floor")
    return [_Tap(left, 1 - (place - left), -slope * scale), _Tap(left + 1, place - left, slope * scale)]


class _Corner(NamedTuple):
    """A tap on every axis."""

    taps: Sequence[_Tap]
    position: Tensor
    inside: Tensor

    @property
    def weight(self) -> Tensor:
        return reduce(operator.mul, (tap.weight for tap in self.taps))

    def slope(self, axis: int) -> Tensor:
        return reduce(operator.mul, (tap.slope if at == axis else tap.weight for at, tap in enumerate(self.taps)))

    def pixels(self, x: Tensor) -> Tensor:
        """The pixels with the channels last, since they all share a position."""
        positions = self.position.swap_axes(1, 2).broadcast([x.shape[0], self.position.shape[2], x.shape[1]])
        return self.inside.where(flatten_from(x, 2).swap_axes(1, 2).gather(1, positions).swap_axes(1, 2), 0)


def _corners(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Iterator[_Corner]:
    same_dtype(x, grid, accepted=REALS)
    require_rank(x, "the input", 4, 5)
    require_rank(grid, "the grid", x.rank)
    if mode == _CUBIC and x.rank == 5:
        raise Unsupported("bicubic sampling needs an image")
    count, extents, samples = x.rank - 2, x.shape[2:], dims.product(grid.shape[1:-1])
    x.sizes.require_same_shape((grid.shape[0], grid.shape[-1]), (x.shape[0], count), "the grid must fit the input")
    x.sizes.require(dims.product(extents), ">=", 1, "the input must have non-empty spatial dimensions")
    # The grid lists its coordinates from the last axis backwards.
    coordinates = [grid.slice(x.rank - 1, at, 1).reshape([x.shape[0], 1, samples]) for at in reversed(range(count))]
    per_axis = [_taps(*pair, mode, padding, align_corners) for pair in zip(coordinates, extents, strict=True)]
    for taps in itertools.product(*per_axis):
        position, inside = ops.scalar(x.builder, 0, DType.I64), ops.scalar(x.builder, True, DType.BOOL)
        for tap, extent in zip(taps, extents, strict=True):
            position = position * extent + tap.position.cast(DType.I64)
            inside &= (tap.position >= 0) & (tap.position < extent)
        yield _Corner(taps, position, inside)


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(ctx: Context, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    terms = (corner.pixels(x) * corner.weight for corner in _corners(x, grid, mode, padding, align_corners))
    return reduce(operator.add, terms).reshape([*x.shape[:2], *grid.shape[1:-1]])


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
def grid_sample_backward(
    ctx: Context,
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    align_corners: bool,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    corners, grad = list(_corners(x, grid, mode, padding, align_corners)), flatten_from(grad, 2)
    x_grad = flatten_from(ctx.full(x.shape, 0, x.dtype), 2)
    for corner in corners:
        x_grad = x_grad.scatter(2, corner.position, corner.inside.where(grad * corner.weight, 0), "add")
    pulls = [(corner.pixels(x) * grad).reduce("sum", [1]) for corner in corners]
    per_axis = [
        reduce(operator.add, (pull * corner.slope(axis) for pull, corner in zip(pulls, corners, strict=True)))
        for axis in reversed(range(x.rank - 2))
    ]
    return x_grad.reshape(x.shape) if wanted[0] else None, ops.concat(per_axis, 1).swap_axes(1, 2).reshape(grid.shape)
