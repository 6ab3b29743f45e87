"""Removes work whose results nothing needs."""

from fxlower.ir import Graph, Node
from fxlower.ops import HostOp


def without_dead_nodes(graph: Graph) -> Graph:
    live = set(graph.outputs)
    kept: list[Node] = []
    for node in reversed(graph.nodes):
        # A symbol can be used where no edge shows it: in a size check, a subgraph, or a size that is returned.
        binds = isinstance(node.op, HostOp) and node.op.binds
        if binds or node.op.is_effect or not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(node.inputs)
    return Graph(graph.inputs, kept[::-1], graph.outputs, graph.sizes)
