"""Evaluates what depends on frozen weights alone, one weight at a time."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto

import numpy as np

from fxlower import ops
from fxlower.ir import Array, Builder, Graph, Node, Value
from fxlower.passes.dead_code import without_dead_nodes
from fxlower.passes.folding import MOST_ELEMENTS

Evaluate = Callable[..., Sequence[Array]]
"""Takes an op and its operands."""


class Keep(Enum):
    """What becomes of a weight that is used as it is."""

    IN_PLACE = auto()
    """It stays an input."""
    COPY = auto()
    """Executors read a constant copy. PyTorch still gets the input."""
    BORROW = auto()
    """Everything reads a constant, which shares the weight's memory."""


def prepare(graph: Graph, weights: Mapping[int, Array], keep: Keep, evaluate: Evaluate = ops.run) -> Graph:
    """`weights` are the values of some inputs, by position. They are the caller's, and may change later."""
    if not (weights or any(node.op.is_preparation for node in graph.nodes)):
        return graph
    given = {graph.inputs[at]: array for at, array in weights.items()}
    known = set(given)
    extend_known(known, graph.nodes)
    users = graph.users()
    readers = {value: [node for node in users[value] if known.isdisjoint(node.outputs)] for value in known}
    if keep is not Keep.BORROW:
        readers = {value: [node for node in nodes if value.node or node.op.is_pure] for value, nodes in readers.items()}
    returned = {value for value in graph.outputs if value in known and (value.node or keep is Keep.BORROW)}
    wanted = {value for value in known if readers[value] or value in returned}

    constants = _Evaluation(given, keep, evaluate).run(
        [node for node in graph.nodes if known.issuperset(node.outputs) and node.outputs], wanted
    )
    builder = Builder(graph.sizes)
    new = {value: builder.input(value.type, value.name) for value in graph.inputs}
    made = {value: builder.add(ops.Constant(array)).output for value, array in constants.items()}
    for node in graph.nodes:
        inputs = (made[value] if value in made and node in readers[value] else new[value] for value in node.inputs)
        copy = Node(node.op, tuple(inputs), (), node.origin)
        copy.outputs = tuple(Value(value.type, copy) for value in node.outputs)
        new.update(zip(node.outputs, copy.outputs, strict=True))
        builder.nodes.append(copy)
    outputs = (made[value] if value in made and value in returned else new[value] for value in graph.outputs)
    return without_dead_nodes(builder.finish(outputs))


def extend_known(known: set[Value], nodes: Sequence[Node]) -> None:
    """Add the results that `prepare` would compute from the known values."""
    for node in nodes:
        if known.issuperset(node.inputs) and _is_worth_evaluating(node):
            known.update(node.outputs)


def _is_worth_evaluating(node: Node) -> bool:
    """A result that is larger than its operands is cheaper to compute than to keep and read."""
    if not (node.op.is_pure and node.outputs) or node.op.dims() or isinstance(node.op, ops.Broadcast):
        return False
    if not all(value.type.is_static and value.type.ranked for value in node.outputs):
        return False
    largest = max((_bytes(value) for value in node.inputs), default=0)
    is_small = all(value.type.numel <= MOST_ELEMENTS or _bytes(value) <= largest for value in node.outputs)
    return is_small or node.op.is_preparation or isinstance(node.op, ops.Constant)


def _bytes(value: Value) -> int:
    return int(value.type.numel * value.type.dtype.itemsize)


class _Evaluation:
    def __init__(self, given: Mapping[Value, Array], keep: Keep, evaluate: Evaluate) -> None:
        self._given, self._keep, self._evaluate = given, keep, evaluate
        self._copy_of: Callable[[Value], Array] = functools.cache(lambda value: owned(given[value]))

    def run(self, nodes: Sequence[Node], wanted: set[Value]) -> dict[Value, Array]:
        """Each intermediate result goes as soon as its last reader has run."""
        arrays, found = dict(self._given), dict[Value, Array]()
        unread = collections.Counter(value for node in nodes for value in node.inputs)
        for node in nodes:
            arrays.update(
                zip(node.outputs, self._evaluate(node.op, *(arrays[value] for value in node.inputs)), strict=True)
            )
            if not isinstance(node.op, ops.Constant):
                found.update((value, arrays[value]) for value in node.outputs if value in wanted)
            unread.subtract(node.inputs)
            for value in (*node.inputs, *node.outputs):
                if not unread[value]:
                    arrays.pop(value, None)
        found |= {value: array for value, array in self._given.items() if value in wanted}
        settled = {value: self._settled(value, array) for value, array in found.items()}
        return {value: array for value, array in settled.items() if array is not None}

    def _settled(self, value: Value, array: Array) -> Array | None:
        """A value that is a view of a weight must not be left to change with it."""
        chain = [value]
        while chain[-1].node and chain[-1].node.inputs:
            chain.append(chain[-1].node.inputs[0])
        weight = self._given.get(chain[-1])
        if weight is None or self._keep is Keep.BORROW or not np.may_share_memory(array, weight):
            return array
        if self._keep is Keep.IN_PLACE and weight.flags.c_contiguous:
            return None
        array = self._copy_of(chain.pop())
        for view in reversed(chain):
            assert view.node is not None
            (array,) = ops.run(view.node.op, array)
        return array


def owned(array: Array) -> Array:
    return np.array(array, order="C")
