"""Gives a graph a random generator of its own: one more piece of state, which holds a seed and a counter.

The draws of a graph take consecutive counters. A branch or a loop that draws counts as one draw, whose bits seed a
generator for its own graphs. So no count depends on data, and only loops carry one.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np

from fxlower import ops
from fxlower.frontend import Lowered
from fxlower.frontend.aten.random import NEXT_STREAM, hashed
from fxlower.ir import Builder, Graph, Node, Value
from fxlower.ir.interface import GENERATOR, Argument, Role
from fxlower.ops import Tensor
from fxlower.runtime.artifact import WriteBack

_NAME = "random generator"


def with_generator(lowered: Lowered) -> Lowered:
    """The generator follows the model's own state. A graph that draws nothing gets none."""
    graph, interface = lowered.graph, lowered.interface
    if not (count := _count_draws([graph])):
        return lowered
    place = len(interface.arguments) - len(interface.positions(Role.WEIGHT))
    seeded = _Seeded(graph, sum(at < place for at in interface.input_positions))
    generator = Argument(_NAME, GENERATOR, is_dense=True, role=Role.STATE)
    interface = dataclasses.replace(
        interface,
        arguments=[*interface.arguments[:place], generator, *interface.arguments[place:]],
        write_backs=[*interface.write_backs, WriteBack(place, len(graph.outputs))],
        generator=place,
    )
    return Lowered(seeded.finish(advance=count), interface, lowered.module, {})


def _draws(node: Node) -> bool:
    return (isinstance(node.op, ops.TorchCall) and node.op.target == NEXT_STREAM) or bool(
        _count_draws(node.subgraphs().values())
    )


def _count_draws(graphs: Iterable[Graph]) -> int:
    return sum(_draws(node) for graph in graphs for node in graph.nodes)


class _Seeded:
    """A copy of a graph that takes a generator as its input at `position`, and draws from its `first` stream on."""

    def __init__(self, graph: Graph, position: int, first: int = 0) -> None:
        self._graph, self._builder = graph, Builder(graph.sizes)
        self._new = self._builder.share_inputs(graph)
        self._generator = Tensor(self._builder, Value(GENERATOR, name=_NAME))
        self._builder.inputs.insert(position, self._generator.value)
        for node in graph.nodes:
            if _draws(node):
                self._builder.origin = node.origin
                self._new.update(zip(node.outputs, self._drawing(node, self._stream(first)), strict=False))
                first += 1
            else:
                self._builder.copy_all([node], self._new)

    def finish(self, *, advance: int | None = None) -> Graph:
        """Finishes the graph. With `advance`, the last output is the generator after that many draws."""
        advanced = [] if advance is None else [self._stream(advance).value]
        return self._builder.finish([*(self._new[each] for each in self._graph.outputs), *advanced])

    def _stream(self, number: int) -> Tensor:
        return self._generator + ops.constant(self._builder, np.array([0, number], np.int64))

    def _drawing(self, node: Node, stream: Tensor) -> list[Value]:
        op, operands = node.op, [self._new[each] for each in node.inputs]
        if isinstance(op, ops.TorchCall):
            return [stream.value]
        seed, _ = hashed(stream, ops.iota(self._builder, 1))
        if isinstance(op, ops.Loop):
            position, skipped = len(op.results), _count_draws([op.body])
            body = _Seeded(op.body, position).finish(advance=_count_draws(node.subgraphs().values()))
            condition = op.condition and _Seeded(op.condition, position, skipped).finish()
            op = dataclasses.replace(op, results=(*op.results, GENERATOR), body=body, condition=condition)
        else:
            assert isinstance(op, ops.Cond)
            position = len(operands)
            then, otherwise = (_Seeded(each, len(each.inputs)).finish() for each in (op.then, op.otherwise))
            op = dataclasses.replace(op, then=then, otherwise=otherwise)
        operands.insert(position, seed.pad([(0, 1)]).value)
        return list(self._builder.add(op, *operands).outputs)
