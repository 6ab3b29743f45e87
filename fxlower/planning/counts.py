"""Which `nonzero`s an executor may perform in the middle of a run, with no return to the runtime."""

from collections.abc import Iterable, Iterator

import sympy

from fxlower import ops
from fxlower.executors.protocol import Executor
from fxlower.ir import Dim, Graph, Node, Sizes, Value, dims


def countable(graph: Graph, executor: Executor) -> set[str]:
    """The counts that the runtime need not check, and for which it is enough to have room for a larger one."""
    counts = {node.op.symbol for node in graph.nodes if isinstance(node.op, ops.Nonzero) and executor.supports(node)}
    if not counts:
        return counts
    checked = dims.symbols(*(side for check in graph.sizes.checks for side in (check.left, check.right)))
    mentioned = {dim for node in graph.walk() for dim in _dims_of(node, node.outputs)}
    return counts - checked - {name for dim in mentioned for name in _may_shrink_with(dim, graph.sizes)}


def deciding_layout(values: Iterable[Value]) -> frozenset[str]:
    """The symbols that the runtime must know to allocate these results."""
    return dims.symbols(*(dim for value in values if value.node for dim in _dims_of(value.node, [value])))


def _dims_of(node: Node, results: Iterable[Value]) -> list[Dim]:
    return [*node.op.dims(), *(dim for value in results for dim in value.type.shape)]


def _may_shrink_with(dim: Dim, sizes: Sizes) -> Iterator[str]:
    """The symbols of each term that is not a product of numbers and symbols that are at least 0."""
    for term, times in dims.terms(dim).items():
        names = dims.symbols(term)
        if times < 0 or sympy.sympify(term).has(dims.Atom) or any(sizes.range(dims.symbol(x)).low < 0 for x in names):
            yield from names
