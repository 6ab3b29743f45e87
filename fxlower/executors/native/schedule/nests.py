"""Puts the bodies of counted loops in line, so that one schedule covers a graph and all its loops."""

from dataclasses import dataclass

from fxlower import ops
from fxlower.executors.native.kernels.tasks import DEEPEST_LOOPS
from fxlower.ir import Builder, Dim, Graph, Node, Op, Sizes, Value


@dataclass(frozen=True)
class Boundary(Op):
    """The nodes between one that has a `count` and the next of its depth are performed that many times."""

    depth: int
    count: Dim | None = None
    is_pure = False

    def infer(self, sizes: Sizes) -> tuple[()]:
        return ()


def can_be_in_line(loop: ops.Loop, depth: int = 0) -> bool:
    """Whether it is counted, and needs nothing of the runtime. A late thread could not tell how a condition ended."""
    return (
        loop.condition is None
        and depth < DEEPEST_LOOPS
        and not loop.body.sizes.checks
        and all(
            can_be_in_line(node.op, depth + 1) if isinstance(node.op, ops.Loop) else not isinstance(node.op, ops.HostOp)
            for node in loop.body.nodes
        )
    )


def with_loops_in_line(graph: Graph) -> Graph:
    """A bufferised body updates what it carries in place, so a round needs no more than to run its nodes again."""
    if not any(isinstance(node.op, ops.Loop) for node in graph.nodes):
        return graph
    builder = Builder(graph.sizes)

    def add(nodes: list[Node], new: dict[Value, Value], depth: int) -> None:
        for node in nodes:
            if not isinstance(node.op, ops.Loop):
                builder.copy_all([node], new)
                continue
            body = node.op.body
            inner = dict(zip(body.inputs, (new[each] for each in node.inputs), strict=True))
            builder.add(Boundary(depth, node.op.count))
            add(body.nodes, inner, depth + 1)
            builder.add(Boundary(depth))
            new.update(zip(node.outputs, (inner[each] for each in body.outputs), strict=True))

    add(graph.nodes, new := builder.share_inputs(graph), 0)
    return builder.finish(new[each] for each in graph.outputs)
