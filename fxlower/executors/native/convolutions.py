"""Fits each convolution to the kernel that suits it. Activations stay channels-first in all of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from fxlower import ops
from fxlower.executors.native import index as ix
from fxlower.executors.native.definitions import Tensor, define, window_element
from fxlower.executors.native.depthwise import Depthwise
from fxlower.executors.native.expr import Accumulator, Expr, Guard, Load, bounded, literal, split_folds, substitute
from fxlower.executors.native.index import ONE, ZERO, Index, Var
from fxlower.executors.native.kernel import Kernel
from fxlower.executors.native.product import Matrix
from fxlower.executors.native.target import Target
from fxlower.executors.native.templates import Contraction, Memory, Sketch, product, result
from fxlower.executors.native.winograd import CHANNEL_MULTIPLE, Winograd
from fxlower.ir import DType, Node, dims

Template: TypeAlias = Callable[[Any, Memory, Tensor, Tensor, Tensor], Contraction]

_FEWEST_WINOGRAD_CHANNELS = 48
_FEWEST_WINOGRAD_PIXELS = 36
_FEWEST_PIXELS_ALONE = 48
_MOST_DEPTHWISE_TAPS = 1024
_MOST_DEPTHWISE_PHASES = 16
_UNBOUNDED = ix.number(2**62)


def template_for(node: Node) -> Template | None:
    """None for the dtypes that are left to a plain loop."""
    op, weight = node.op, node.inputs[1].type
    assert isinstance(op, ops.Conv)
    if node.output.type.dtype is not DType.F32:
        return None
    filters, channels, *window = (dim if isinstance(dim, int) else 0 for dim in weight.shape)
    is_small = 0 < math.prod(window) <= _MOST_DEPTHWISE_TAPS and math.prod(op.strides) <= _MOST_DEPTHWISE_PHASES
    if channels == 1 and filters < 4 * op.groups and len(window) <= 2 and is_small:
        return _depthwise
    pixels = dims.product(node.output.type.shape[2:])
    is_plain = (window, op.strides, op.dilations, op.groups, weight.dtype) == ([3, 3], (1, 1), (1, 1), 1, DType.F32)
    is_deep = min(filters, channels) >= _FEWEST_WINOGRAD_CHANNELS and channels % CHANNEL_MULTIPLE == 0
    is_large = not isinstance(pixels, int) or pixels >= _FEWEST_WINOGRAD_PIXELS
    return _winograd if is_plain and is_deep and is_large else _direct


def _direct(op: ops.Conv, memory: Memory, out: Tensor, x: Tensor, weight: Tensor) -> Contraction:
    """Output channels are the rows and pixels the columns; packing gathers each pixel's window."""
    groups, pixels = ix.number(op.groups), ix.product(out.shape[2:])
    # Small images would leave lanes empty, so the columns then run over the whole batch.
    together = out.shape[0] if pixels.constant in range(2, _FEWEST_PIXELS_ALONE) else ONE
    batch, batches = ix.variable("b", out.shape[0].split(together)[0] * groups)
    row, filter_number = ix.variable("m", ix.size(dims.floor_div(out.shape[1].as_dim(), op.groups)))
    column, columns = ix.variable("n", together * pixels)
    depth, k = ix.variable("k", ix.product(weight.shape[1:]))
    (image, group), inner = ix.unflatten(batches, (out.shape[0], groups)), ix.unflatten(k, weight.shape[1:])
    image, pixel = (image, columns) if together == ONE else ix.unflatten(columns, (together, pixels))
    leading = (image, group * weight.shape[1] + inner[0])
    patch = window_element(op, x, leading, ix.unflatten(pixel, out.shape[2:]), inner[1:], literal(0, x.dtype))
    if ix.product(weight.shape[2:]) != ONE:  # Each element is read many times, so a gather is worth doing only once.
        along = Var("x", x.shape[-1])
        memory.in_place_if_strided(x[(*[ZERO] * (len(x.shape) - 1), along.index)], along)
    filters = memory.in_place(weight[(group * row.extent + filter_number, *inner)], row, depth)
    offset = ix.flatten((image, group, filter_number, pixel), (out.shape[0], groups, row.extent, pixels))
    return product(batch, row, column, depth, filters, patch, offset, transposed=False)


def _winograd(op: ops.Conv, memory: Memory, out: Tensor, x: Tensor, weight: Tensor) -> Contraction:
    axes, point = zip(*map(ix.variable, "bmyx", out.shape), strict=True)
    channel, depth = Var("c", x.shape[1]), Var("k", ix.product(weight.shape[1:]))
    padded = Var("py", _UNBOUNDED), Var("px", _UNBOUNDED)
    source = [var.index - before for var, (before, _) in zip(padded, op.padding, strict=True)]
    inside = x[(point[0], channel.index, *source)]
    memory.in_place_if_strided(inside, padded[1])
    element = bounded(source, x.shape[2:], inside, literal(0, x.dtype))
    tap = weight[(point[1], *ix.unflatten(depth.index, weight.shape[1:]))]
    filters = memory.in_place(tap, axes[1], depth, unit=depth)
    # The transforms would turn an infinity into NaN, so any result that is not finite is computed again directly.
    fast = Accumulator(axes[2].index + axes[3].index)
    exact = Guard(fast.map("abs").map("lt", math.inf), fast, define(op, out, point, x, weight))
    arguments = (*axes, channel, depth, *padded, element, filters, ix.flatten(point, out.shape))
    return Contraction(Sketch(_winograd_kernel, arguments), exact)


def _winograd_kernel(
    image: Var,
    row: Var,
    y: Var,
    x: Var,
    channel: Var,
    depth: Var,
    padded_y: Var,
    padded_x: Var,
    element: Expr,
    filters: Load,
    offset: Index,
    target: Target,
    var: Var,
    value: Expr,
) -> Kernel:
    out, value = result(value.dtype, offset), split_folds(substitute(value, var, offset))
    return Winograd(image, channel, padded_y, padded_x, element, Matrix.of(filters, row, depth), row, y, x, out, value)


def _depthwise(op: ops.Conv, memory: Memory, out: Tensor, x: Tensor, weight: Tensor) -> Contraction:
    missing = 2 - len(op.strides)  # A line is an image of one row.
    window = (1,) * missing + tuple(extent.constant or 0 for extent in weight.shape[2:])
    strides, dilations = (1,) * missing + op.strides, (1,) * missing + op.dilations
    (top, _), (left, _) = ((0, 0),) * missing + op.padding
    shape = ix.product(out.shape[:2]), *(ONE,) * missing, *out.shape[2:]
    axes, point = zip(*map(ix.variable, "byx", shape), strict=True)
    image, channel = ix.unflatten(point[0], out.shape[:2])

    padded = Var("py", _UNBOUNDED), Var("px", _UNBOUNDED), Var("phase", ix.number(strides[1]))
    source = [padded[0].index - top, padded[1].index * strides[1] + padded[2].index - left][missing:]
    inside = x[(image, channel // (weight.shape[0] // op.groups), *source)].widened()
    element = bounded(source, x.shape[2:], inside, literal(0, DType.F32))
    tap, taps = ix.variable("k", ix.number(math.prod(window)))
    factor = weight[(channel, ZERO, *ix.unflatten(taps, weight.shape[2:]))].widened()
    arguments = *axes, *padded, element, tap, factor, (window, strides, dilations), ix.flatten(point, shape)
    return Contraction(Sketch(_depthwise_kernel, arguments), Accumulator(axes[1].index + axes[2].index))


def _depthwise_kernel(
    plane: Var,
    y: Var,
    x: Var,
    padded_y: Var,
    column: Var,
    phase: Var,
    element: Expr,
    tap: Var,
    weight: Expr,
    geometry: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]],
    offset: Index,
    target: Target,
    var: Var,
    value: Expr,
) -> Kernel:
    out, value = result(value.dtype, offset), substitute(value, var, offset)
    return Depthwise(plane, padded_y, column, phase, element, tap, weight, y, x, out, value, *geometry)
