"""Applies a rule to each node of a graph, once. Unlike the driver's, such a rule may make the graph longer."""

import dataclasses
from collections.abc import Callable, Mapping, Set
from typing import Any

from fxlower import ops
from fxlower.ir import Builder, CompilerBug, Graph, Node, Op, Value
from fxlower.ops import Tensor
from fxlower.passes.dead_code import without_dead_nodes
from fxlower.passes.preparation import Known, ancestors

Frozen = Mapping[int, Set[int]]
"""The positions of a graph's frozen inputs, each with the outermost graph's inputs that it comes from."""
Pass = Callable[[Graph, Frozen], Graph]
IsFrozen = Callable[[Tensor], bool]
"""Whether a value comes from constants and frozen inputs alone, and will be computed only once."""


class Rebuilding:
    """A graph's copy under construction. `new` has what stands for each of the old values so far."""

    def __init__(self, graph: Graph, frozen: Frozen, of_subgraphs: Pass) -> None:
        self.builder = Builder(graph.sizes)
        self.new = {value: self.builder.input(value.type, value.name) for value in graph.inputs}
        self._outputs, self._of_subgraphs = graph.outputs, of_subgraphs
        self._sources = {self.builder.inputs[at]: sources for at, sources in frozen.items()}
        self._known, self._examined = Known(self._sources), 0

    def __getitem__(self, old: Value) -> Tensor:
        return Tensor(self.builder, self.new[old])

    def is_frozen(self, x: Tensor) -> bool:
        self._known.extend(self.builder.nodes[self._examined :])
        self._examined = len(self.builder.nodes)
        return self._known.is_worth_keeping(x.value)

    def sources(self, x: Tensor) -> set[int]:
        """The outermost graph's inputs that a frozen value comes from."""
        return {at for value in ancestors([x.value])[0] for at in self._sources[value]}

    def replace(self, node: Node, replacement: Tensor | None) -> None:
        """Puts a result in the node's place. None keeps the node."""
        if replacement is None:
            copy = self.builder.copy(node, [self.new[value] for value in node.inputs], self._with_new_bodies(node))
            self.new.update(zip(node.outputs, copy.outputs, strict=True))
        elif replacement.type.is_same(self.builder.sizes, node.output.type):
            self.new[node.output] = replacement.value
        else:
            raise CompilerBug(f"a pass replaced {node.output.type} by {replacement.type}, at {node.origin}")

    def _with_new_bodies(self, node: Node) -> Op:
        if not isinstance(node.op, ops.Nested):
            return node.op
        operands = {at: self[value] for at, value in node.op.fixed_operands(node.inputs).items()}
        frozen = {at: self.sources(x) for at, x in operands.items() if self.is_frozen(x)}
        bodies: dict[str, Any] = {name: self._of_subgraphs(body, frozen) for name, body in node.subgraphs().items()}
        return dataclasses.replace(node.op, **bodies)

    def finish(self) -> Graph:
        return without_dead_nodes(self.builder.finish(self.new[value] for value in self._outputs))


def one_shot(*op_types: type[Op]) -> Callable[[Callable[..., Tensor | None]], Pass]:
    """`rule(op, is_frozen, *operands)` builds a replacement, or returns None."""

    def make(rule: Callable[..., Tensor | None]) -> Pass:
        def run(graph: Graph, frozen: Frozen) -> Graph:
            if not any(isinstance(node.op, op_types) for node in graph.walk()):
                return graph
            new = Rebuilding(graph, frozen, run)
            for node in graph.nodes:
                new.builder.origin, operands = node.origin, (new[value] for value in node.inputs)
                new.replace(node, rule(node.op, new.is_frozen, *operands) if isinstance(node.op, op_types) else None)
            return new.finish()

        return run

    return make
