"""Takes what depends on frozen weights alone out of a graph, so that it is computed only once."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fxlower import ops
from fxlower.ir import Array, Builder, Graph, Node, Value
from fxlower.passes.dead_code import without_dead_nodes
from fxlower.passes.folding import MOST_ELEMENTS

_VIEWS = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice)
_MOST_LITERAL_BYTES = 4096


class Known:
    """The values that follow from constants and frozen inputs."""

    def __init__(self, frozen: Iterable[Value]) -> None:
        self._source_bytes = {value: _bytes(value) for value in frozen}

    def extend(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            is_static = not node.op.dims() and all(value.type.is_static and value.type.ranked for value in node.outputs)
            if node.op.is_pure and is_static and all(value in self._source_bytes for value in node.inputs):
                sources = [self._source_bytes[value] for value in node.inputs]
                total = sum(sources) if isinstance(node.op, ops.Concat) else max(sources, default=0)
                is_source = node.op.is_preparation or isinstance(node.op, ops.Constant)
                self._source_bytes.update((each, max(total, _bytes(each) * is_source)) for each in node.outputs)

    def is_worth_keeping(self, value: Value) -> bool:
        """A value that is larger than what it comes from is cheaper to compute than to keep and read."""
        return value in self._source_bytes and (
            value.type.numel <= MOST_ELEMENTS or _bytes(value) <= self._source_bytes[value]
        )


def _bytes(value: Value) -> int:
    return int(value.type.numel * value.type.dtype.itemsize)


class Hoisted(NamedTuple):
    graph: Graph
    """It has further inputs, at the end."""
    preparation: Graph
    """From the frozen inputs to those."""


def hoist(graph: Graph, frozen: Sequence[int], replaced: Collection[int] = (), *, everywhere: bool = False) -> Hoisted:
    """A weight that is used as it is stays an input, unless it is to be `replaced`.

    Even then PyTorch is given the input itself, since it can return a view of that, unless it is so `everywhere`.
    """
    weights, leaving = [graph.inputs[at] for at in frozen], {graph.inputs[at] for at in replaced}
    known = Known(weights)
    known.extend(graph.nodes)

    def is_hoisted(value: Value, reader: Node | None) -> bool:
        if value.node is None:
            return value in leaving and (everywhere or (reader is not None and reader.op.is_pure))
        return known.is_worth_keeping(value) and not isinstance(value.node.op, (ops.Constant, *_VIEWS))

    bound: dict[Value, Value] = {}
    builder = Builder(graph.sizes)
    new = {value: builder.input(value.type, value.name) for value in graph.inputs}

    def operand(value: Value, reader: Node | None) -> Value:
        return bound.setdefault(value, Value(value.type)) if is_hoisted(value, reader) else new[value]

    for node in graph.nodes:
        copy = builder.copy(node, [operand(value, node) for value in node.inputs])
        new.update(zip(node.outputs, copy.outputs, strict=True))
    rest = without_dead_nodes(builder.finish(operand(value, None) for value in graph.outputs))
    read = {*rest.outputs, *(value for node in rest.nodes for value in node.inputs)}
    bound = {value: placeholder for value, placeholder in bound.items() if placeholder in read}
    rest.inputs += bound.values()
    pure = [node for node in graph.nodes if node.op.is_pure and not node.op.is_effect]
    return Hoisted(rest, without_dead_nodes(Graph(weights, pure, list(bound), Builder().sizes)))


def with_constants(graph: Graph, arrays: Sequence[Array]) -> Graph:
    """In place of its last inputs."""
    builder, count = Builder(graph.sizes), len(graph.inputs) - len(arrays)
    new = {value: builder.input(value.type, value.name) for value in graph.inputs[:count]}
    new.update(zip(graph.inputs[count:], (builder.add(ops.Constant(each)).output for each in arrays), strict=True))
    builder.copy_all(graph.nodes, new)
    return builder.finish(new[value] for value in graph.outputs)


def without_large_constants(graph: Graph) -> tuple[Graph, list[Array]]:
    """They become its last inputs."""
    builder, arrays = Builder(graph.sizes), []
    new = {value: builder.input(value.type, value.name) for value in graph.inputs}
    for node in graph.nodes:
        if isinstance(node.op, ops.Constant) and node.op.array.nbytes > _MOST_LITERAL_BYTES:
            new[node.output] = builder.input(node.output.type)
            arrays.append(node.op.array)
        else:
            builder.copy_all([node], new)
    return builder.finish(new[value] for value in graph.outputs), arrays
