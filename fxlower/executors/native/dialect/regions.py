"""Decides which convolutions and pools get their channels last.

Images that are joined by ops which work in any layout form a region, and a region has one layout. It is channels-last
if what its kernels gain outweighs the transposing at its edges.
"""

import collections
import math
from collections.abc import Iterator

from fxlower import ops
from fxlower.executors.native.dialect.channels_last import Method, method_for
from fxlower.ir import Graph, Node, Value, dims

ANY_LAYOUT = (
    ops.Pointwise, ops.Reshape, ops.Broadcast, ops.Slice, ops.Concat, ops.Pad, ops.Take, ops.Gather, ops.Reduce,
    ops.ArgReduce,
)  # fmt: skip
_GAINS = {
    Method.POOL: 0.3,
    Method.DEPTHWISE: 0.6,
    Method.POINTWISE: 0.6,
    Method.WINDOWS: 0.9,
    Method.TRANSPOSED: 1.2,
    Method.WINOGRAD: 2.0,
    Method.QUANTIZED: math.inf,
}
"""What channels-last gains for each element read or written, in units of transposing one."""


def channels_last_methods(graph: Graph) -> dict[Node, Method]:
    methods = {node: method for node in graph.nodes if (method := method_for(node))}
    if not methods:
        return {}
    parents: dict[Value, Value] = {}

    def region(value: Value) -> Value:
        while (parent := parents.get(value, value)) is not value:
            parents[value] = value = parents.get(parent, parent)
        return value

    members = {node for node in graph.nodes if node in methods or isinstance(node.op, ANY_LAYOUT)}
    for node in members:
        for image in _images(node, node in methods):
            parents[region(image)] = region(node.output)
    gains: dict[Value, float] = collections.defaultdict(float)
    for node, method in methods.items():
        gains[region(node.output)] += _GAINS[method] * (1 + _size(node.inputs[0]) + _size(node.output))
    for value, gain in _edges(graph, members, methods):
        gains[region(value)] += gain
    return {node: method for node, method in methods.items() if gains[region(node.output)] > 0}


def _images(node: Node, is_windowed: bool) -> list[Value]:
    """The operands that are laid out like the result."""
    if is_windowed or not isinstance(node.op, ops.Pointwise | ops.Concat):
        return [node.inputs[0]]
    return [each for each in node.inputs if isinstance(node.op, ops.Concat) or _size(each) == _size(node.output)]


def _edges(graph: Graph, members: set[Node], methods: dict[Node, Method]) -> Iterator[tuple[Value, int]]:
    """Each value that enters or leaves a region, and the elements that channels-last would save transposing."""
    entering = {each for node in members for each in _images(node, node in methods) if each.node not in members}
    for value in entering:
        move = value.node.op if value.node else None
        is_last = isinstance(move, ops.Transpose) and move.permutation[1:2] == (value.type.rank - 1,)
        yield value, _size(value) if is_last else -_size(value)
    readers = [(node.op, value) for node in graph.nodes if node not in members for value in node.inputs]
    for reader, value in [*readers, *((None, value) for value in graph.outputs)]:
        if value.node in members:
            is_last = isinstance(reader, ops.Transpose) and reader.permutation[-1:] == (1,)
            yield value, _size(value) if is_last else -_size(value)


def _size(value: Value) -> int:
    return dims.typical(value.type.numel)
