"""Checks that a graph is well formed."""

from fxlower.ir.builder import infer_types
from fxlower.ir.errors import CompilerBug
from fxlower.ir.graph import Graph


def verify(graph: Graph) -> None:
    """Checks that each value is defined once, before its uses, with the type that its op infers."""
    defined = set(graph.inputs)
    sizes = graph.sizes.child()
    for node in graph.nodes:
        where = f"{node.op.name}, from {node.origin},"
        if not defined.issuperset(node.inputs):
            raise CompilerBug(f"{where} reads a value that is not yet defined")
        if any(value in defined or value.node is not node for value in node.outputs):
            raise CompilerBug(f"{where} defines a value that belongs to another node")
        recorded = tuple(value.type for value in node.outputs)
        inferred = infer_types(node.op, sizes, [value.type for value in node.inputs])
        if len(recorded) != len(inferred) or not all(
            a.is_same(sizes, b) for a, b in zip(recorded, inferred, strict=True)
        ):
            raise CompilerBug(f"{where} has the types {recorded}, but infers {inferred}")
        defined.update(node.outputs)
        for subgraph in node.subgraphs().values():
            verify(subgraph)
    if not defined.issuperset(graph.outputs):
        raise CompilerBug("the graph returns a value that it does not define")
