"""The one rewrite driver: it rebuilds a graph in order, folding, merging and rewriting each node as it is added.

It ends because each rewrite must lower a cost. A value's height is its longest path from a source and then, to break
ties, the weight of its op; its cost is its height, and then its operands' heights. So a node is only ever replaced by
cheaper ones, and nothing after it gets dearer.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fxlower import ops
from fxlower.ir import Builder, CompilerBug, Graph, Node, Op, Origin, Value
from fxlower.passes.dead_code import without_dead_nodes
from fxlower.passes.folding import FOLD_RULE, fold, is_passed_check
from fxlower.passes.rule import Declined, Rule


class Rewrite(NamedTuple):
    """One decision of the driver."""

    rule: str
    origin: Origin
    declined: str | None = None
    """The guard that forbade it, if one did."""


Listener = Callable[[Rewrite], None]

_WEIGHTS: dict[type[Op], int] = {ops.Constant: 0, ops.Reshape: 1, ops.Transpose: 2, ops.Slice: 2, ops.Broadcast: 2}
_HEAVIEST = 3


@dataclasses.dataclass
class Driver:
    rules: Sequence[Rule] = ()
    listen: Listener = lambda rewrite: None
    expands: Callable[[Node], bool] = lambda composite: False
    """Which composites to replace by their expansion."""
    fuel: float = float("inf")
    """How many more rewrites may be applied, so that a faulty one can be found by bisection."""

    def run(self, graph: Graph) -> Graph:
        """Sweep until nothing changes."""
        while True:
            sweep = _Sweep(self, graph)
            graph = without_dead_nodes(sweep.run())
            if not sweep.changed:
                return graph


class _Sweep:
    def __init__(self, driver: Driver, graph: Graph) -> None:
        self._driver, self._old = driver, graph
        self._builder = Builder(graph.sizes)
        self._existing: dict[tuple[Op, tuple[Value, ...]], tuple[Value, ...]] = {}
        self._depths: dict[Value, int] = {}
        self._rules: dict[type[Op], list[Rule]] = {}
        self.changed = False

    def run(self) -> Graph:
        new = {value: self._builder.input(value.type, value.name) for value in self._old.inputs}
        self._add_all(self._old.nodes, new)
        return self._builder.finish(new[value] for value in self._old.outputs)

    def _add_all(self, nodes: Iterable[Node], new: dict[Value, Value]) -> None:
        for node in nodes:
            inputs = tuple(new.get(value, value) for value in node.inputs)
            op = self._with_rewritten_bodies(node)
            self._builder.origin = node.origin
            new.update(zip(node.outputs, self._add(op, inputs), strict=True))

    def _with_rewritten_bodies(self, node: Node) -> Op:
        if node.op.is_pure:
            return node.op
        bodies: dict[str, Any] = {name: self._driver.run(body) for name, body in node.subgraphs().items()}
        return dataclasses.replace(node.op, **bodies)

    def _add(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if not op.is_pure:
            return self._measured(self._builder.add(op, *inputs)).outputs
        key = op.map_dims(self._builder.sizes.simplify), inputs
        if key not in self._existing:
            node = self._measured(self._builder.add(op, *inputs))
            self._builder.nodes.pop()
            replacement = self._replace(node)
            if replacement is None:
                self._builder.nodes.append(node)
            self._existing[key] = node.outputs if replacement is None else replacement
        return self._existing[key]

    def _replace(self, node: Node) -> tuple[Value, ...] | None:
        if not node.outputs:
            return () if is_passed_check(node) else None
        scratch = Builder(self._builder.sizes)
        if isinstance(node.op, ops.Composite) and self._driver.expands(node):
            return self._adopt(
                node, scratch, node.op.expansion(scratch, node.inputs), f"the expansion of {node.op.name}"
            )
        if self._driver.fuel > 0 and (constant := fold(node)):
            self._applied(FOLD_RULE, node)
            return self._add(constant, ())
        for rule in self._rules_for(node.op):
            scratch.nodes.clear()
            outcome = rule(scratch, node) if self._driver.fuel > 0 else None
            if isinstance(outcome, Value):
                for added in scratch.nodes:
                    self._measured(added)
                if self._cost(outcome) < self._cost(node.output):
                    self._applied(rule.name, node)
                    return self._adopt(node, scratch, [outcome], rule.name)
                outcome = Declined("cost_falls")
            if outcome:
                self._driver.listen(Rewrite(rule.name, node.origin, outcome.guard))
        return None

    def _applied(self, name: str, node: Node) -> None:
        self._driver.fuel -= 1
        self._driver.listen(Rewrite(name, node.origin))

    def _adopt(self, node: Node, scratch: Builder, replacements: Sequence[Value], author: str) -> tuple[Value, ...]:
        for old, replacement in zip(node.outputs, replacements, strict=True):
            if not replacement.type.is_same(scratch.sizes, old.type):
                raise CompilerBug(f"{author} replaced {old.type} by {replacement.type}, at {node.origin}")
        self.changed = True
        new: dict[Value, Value] = {}
        self._add_all(scratch.nodes, new)
        return tuple(new.get(each, each) for each in replacements)

    def _rules_for(self, op: Op) -> list[Rule]:
        if type(op) not in self._rules:
            self._rules[type(op)] = [rule for rule in self._driver.rules if isinstance(op, rule.op_types)]
        return self._rules[type(op)]

    def _measured(self, node: Node) -> Node:
        depth = max((self._depths.get(value, 0) + 1 for value in node.inputs), default=0)
        self._depths.update(dict.fromkeys(node.outputs, depth))
        return node

    def _cost(self, value: Value) -> tuple[int, int]:
        operands = value.node.inputs if value.node else ()
        return self._height(value), sum(self._height(operand) + 1 for operand in operands)

    def _height(self, value: Value) -> int:
        if value.node is None:
            return 0
        return self._depths[value] * (_HEAVIEST + 1) + _WEIGHTS.get(type(value.node.op), _HEAVIEST)
