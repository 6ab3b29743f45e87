"""Ops that move elements between an image's channels and its pixels."""

from collections.abc import Sequence

from fxlower.frontend.aten.arguments import aten, with_dim
from fxlower.frontend.lowering import Context, lowers
from fxlower.ir import Dim, ShapeError, dims
from fxlower.ops import Tensor


def _regroup(x: Tensor, split: Sequence[Dim], order: Sequence[int], merged: Sequence[Dim]) -> Tensor:
    """Splits, permutes and merges the last three axes."""
    leading = x.shape[:-3]
    permutation = [*range(len(leading)), *(len(leading) + axis for axis in order)]
    return x.reshape([*leading, *split]).transpose(permutation).reshape([*leading, *merged])


def _image_shape(x: Tensor, factor: int) -> Sequence[Dim]:
    if x.rank < 3 or factor < 1:
        raise ShapeError(
            f"shuffling pixels needs 3 or more dimensions and a positive factor, not {x.type} and {factor}"
        )
    return x.shape[-3:]


@lowers(aten.pixel_shuffle.default)
def pixel_shuffle(ctx: Context, x: Tensor, factor: int) -> Tensor:
    channels, height, width = _image_shape(x, factor)
    channels = dims.floor_div(channels, factor * factor)
    return _regroup(
        x, [channels, factor, factor, height, width], [0, 3, 1, 4, 2], [channels, height * factor, width * factor]
    )


@lowers(aten.pixel_unshuffle.default)
def pixel_unshuffle(ctx: Context, x: Tensor, factor: int) -> Tensor:
    channels, *plane = _image_shape(x, factor)
    height, width = (dims.floor_div(size, factor) for size in plane)
    return _regroup(
        x, [channels, height, factor, width, factor], [0, 2, 4, 1, 3], [channels * factor**2, height, width]
    )


@lowers(aten.channel_shuffle.default)
def channel_shuffle(ctx: Context, x: Tensor, groups: Dim) -> Tensor:
    if x.rank < 3:
        raise ShapeError(f"channel_shuffle expects input with > 2 dims, but got {x.type}")
    ctx.sizes.require(groups, ">=", 1, "Number of groups to divide channels in must be positive")
    members = dims.floor_div(x.shape[1], groups)
    ctx.sizes.require_equal(groups * members, x.shape[1], "Number of channels must be divisible by groups")
    return x.reshape(with_dim(x.shape, 1, groups, members)).swap_axes(1, 2).reshape(x.shape)
