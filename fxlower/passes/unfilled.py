"""Makes attention over a KV cache cost what is filled of it, and not its capacity.

Eager lets a NaN behind a mask through, so masked keys cannot simply be skipped. But a cache that starts as zeros, and
that only the graph's own scatters write, still has zeros in every row past the last one written. One more piece of
state counts the rows that may have been written. Attention then reads those, all that its mask shows, and one row of
zeros, which stands for the others when a query is not finite.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from fxlower import ops
from fxlower.ir import Builder, Dim, DType, Graph, Node, TensorType, Value, dims
from fxlower.ir.interface import Argument, Interface, Role
from fxlower.ops import Tensor
from fxlower.runtime.artifact import WriteBack

_ROW_AXIS = 2
_GRANULE = 32
"""Rows. Most calls then have the sizes of the one before, and need no new plan of memory."""
_COUNT = TensorType(DType.I64, ())


def skipping_unfilled_rows(
    graph: Graph, interface: Interface, zeroed: Collection[int]
) -> tuple[Graph, Interface] | None:
    """`zeroed` are the arguments that start as zeros. The count is a new last piece of state, which starts as 0 too."""
    inputs = dict(zip(interface.input_positions, graph.inputs, strict=False))
    caches = {graph.outputs[output]: inputs[at] for at, output, _ in interface.write_backs if at in zeroed}
    attentions = dict(_attentions_over(caches, graph))
    if not attentions:
        return None
    place = interface.positions(Role.STATE)[-1] + 1
    rewriter = _Rewriter(graph, sum(at < place for at in inputs))
    filled = rewriter.filled_rows([scatter for scatters in attentions.values() for scatter in scatters])
    limits = {mask: rewriter.limit(filled, mask) for mask in dict.fromkeys(node.inputs[3] for node in attentions)}
    for node in graph.nodes:
        if node in attentions:
            rewriter.attend(node, limits[node.inputs[3]])
        else:
            rewriter.copy(node)
    return rewriter.builder.finish(
        [*(rewriter.new[each] for each in graph.outputs), filled.value]
    ), dataclasses.replace(
        interface,
        arguments=[
            *interface.arguments[:place],
            Argument("filled rows", _COUNT, role=Role.STATE),
            *interface.arguments[place:],
        ],
        write_backs=[*interface.write_backs, WriteBack(place, len(graph.outputs))],
    )


def _attentions_over(caches: dict[Value, Value], graph: Graph) -> Iterator[tuple[Node, list[Node]]]:
    """Each with the scatters that give its keys and values. `caches` has the old value of each new one."""
    late: set[Value] = set()  # The limits must be known before any attention or host op has run.
    has_symbols = False
    for node in graph.nodes:
        if isinstance(node.op, ops.Attention) and len(node.inputs) == 4 and not has_symbols:
            _, keys, values, mask = node.inputs
            scatters = [each.node for each in (keys, values) if each.node and _appends(each.node, caches.get(each))]
            is_early = late.isdisjoint([mask, *(each.inputs[1] for each in scatters)])
            if len(scatters) == 2 and is_early and mask.type.shape[3] == keys.type.shape[_ROW_AXIS]:
                yield node, scatters
        has_symbols |= isinstance(node.op, ops.HostOp) and bool(node.op.binds)
        if isinstance(node.op, ops.Attention | ops.HostOp) or not late.isdisjoint(node.inputs):
            late.update(node.outputs)


def _appends(node: Node, old: Value | None) -> bool:
    return isinstance(node.op, ops.Scatter) and node.op.axis == _ROW_AXIS and node.inputs[0] is old


class _Rewriter:
    def __init__(self, graph: Graph, arguments: int) -> None:
        self.builder, self._nodes = Builder(graph.sizes.child()), graph.nodes
        self.builder.sizes.checks += graph.sizes.checks
        self.new = {value: self.builder.input(value.type, value.name) for value in graph.inputs}
        self._count = Value(_COUNT, name="filled rows")
        self.builder.inputs.insert(arguments, self._count)
        self._copied: set[Node] = set()

    def copy(self, node: Node) -> None:
        if node not in self._copied:
            self._copied.add(node)
            self.builder.copy_all([node], self.new)

    def _ahead(self, values: Sequence[Value]) -> list[Tensor]:
        """Computes them now, ahead of their turn."""
        wanted, nodes = set(values), []
        for node in reversed(self._nodes):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(node.inputs)
        for node in reversed(nodes):
            self.copy(node)
        return [Tensor(self.builder, self.new[each]) for each in values]

    def filled_rows(self, scatters: Sequence[Node]) -> Tensor:
        indices = self._ahead(list(dict.fromkeys(each.inputs[1] for each in scatters)))
        last = ops.concat([each.reshape([each.numel]) for each in indices], 0).reduce("max", [0]).reshape(())
        capacity = max(each.output.type.shape[_ROW_AXIS] for each in scatters)
        return (last.map("maximum", 0).map("minimum", capacity) + 1).map("maximum", Tensor(self.builder, self._count))

    def limit(self, filled: Tensor, value: Value) -> Dim:
        (mask,) = self._ahead([value])
        capacity, sizes = mask.shape[3], self.builder.sizes
        is_shown = mask.ne(-math.inf).reduce("max", [0, 1, 2]).reshape([capacity])
        shown = is_shown.where(ops.iota(self.builder, capacity) + 1, 0).reduce("max", [0]).reshape(())
        rows = (shown.map("maximum", filled) | _GRANULE - 1) + 1
        limit = sizes.fresh()
        self.builder.add(ops.Item(dims.show(limit)), rows.map("minimum", capacity).value)
        return limit

    def attend(self, node: Node, limit: Dim) -> None:
        self.builder.origin = node.origin
        q, k, v, mask = (Tensor(self.builder, self.new[each]) for each in node.inputs)
        seen = k.slice(_ROW_AXIS, 0, limit), v.slice(_ROW_AXIS, 0, limit), mask.slice(3, 0, limit)
        self.new[node.output] = q.apply(node.op, *seen).value
