"""The core graph: typed SSA values, with no strides and no aliasing."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from fxlower.ir import dims
from fxlower.ir.op import Op
from fxlower.ir.origin import Origin
from fxlower.ir.sizes import Sizes
from fxlower.ir.types import TensorType


@dataclass(eq=False, slots=True)
class Value:
    type: TensorType
    node: "Node | None" = field(default=None, repr=False)
    """What computes it; None for an input of the graph."""
    name: str = ""


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def subgraphs(self) -> dict[str, "Graph"]:
        return {name: each for name, each in self.op.attributes().items() if isinstance(each, Graph)}

    def symbols(self) -> frozenset[str]:
        """The size symbols that its attributes and types mention."""
        shapes = (value.type.shape for value in self.inputs + self.outputs)
        return dims.symbols(*self.op.dims(), *(dim for shape in shapes for dim in shape))


@dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    """The nodes, in an order in which they can run."""
    outputs: list[Value]
    sizes: Sizes

    def walk(self) -> Iterator[Node]:
        """The graph's nodes, and those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs().values():
                yield from subgraph.walk()

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for each operand. Being an output of the graph is not listed."""
        users: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
            users.update((value, []) for value in node.outputs)
        return users

    def symbols(self) -> list[str]:
        """Every size symbol that a run needs, sorted."""
        of_inputs = dims.symbols(*(dim for value in self.inputs for dim in value.type.shape))
        return sorted(of_inputs.union(*(node.symbols() for node in self.nodes)))
