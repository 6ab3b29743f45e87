"""Fits each convolution and pool to the kernel that suits it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from fxlower import ops
from fxlower.executors.native import dialect
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable, define, window_element, window_source
from fxlower.executors.native.expr.elements import (
    LONGEST_SHUFFLED_STRIDE,
    Accumulator,
    Expr,
    Guard,
    Load,
    Read,
    bounded,
    lies_within,
    literal,
    substitute,
)
from fxlower.executors.native.expr.index import ONE, UNBOUNDED, ZERO, Index, Point, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.depthwise import Depthwise, Sliding, Stencil
from fxlower.executors.native.kernels.gemm import Factors, Forms
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.stencil import ChannelStencil, ChannelTaps
from fxlower.executors.native.kernels.winograd import Windows, Winograd
from fxlower.executors.native.micro.winograd import TransformFilters
from fxlower.executors.native.schedule.products import plain_product, product
from fxlower.executors.native.schedule.templates import Contraction, Memory
from fxlower.ir import DType, Node, dims

Template: TypeAlias = Callable[..., Contraction[Any]]
"""Takes the op, the scheduler's `Memory`, the result and the operands."""

_ONE_ROW = Sliding(Var("y", ONE), Var("py", ONE), Var("ky", ONE), stride=1, dilation=1, padding=0, length=ONE)
"""Makes an image of a line."""


def template_for(node: Node) -> Template | None:
    """The template for a convolution, or None where a plain loop is as good."""
    op, weight = node.op, node.inputs[1].type
    assert isinstance(op, ops.Conv)
    if node.output.type.dtype is not DType.F32:
        return _direct if dims.typical(weight.shape[0]) >= op.groups * tuning.FEWEST_PLAIN_FILTERS else None
    filters, channels, *window = (dim if isinstance(dim, int) else 0 for dim in weight.shape)
    is_small = (
        math.prod(window[:-1]) <= tuning.TALLEST_DEPTHWISE_WINDOW and max(op.strides) <= tuning.LONGEST_DEPTHWISE_STRIDE
    )
    if channels == 1 and filters < 4 * op.groups and len(window) <= 2 and all(window) and is_small:
        return _depthwise
    return _direct


def channels_last_template_for(node: Node) -> Template | None:
    """The template for a convolution with its channels last, or None where a plain loop is as good."""
    assert isinstance(node.op, dialect.ChannelsLast)
    op, out = node.op.op, node.output.type
    if isinstance(op, ops.Conv):
        return _channel_stencil if dialect.has_narrow_groups(op, node.inputs[1].type.shape) else _winograd
    is_sliding = isinstance(op, ops.Pool) and op.window[-1] <= tuning.TALLEST_POOLED_WINDOW and out.shape[-2] != 1
    return _channel_stencil if is_sliding and out.dtype is DType.F32 else None


def pooling_template_for(node: Node) -> Template | None:
    """The template for a pool, or None where a plain loop is better, as it is for a global one."""
    op, out = node.op, node.output.type
    assert isinstance(op, ops.Pool)
    if out.dtype is not DType.F32 or len(op.window) != 2:
        return None
    is_wide = not isinstance(out.shape[3], int) or out.shape[3] >= tuning.FEWEST_POOLED_COLUMNS
    is_small = op.window[0] <= tuning.TALLEST_POOLED_WINDOW and max(op.strides) <= LONGEST_SHUFFLED_STRIDE
    return _pooling if is_wide and is_small else None


def _direct(op: ops.Conv, memory: Memory, out: Indexable, x: Indexable, weight: Indexable) -> Contraction[Any]:
    """Output channels are the rows and pixels the columns; packing gathers each pixel's window."""
    groups, pixels = ix.number(op.groups), ix.product(out.shape[2:])
    # Small images would leave lanes empty, so the columns then run over the whole batch.
    together = out.shape[0] if pixels.constant in range(2, tuning.FEWEST_PIXELS_ALONE) else ONE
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
    factors = Factors(batch, row, column, depth, filters, patch)
    return (
        product(Forms(factors, None), offset) if out.dtype is DType.F32 else plain_product(factors, offset, out.dtype)
    )


def _winograd(
    op: dialect.ChannelsLast, memory: Memory, out: Indexable, x: Indexable, weight: Indexable, *packed: Indexable
) -> Contraction[Windows]:
    assert isinstance(op.op, ops.Conv)
    axes, point = zip(*map(ix.variable, "byxm", out.shape), strict=True)
    group, channel = Var("g", ix.number(op.op.groups)), Var("c", weight.shape[1])
    padded = (Var("py", UNBOUNDED), Var("px", UNBOUNDED))
    source = [var.index - before for var, (before, _) in zip(padded, op.op.padding, strict=True)]
    inside = x[(point[0], *source, group.step * channel.extent + channel.index)]
    memory.in_place_if_strided(inside, channel)
    element = bounded(source, x.shape[1:3], inside, literal(0, x.dtype))
    weights, transform = (memory.in_place(packed[0][[ZERO] * 4]), None) if packed else _filters(memory, weight)
    # The transforms would turn an infinity into NaN, so any result that is not finite is computed again directly.
    fast = Accumulator(ix.total(axis.index for axis in axes[1:]))
    exact = Guard(fast.map("abs").map("lt", math.inf), fast, define(op, out, point, x, weight))
    down, across = op.op.dilations
    loops = axes[0], axes[1], axes[2], axes[3], group, channel, *padded
    windows = Windows(*loops, down, across, element, weights, transform)
    return Contraction(Winograd.of, windows, ix.flatten(point, out.shape), exact)


def _filters(memory: Memory, weight: Indexable) -> tuple[Expr, TransformFilters]:
    """The first of dense weights, whose channels may come before the taps or after."""
    var, offset = ix.variable("w", weight.numel)
    number, y, x, channel = ix.unflatten(offset, (weight.shape[0], *weight.shape[2:], weight.shape[1]))
    has_channels_last = memory.strides(weight[number, channel, y, x], var) == [ONE]
    element = weight[(number, channel, y, x) if has_channels_last else ix.unflatten(offset, weight.shape)]
    source = memory.in_place(element, var, unit=var)
    assert isinstance(source, Read)
    first = Read(source.value, source.dtype, tuple(substitute(index, var, ZERO) for index in source.point))
    return first, TransformFilters(has_channels_last)


def _channel_stencil(
    op: dialect.ChannelsLast, memory: Memory, out: Indexable, x: Indexable, *weights: Indexable
) -> Contraction[ChannelTaps]:
    inner = op.op
    assert isinstance(inner, ops.Conv | ops.Pool)
    window = ix.extents(inner.window) if isinstance(inner, ops.Pool) else weights[0].shape[2:]
    extents = ix.product(out.shape[:-2]), ix.product(window[:-1]), out.shape[-1]
    (line, lines), (tap, taps), (channel, channels) = map(ix.variable, "btc", extents)
    variables = Var("x", out.shape[-2]), Var("px", UNBOUNDED), Var("kx", window[-1])
    last = Sliding(*variables, inner.strides[-1], inner.dilations[-1], inner.padding[-1][0], x.shape[-2])
    image, *places = ix.unflatten(lines, out.shape[:-2])
    source = [*window_source(inner, tuple(places), ix.unflatten(taps, window[:-1])), last.source]
    inside = x[(image, *source, channels)]
    memory.in_place_if_strided(inside, channel)
    member = Var("m", weights[0].shape[1] if weights else ONE)
    if isinstance(inner, ops.Conv):
        depth = (member.step * tap.extent + taps) * window[-1] + last.tap.index
        weight: Expr | None = weights[1][ZERO, depth, channels, ZERO]
    else:
        weight = literal(1, DType.F32) if inner.kind == "sum" else None
    fill = literal(-math.inf if weight is None else 0, DType.F32)
    has_row, element = (
        lies_within(source[:-1], x.shape[1:-2]),
        bounded(source[-1:], [last.length], inside.widened(), fill),
    )
    offset = (lines * last.place.extent + last.place.index) * channel.extent + channels
    total = Accumulator(last.place.index + channel.index)
    return Contraction(
        _stencil_kernel, ChannelTaps(line, tap, last, channel, member, has_row, element, weight, fill), offset, total
    )


def _stencil_kernel(isa: Isa, taps: ChannelTaps, out: Load, value: Expr) -> Kernel:
    return ChannelStencil(taps, out, value)


def _depthwise(op: ops.Conv, memory: Memory, out: Indexable, x: Indexable, weight: Indexable) -> Contraction[Stencil]:
    def factor(channel: Index, tap: Point) -> Expr:
        return weight[(channel, ZERO, *tap)].widened()

    return _sliding(op, memory, out, x, weight.shape[2:], weight.shape[0] // op.groups, factor)


def _pooling(op: ops.Pool, memory: Memory, out: Indexable, x: Indexable) -> Contraction[Stencil]:
    factor = literal(1, DType.F32) if op.kind == "sum" else None
    return _sliding(op, memory, out, x, ix.extents(op.window), ONE, lambda channel, tap: factor)


def _sliding(
    op: ops.Conv | ops.Pool,
    memory: Memory,
    out: Indexable,
    x: Indexable,
    window: Point,
    multiplier: Index,
    factor: Callable[[Index, Point], Expr | None],
) -> Contraction[Stencil]:
    """`multiplier` output channels read each input channel, and `factor` is the weight for a channel and a tap."""

    def sliding(name: str, at: int) -> Sliding:
        variables = Var(name, out.shape[2 + at]), Var(f"p{name}", UNBOUNDED), Var(f"k{name}", window[at])
        return Sliding(*variables, op.strides[at], op.dilations[at], op.padding[at][0], x.shape[2 + at])

    axes = [sliding(name, at) for at, name in enumerate("yx"[-len(op.strides) :])]
    plane, planes = ix.variable("b", ix.product(out.shape[:2]))
    image, channel = ix.unflatten(planes, out.shape[:2])
    inside = x[(image, channel // multiplier, *(axis.source for axis in axes))]
    memory.in_place_if_strided(inside, axes[-1].padded)
    weight = factor(channel, tuple(axis.tap.index for axis in axes))
    places = [axis.place.index for axis in axes]
    offset = ix.flatten((planes, *places), (plane.extent, *out.shape[2:]))
    taps = Stencil(plane, axes[0] if len(axes) == 2 else _ONE_ROW, axes[-1], inside.widened(), weight)
    return Contraction(_depthwise_kernel, taps, offset, Accumulator(ix.total(places)))


def _depthwise_kernel(isa: Isa, taps: Stencil, out: Load, value: Expr) -> Kernel:
    return Depthwise(taps, out, value)
