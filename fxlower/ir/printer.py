"""The text form of a graph."""

import itertools
from collections.abc import Iterator

import numpy as np

from fxlower.ir import dims
from fxlower.ir.graph import Graph, Node, Value
from fxlower.ir.types import TensorType

_MOST_ELEMENTS_SHOWN = 8


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, "graph", itertools.count()))


def _lines(graph: Graph, title: str, numbers: Iterator[int]) -> Iterator[str]:
    names: dict[Value, str] = {}

    def define(value: Value) -> str:
        names[value] = f"%{value.name or next(numbers)}"
        return f"{names[value]}: {value.type.spelled()}"

    yield f"{title}({', '.join(map(define, graph.inputs))}):"
    yield from (f"  require {check}" for check in graph.sizes.checks)
    for node in graph.nodes:
        call = f"{node.op.name}({', '.join([*(names[value] for value in node.inputs), *format_attributes(node)])})"
        yield f"  {', '.join(map(define, node.outputs))} = {call}" if node.outputs else f"  {call}"
        for name, subgraph in node.subgraphs().items():
            yield from (f"    {line}" for line in _lines(subgraph, name, numbers))
    yield f"  return {', '.join(names[value] for value in graph.outputs)}".rstrip()


def format_attributes(node: Node) -> list[str]:
    """Leaves out what the op's name and result types already say."""
    shown = {name: value for name, value in node.op.attributes().items() if name not in node.op.unprinted}
    return [f"{name}={_format(value)}" for name, value in shown.items() if not isinstance(value, Graph)]


def _format(attribute: object) -> str:
    match attribute:
        case tuple():
            return f"[{','.join(map(_format, attribute))}]"
        case np.ndarray() if attribute.size > _MOST_ELEMENTS_SHOWN:
            return "..."
        case np.ndarray():
            return _format(tuple(attribute.reshape(-1))) if attribute.ndim else str(attribute)
        case TensorType():
            return attribute.spelled()
        case type():
            return attribute.__name__
        case str():
            return attribute if attribute.isidentifier() else repr(attribute)
    return dims.show(attribute) if dims.is_dim(attribute) else str(attribute)
