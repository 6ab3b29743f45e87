"""Builds a graph node by node, inferring each type on the way."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from fxlower.ir.errors import CompilerBug
from fxlower.ir.graph import Graph, Node, Value
from fxlower.ir.op import Op
from fxlower.ir.origin import Origin
from fxlower.ir.sizes import Sizes
from fxlower.ir.types import TensorType
from fxlower.runtime.dtypes import DType


def infer_types(op: Op, sizes: Sizes, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
    """A model's layers repeat the same ops on the same types, so the answers are kept until a fact is added."""
    if not (op.is_pure and operands):
        return _infer(op, sizes, operands)
    known, question = sizes.consequences, (op, *operands)
    if (types := known.get(question)) is None:
        types = known[question] = _infer(op, sizes, operands)
    return types


def _infer(op: Op, sizes: Sizes, operands: Sequence[TensorType]) -> tuple[TensorType, ...]:
    if not op.takes_any_value:
        for operand in operands:
            operand.require_ranked()
            if operand.dtype is DType.OPAQUE:
                raise CompilerBug(f"{op.name} cannot read an opaque value")
    inferred = op.infer(sizes, *(operand.simplified(sizes) for operand in operands))
    return tuple(each.simplified(sizes) for each in (inferred if isinstance(inferred, tuple) else (inferred,)))


class Builder:
    def __init__(self, sizes: Sizes | None = None) -> None:
        self.sizes = sizes or Sizes()
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []

    @property
    def origin(self) -> Origin:
        """Stamped on each new node and size check."""
        return self.sizes.origin

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self.sizes.origin = origin

    def input(self, type: TensorType, name: str = "") -> Value:
        self.inputs.append(Value(type.simplified(self.sizes), name=name))
        return self.inputs[-1]

    def share_inputs(self, graph: Graph) -> dict[Value, Value]:
        """Takes the very values that are another graph's inputs as its own, and returns the map for `copy_all`."""
        self.inputs += graph.inputs
        return {value: value for value in graph.inputs}

    def add(self, op: Op, *inputs: Value) -> Node:
        op = op.map_dims(self.sizes.simplify)
        node = Node(op, inputs, (), self.origin)
        node.outputs = tuple(Value(each, node) for each in infer_types(op, self.sizes, [v.type for v in inputs]))
        self.nodes.append(node)
        return node

    def copy(self, node: Node, inputs: Sequence[Value], op: Op | None = None) -> Node:
        """A node of another graph, on operands of the same types. Nothing is inferred again."""
        copy = Node(op or node.op, tuple(inputs), (), node.origin)
        copy.outputs = tuple(Value(value.type, copy) for value in node.outputs)
        self.nodes.append(copy)
        return copy

    def copy_all(self, nodes: Iterable[Node], new: dict[Value, Value]) -> None:
        """`new` maps the other graph's values to this one's, and gains the nodes' results."""
        for node in nodes:
            new.update(zip(node.outputs, self.copy(node, [new[each] for each in node.inputs]).outputs, strict=True))

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Facts about sizes stay: they hold of the program, however it is lowered."""
        count = len(self.nodes)
        try:
            yield
        except Exception:
            del self.nodes[count:]
            raise

    def finish(self, outputs: Iterable[Value]) -> Graph:
        return Graph(self.inputs, self.nodes, list(outputs), self.sizes)
