"""Takes what depends on frozen weights alone out of a graph, so that it is computed only once."""

import collections
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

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

    def __contains__(self, value: object) -> bool:
        return value in self._source_bytes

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
    """The graph that runs in each call. It has further inputs, at the end."""
    preparation: Graph
    """The graph that computes those further inputs from the frozen ones."""


def hoist(graph: Graph, frozen: Sequence[int], replaced: Collection[int] = (), *, everywhere: bool = False) -> Hoisted:
    """A weight that is used as it is stays an input, unless it is to be `replaced`.

    Even then PyTorch is given the input itself, since it can return a view of that, unless it is so `everywhere`.
    """
    graph = _lifted_from_bodies(graph, frozen)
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


def _lifted_from_bodies(graph: Graph, frozen: Sequence[int]) -> Graph:
    """What a branch computes from frozen weights alone, or a loop alike in each round, becomes one more operand."""
    if not any(isinstance(node.op, ops.Nested) for node in graph.nodes):
        return graph
    builder, known = Builder(graph.sizes), Known(graph.inputs[at] for at in frozen)
    known.extend(graph.nodes)
    new = builder.share_inputs(graph)
    for node in graph.nodes:
        if not isinstance(node.op, ops.Nested):
            builder.copy_all([node], new)
            continue
        given = [new[each] for each in node.inputs[node.op.first_operand :]]
        fixed = [at for at, each in node.op.fixed_operands(node.inputs).items() if each in known]
        fixed = _invariant_operands(node) if isinstance(node.op, ops.Loop) else fixed
        bodies, operands = dict[str, Graph](), list(given)
        for name, body in node.subgraphs().items():
            body, once = hoist(body, fixed)
            lifted = dict(zip(once.inputs, (given[at] for at in fixed), strict=True))
            builder.copy_all(once.nodes, lifted)
            others = [Value(each.type) for each in operands[len(given) :]]
            bodies[name] = replace(body, inputs=[*body.inputs[: len(given)], *others, *body.inputs[len(given) :]])
            operands += (lifted[each] for each in once.outputs)
        read = {at for body in bodies.values() for at in _read_inputs(body)}
        kept = [at for at in range(len(operands)) if at in read or (at < len(given) and at not in fixed)]
        changes: dict[str, Any] = {
            name: replace(
                body, inputs=[body.inputs[at] if at < len(body.inputs) else Value(operands[at].type) for at in kept]
            )
            for name, body in bodies.items()
        }
        leading = [new[each] for each in node.inputs[: node.op.first_operand]]
        copy = builder.copy(node, [*leading, *(operands[at] for at in kept)], replace(node.op, **changes))
        new.update(zip(node.outputs, copy.outputs, strict=True))
    return builder.finish(new[value] for value in graph.outputs)


def loop_invariants(graph: Graph) -> Known:
    """The values in the bodies of its loops that `hoist` can compute before those begin."""
    loops = [(node, node.op.body) for node in graph.nodes if isinstance(node.op, ops.Loop)]
    known = Known(body.inputs[at] for node, body in loops for at in _invariant_operands(node))
    known.extend(node for _, body in loops for node in body.nodes)
    return known


def _invariant_operands(loop: Node) -> list[int]:
    assert isinstance(loop.op, ops.Loop)
    inputs = loop.op.body.inputs
    return [at for at in loop.op.fixed_operands(loop.inputs) if inputs[at].type.is_static and inputs[at].type.ranked]


def _read_inputs(graph: Graph) -> list[int]:
    read = {*graph.outputs, *(value for node in graph.nodes for value in node.inputs)}
    return [at for at, value in enumerate(graph.inputs) if value in read]


def independent_parts(graph: Graph) -> Iterator[tuple[Graph, list[int], tuple[int, ...]]]:
    """Graphs that share no work, each with the positions of its inputs and of its outputs in this one."""
    leaders: dict[object, object] = {}

    def leader(each: object) -> object:
        while (above := leaders.setdefault(each, each)) is not each:
            each = above
        return each

    constants: set[Node | None] = set()  # Each part computes those for itself.
    for node in graph.nodes:
        if all(value.node in constants for value in node.inputs):
            constants.add(node)
        for value in node.inputs:
            if value.node and value.node not in constants:
                leaders[leader(value.node)] = leader(node)
    groups = collections.defaultdict(list)
    for at, value in enumerate(graph.outputs):
        groups[leader(value.node or value)].append(at)
    positions = {each: at for items in (graph.inputs, graph.nodes) for at, each in enumerate(items)}
    for outputs in groups.values():
        values = [graph.outputs[at] for at in outputs]
        inputs, nodes = ancestors(values)
        yield (
            Graph(inputs, sorted(nodes, key=positions.__getitem__), values, graph.sizes),
            [positions[each] for each in inputs],
            tuple(outputs),
        )


def ancestors(values: Sequence[Value]) -> tuple[list[Value], set[Node]]:
    """The inputs, in an order that depends only on how they are used, and the nodes."""
    inputs, nodes, pending = dict[Value, None](), set[Node](), list(values)
    while pending:
        if (value := pending.pop()).node is None:
            inputs[value] = None
        elif value.node not in nodes:
            nodes.add(value.node)
            pending += value.node.inputs
    return list(inputs), nodes


def with_constants(graph: Graph, arrays: Sequence[Array]) -> Graph:
    """The graph with these constants in place of its last inputs."""
    builder, count = Builder(graph.sizes), len(graph.inputs) - len(arrays)
    new = {value: builder.input(value.type, value.name) for value in graph.inputs[:count]}
    new.update(zip(graph.inputs[count:], (builder.add(ops.Constant(each)).output for each in arrays), strict=True))
    builder.copy_all(graph.nodes, new)
    return builder.finish(new[value] for value in graph.outputs)


def without_large_constants(graph: Graph) -> tuple[Graph, list[Array]]:
    """The graph with its large constants as further inputs, at the end."""
    builder, arrays = Builder(graph.sizes), []
    new = {value: builder.input(value.type, value.name) for value in graph.inputs}
    for node in graph.nodes:
        if isinstance(node.op, ops.Constant) and node.op.array.nbytes > _MOST_LITERAL_BYTES:
            new[node.output] = builder.input(node.output.type)
            arrays.append(node.op.array)
        else:
            builder.copy_all([node], new)
    return builder.finish(new[value] for value in graph.outputs), arrays
