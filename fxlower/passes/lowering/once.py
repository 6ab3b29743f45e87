"""Applies a rule to each node of a graph, once. Unlike the driver's, such a rule may make the graph longer."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from fxlower.ir import Builder, CompilerBug, Graph, Node, Op, Value
from fxlower.ops import Tensor
from fxlower.passes.preparation import Known

Pass = Callable[[Graph, Collection[int]], Graph]
"""Also takes the positions of the inputs that are frozen."""
IsFrozen = Callable[[Tensor], bool]
"""Whether a value comes from constants and frozen inputs alone, and will be computed only once."""


def one_shot(*op_types: type[Op]) -> Callable[[Callable[..., Tensor | None]], Pass]:
    """`rule(op, is_frozen, *operands)` builds a replacement, or returns None."""

    def make(rule: Callable[..., Tensor | None]) -> Pass:
        def run(graph: Graph, frozen: Collection[int]) -> Graph:
            if not any(isinstance(node.op, op_types) for node in graph.walk()):
                return graph
            builder = Builder(graph.sizes)
            new = {value: builder.input(value.type, value.name) for value in graph.inputs}
            known, examined = Known(builder.inputs[at] for at in frozen), 0

            def is_frozen(x: Tensor) -> bool:
                nonlocal examined
                known.extend(builder.nodes[examined:])
                examined = len(builder.nodes)
                return known.is_worth_keeping(x.value)

            for node in graph.nodes:
                inputs, builder.origin = [new[value] for value in node.inputs], node.origin
                tensors = (Tensor(builder, value) for value in inputs)
                if isinstance(node.op, op_types) and (replacement := rule(node.op, is_frozen, *tensors)) is not None:
                    if not replacement.type.is_same(graph.sizes, node.output.type):
                        raise CompilerBug(f"{rule.__name__} replaced {node.output.type} by {replacement.type}")
                    new[node.output] = replacement.value
                else:
                    new.update(zip(node.outputs, _copy(builder, node, inputs, run), strict=True))
            return builder.finish(new[value] for value in graph.outputs)

        return run

    return make


def _copy(builder: Builder, node: Node, inputs: list[Value], run: Pass) -> tuple[Value, ...]:
    bodies: dict[str, Any] = {} if node.op.is_pure else {name: run(body, ()) for name, body in node.subgraphs().items()}
    return builder.copy(node, inputs, dataclasses.replace(node.op, **bodies) if bodies else None).outputs
