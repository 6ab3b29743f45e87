"""Rewrites of convolutions that hold in any layout."""

import math
from dataclasses import dataclass, replace

from fxlower import ops
from fxlower.ir import Graph, Node, Op, Shape, Sizes, TensorType, dims
from fxlower.ops import Tensor
from fxlower.passes.once import Frozen, IsFrozen, Rebuilding, one_shot

_MOST_SPREAD_FILTERS = 4
_MOST_OVERLAPPING_TAPS = 9
"""The most taps for each element of a transposed convolution's result.

The product that `Overlap` reads is that much larger.
"""


@dataclass(frozen=True)
class Overlap(Op):
    """Adds up [batch, channels, *window, *input places] where a transposed convolution sends each."""

    conv: ops.Conv
    shape: Shape

    def infer(self, sizes: Sizes, spread: TensorType) -> TensorType:
        return spread.with_shape(self.shape)


@one_shot(ops.Conv)
def few_filters(op: ops.Conv, is_frozen: IsFrozen, x: Tensor, weight: Tensor) -> Tensor | None:
    """Rewrites a convolution of few filters as a transposed one.

    Its product has a column for each tap of a filter, and so fills the lanes.
    """
    if op.transposed or op.groups > 1 or max(op.strides) > 1 or not weight.type.is_static:
        return None
    filters, channels, *window = weight.shape
    if not (0 < filters <= _MOST_SPREAD_FILTERS and 1 < math.prod(window) * filters <= channels):
        return None
    for axis, size in enumerate(window, 2):
        weight = weight.slice(axis, size - 1, size, -1)
    reaches = ((size - 1) * dilation for size, dilation in zip(window, op.dilations, strict=True))
    spread = replace(op, padding=tuple((reach, reach) for reach in reaches), transposed=True)
    return x.pad([(0, 0), (0, 0), *op.padding]).apply(spread, weight.swap_axes(0, 1))


@one_shot(ops.Conv)
def wide_transposed_windows(op: ops.Conv, is_frozen: IsFrozen, x: Tensor, weight: Tensor) -> Tensor | None:
    """Rewrites a transposed convolution as plain ones with mirrored weights.

    There is one for each place within a stride, and their results interleave.
    """
    if not (op.transposed and weight.type.is_static):
        return None
    channels, filters, *window = map(int, weight.shape)
    axes = list(zip(window, op.strides, op.dilations, op.padding, strict=True))
    has_phases = all(taps >= stride and 1 in (stride, dilation) for taps, stride, dilation, _ in axes)
    if not has_phases or math.prod(window) <= _MOST_OVERLAPPING_TAPS * math.prod(op.strides):
        return None
    by_group = weight.reshape((op.groups, channels // op.groups, filters, *window)).swap_axes(1, 2)
    shape = op.infer(x.sizes, x.type, weight.type).shape

    def interleaved(weight: Tensor, padding: tuple[tuple[int, int], ...]) -> Tensor:
        if len(padding) == len(axes):
            return x.apply(replace(op, strides=(1,) * len(axes), padding=padding, transposed=False), weight)
        axis, (taps, stride, dilation, cropped) = 2 + len(padding), axes[len(padding)]
        reach = (taps - 1) // stride * dilation
        before, after = (min(each, reach) if stride == 1 else 0 for each in cropped)  # These need not be computed.
        phases = []
        for phase in range(stride):
            count = len(own := range(phase, taps, stride))
            widths = (count - 1) * dilation - before, reach - after
            phases.append(interleaved(weight.slice(axis, own[-1], count, -stride), (*padding, widths)))
        merged = list(phases[0].shape)
        merged[axis] *= stride
        whole = ops.concat([each.unsqueeze(axis + 1) for each in phases], axis + 1).reshape(merged)
        return whole.slice(axis, cropped[0] - before, shape[axis])

    return interleaved(by_group.reshape((op.groups * filters, channels // op.groups, *window)), ())


@one_shot(ops.Conv)
def transposed_convolutions(op: ops.Conv, is_frozen: IsFrozen, x: Tensor, weight: Tensor) -> Tensor | None:
    """A product, for every tap at every input place, and their `Overlap`."""
    if not op.transposed:
        return None
    (batch, channels, *places), (_, filters, *window) = x.shape, weight.shape
    depth = dims.floor_div(channels, op.groups)
    left = weight.reshape((op.groups, depth, dims.product((filters, *window)))).swap_axes(1, 2)
    products = left @ x.reshape((batch, op.groups, depth, dims.product(places)))
    spread = products.reshape((batch, filters * op.groups, *window, *places))
    return spread.apply(Overlap(op, op.infer(x.sizes, x.type, weight.type).shape))


def folded_scales(graph: Graph, frozen: Frozen) -> Graph:
    """A frozen factor for each channel of a convolution's result, such as a batch norm's, goes into its weights."""
    if not (frozen and any(isinstance(node.op, ops.Conv | ops.NarrowConv) for node in graph.nodes)):
        return graph
    new, users, returned = Rebuilding(graph, frozen, folded_scales), graph.users(), set(graph.outputs)

    def folded(node: Node) -> Tensor | None:
        conv = node.inputs[0].node if node.op == ops.Elementwise("mul") else None
        if not (conv and _scales_by_filter(conv.op)) or users[conv.output] != [node] or conv.output in returned:
            return None
        x, *codes, weight, scale = (new[each] for each in (*conv.inputs, node.inputs[1]))
        per_channel = (1, weight.shape[0], *[1] * (x.rank - 2))
        if weight.dtype is not scale.dtype or scale.shape not in (per_channel, per_channel[1:]):
            return None
        if not (new.is_frozen(weight) and new.is_frozen(scale)):
            return None
        new.builder.origin = conv.origin
        return x.apply(conv.op, *codes, weight * scale.reshape((weight.shape[0], *[1] * (weight.rank - 1))))

    for node in graph.nodes:
        new.replace(node, folded(node))
    return new.finish()


def _scales_by_filter(op: Op) -> bool:
    """Whether it is a convolution whose last operand has an entry for each filter, which that result is linear in."""
    return isinstance(op, ops.NarrowConv) or (isinstance(op, ops.Conv) and not op.transposed)
