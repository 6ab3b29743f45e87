"""Turns each chain of writes into updates of one piece of memory: an input's own, or a snapshot's."""

import collections
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from fxlower import ops
from fxlower.ir import Builder, Graph, Node, Value, dims
from fxlower.ops import Tensor, Window
from fxlower.passes.dead_code import without_dead_nodes
from fxlower.passes.places import WRITES, Place, Places

_VIEWS = ops.Reshape, ops.Transpose, ops.Slice


class Destination(NamedTuple):
    """A tensor of the caller's that a graph gives a new value."""

    memory: Value
    """The input that has all its memory."""
    window: Window
    tensor: Value
    """The input through which PyTorch's ops get it. It is another only if the tensor has gaps."""


class Chains:
    def __init__(self, graph: Graph, destinations: Mapping[int, Destination], *, only_unread: bool) -> None:
        self._places = _places_of(graph, destinations, only_unread=only_unread)
        self._builder, self._versions = Builder(graph.sizes), dict[Value, Tensor]()
        self._new = self._builder.share_inputs(graph)
        self.updated: dict[int, bool] = {}
        self._heirs = self._choose_heirs(graph, destinations)
        for node in graph.nodes:
            self._builder.origin = node.origin
            self._add(node)
        outputs = [self._new[value] for value in graph.outputs]
        for at, (memory, window, _) in destinations.items():
            if at in self.updated:
                outputs[at] = self._memory(self._places[graph.outputs[at]].version).value
            elif not only_unread:
                self.updated[at] = True
                outputs[at] = _update(self._memory(memory), ops.Update(window), self._tensor(graph.outputs[at])).value
        self.graph = without_dead_nodes(self._builder.finish(outputs))

    def _choose_heirs(self, graph: Graph, destinations: Mapping[int, Destination]) -> dict[Value, Node | None]:
        """For each version, the one write that may overwrite it. Any other works on a snapshot."""
        writes, last_reads = self._places.writes, _last_reads_by_the_host(graph)
        heirs: dict[Value, Node | None] = {
            place.version: node for node, place in writes.items() if place.version.node in writes
        }
        positions = {node: at for at, node in enumerate(graph.nodes)}
        for at, (memory, window, tensor) in destinations.items():
            place = self._places[graph.outputs[at]]
            first, *later = reversed(list(self._places.history(place.version)))
            is_read_late = later and later[0].node and last_reads.get(tensor, -1) > positions[later[0].node]
            if first is memory and place.window == window and not is_read_late:
                self.updated[at] = False
                heirs.update(itertools.zip_longest([first, *later], [each.node for each in later]))
        return heirs

    def _add(self, node: Node) -> None:
        if place := self._places.writes.get(node):
            target = self._memory(place.version)
            if self._heirs.get(place.version) is not node:
                target = target.apply(ops.Snapshot())
            op = ops.Update(
                place.window, *((node.op.axis, node.op.combine) if isinstance(node.op, ops.Scatter) else ())
            )
            self._versions[node.output] = _update(target, op, *map(self._tensor, node.inputs[1:]))
        if place or node in self._places.idle:
            self._new[node.output] = self._read(self._places[node.output]).value
        elif isinstance(node.op, ops.Loop):
            operands, count = list(map(self._tensor, node.inputs)), len(node.outputs)
            operands[:count] = (each.apply(ops.Snapshot()) for each in operands[:count])
            loop = self._builder.copy(node, [each.value for each in operands])
            self._new.update(zip(node.outputs, loop.outputs, strict=True))
        else:
            self._builder.copy_all([node], self._new)

    def _tensor(self, old: Value) -> Tensor:
        return Tensor(self._builder, self._new[old])

    def _memory(self, version: Value) -> Tensor:
        return self._versions[version] if version in self._versions else self._tensor(version)

    def _read(self, place: Place) -> Tensor:
        return place.window.read(self._memory(place.version))


def _update(target: Tensor, op: ops.Update, *operands: Tensor) -> Tensor:
    """Makes the update with its axes in the order of memory, so that the innermost loop writes neighbours."""
    if axes := op.window.by_axis():
        moving = [axis for axis, stretches in enumerate(axes) if stretches]
        ordered = iter(sorted(moving, key=lambda axis: -dims.typical(axes[axis][-1][1])))
        order = tuple(next(ordered) if axis in moving else axis for axis in range(len(axes)))
        if window := op.window.after(ops.Transpose(order), target.sizes):
            op = ops.Update(window, None if op.axis is None else order.index(op.axis), op.combine)
            operands = tuple(each.transpose(order) for each in operands)
    return target.apply(op, *operands)


def _places_of(graph: Graph, destinations: Mapping[int, Destination], *, only_unread: bool) -> Places:
    """A slice that is written but never put back is a tensor of its own, or its whole source would be copied."""
    targets, unread = {each.memory for each in destinations.values()}, _unread(graph, destinations)

    def is_converted(node: Node) -> bool:
        return not (only_unread and isinstance(node.op, WRITES) and node.output not in unread)

    returning = Places(graph, targets, is_converted).returning
    return Places(graph, targets, lambda node: node in returning if type(node.op) is ops.Slice else is_converted(node))


def _unread(graph: Graph, destinations: Mapping[int, Destination]) -> set[Value]:
    """The results of views and writes that lead to nothing but the new value of a destination."""
    read = {value for at, value in enumerate(graph.outputs) if at not in destinations}
    for node in reversed(graph.nodes):
        passes_on = isinstance(node.op, WRITES + _VIEWS) and node.output not in read
        read.update(node.inputs[1:] if passes_on and type(node.op) is ops.Scatter else () if passes_on else node.inputs)
    return {value for node in graph.nodes for value in node.outputs} - read


def _last_reads_by_the_host(graph: Graph) -> dict[Value, int]:
    """For each input, the last node that is a host op on its memory, or reads what one may have made a view of."""
    aliases: dict[Value, set[Value]] = collections.defaultdict(set, {value: {value} for value in graph.inputs})
    last_reads: dict[Value, int] = {}
    for at, node in enumerate(graph.nodes):
        is_host = isinstance(node.op, ops.HostOp) and not isinstance(node.op, ops.Materialize)
        viewed = {each for value in node.inputs if is_host or value.node for each in aliases[value]}
        if not (isinstance(node.op, ops.TorchCall) and node.op.is_view):
            last_reads.update(dict.fromkeys(viewed, at))
        if isinstance(node.op, ops.TorchCall):
            aliases.update(dict.fromkeys(node.outputs, viewed))
    return last_reads
