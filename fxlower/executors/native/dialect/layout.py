"""Gives convolutions and pools the layout that `regions` chose, and carries it through the ops between them.

Those ops are applied to the permuted tensors, so a value is transposed only where an op needs its own order of axes.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fxlower import ops
from fxlower.executors.native.dialect.channels_last import FEWEST_CHANNELS, Lowering
from fxlower.executors.native.dialect.regions import ANY_LAYOUT, channels_last_methods
from fxlower.executors.native.dialect.weights import Format
from fxlower.ir import DType, Graph, Node, Shape, Value, dims
from fxlower.ops import Tensor
from fxlower.passes.once import Frozen, Pass, Rebuilding
from fxlower.passes.rule import made_by

Order = tuple[int, ...]
"""A value's axes, from the outermost in memory to the innermost."""


class _Permuted(NamedTuple):
    stored: Tensor
    order: Order

    def restored(self) -> Tensor:
        return self.stored.transpose(map(self.order.index, range(len(self.order))))


def choosing_layouts(format_of: Callable[[DType], Format]) -> Pass:
    def run(graph: Graph, frozen: Frozen) -> Graph:
        methods = channels_last_methods(graph)
        if not (methods or any(_is_channels_last_input(node) or not node.op.is_pure for node in graph.nodes)):
            return graph
        new, orders = Rebuilding(graph, frozen, run), dict[Value, Order]()
        lower = Lowering(format_of, new.is_frozen)
        for node in graph.nodes:
            new.builder.origin, operands, result = node.origin, [new[value] for value in node.inputs], None
            if node in methods:
                order = _channels_last(operands[0].rank)
                stored = lower(node, methods[node], _in_order(operands[0], order), *operands[1:])
                result = None if stored is None else _Permuted(stored, order)
            elif isinstance(node.op, ANY_LAYOUT) and (leader := _leader(node, orders)):
                result = _carried(node, orders[leader], operands)
            elif isinstance(node.op, ops.Transpose) and node.inputs[0] in orders:
                new.replace(node, _in_order(operands[0], node.op.permutation))
                continue
            elif _is_channels_last_input(node):
                orders[node.output] = _channels_last(node.output.type.rank)
            new.replace(node, None if result is None else result.restored())
            if result is not None and list(result.order) != sorted(result.order):
                orders[node.output] = result.order
        return new.finish()

    return run


def _channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def _is_channels_last_input(node: Node) -> bool:
    if not isinstance(node.op, ops.Transpose) or (rank := len(node.op.permutation)) < 4:
        return False
    source = node.inputs[0]
    is_given = source.node is None or isinstance(source.node.op, ops.TorchCall)
    has_channels = dims.typical(source.type.shape[-1]) >= FEWEST_CHANNELS
    return is_given and has_channels and node.op.permutation == (0, rank - 1, *range(1, rank - 1))


def _in_order(x: Tensor, order: Order) -> Tensor:
    x = x.reshape((1,) * (len(order) - x.rank) + x.shape) if x.rank else x
    if inner := made_by(x, ops.Transpose):
        return inner[1][0].transpose(inner[0].permutation[axis] for axis in order)
    return x.transpose(order) if x.rank else x


def _leader(node: Node, orders: dict[Value, Order]) -> Value | None:
    """The operand whose order the result takes."""
    candidates: Sequence[Value] = node.inputs if isinstance(node.op, ops.Concat) else node.inputs[:1]
    if isinstance(node.op, ops.Pointwise):
        candidates = [each for each in node.inputs if each.type.shape == node.output.type.shape]
    return next((each for each in candidates if each in orders), None)


def _carried(node: Node, order: Order, operands: list[Tensor]) -> _Permuted | None:
    op, x, shape = node.op, _in_order(operands[0], order), node.output.type.shape
    match op:
        case ops.Reshape():
            regrouped = _regrouped(order, operands[0].shape, shape)
            return None if regrouped is None else _Permuted(x.reshape(shape[axis] for axis in regrouped), regrouped)
        case ops.Broadcast():
            return _Permuted(x.broadcast(shape[axis] for axis in order), order) if len(shape) == x.rank else None
        case ops.Take(axis):
            count = operands[1].rank
            spans = {each: [each + (count - 1) * (each > axis)] for each in order} | {axis: range(axis, axis + count)}
            taken = tuple(each for old in order for each in spans[old])
            return _Permuted(x.take(order.index(axis), operands[1]), taken)
        case ops.Pad(widths):
            return _Permuted(x.pad((widths[axis] for axis in order), operands[1]), order)
        case ops.Reduce(kind, axes):
            return _Permuted(x.reduce(kind, map(order.index, axes)), order)
        case ops.Slice() | ops.Concat() | ops.Gather() | ops.ArgReduce():
            op = replace(op, axis=order.index(op.axis))
    return _Permuted(x.apply(op, *(_in_order(each, order) for each in operands[1:])), order)


def _regrouped(order: Order, old: Shape, new: Shape) -> Order | None:
    """The order after a reshape, unless that merges axes which are apart in memory."""
    if 0 in old or not new:
        return None
    # Each group is some old axes, and the new ones that hold the same elements.
    ends = {dims.product(new[:end]): end for end in range(1, len(new) + 1)}
    cuts = [(end, ends[size]) for end in range(1, len(old) + 1) if (size := dims.product(old[:end])) in ends]
    if cuts[-1:] != [(len(old), len(new))]:
        return None
    long_axes, groups = [axis for axis in order if old[axis] != 1], {}
    for (start, new_start), (stop, new_stop) in itertools.pairwise([(0, 0), *cuts]):
        axes = [axis for axis in range(start, stop) if old[axis] != 1] or [start]
        if len(axes) > 1 and long_axes[long_axes.index(axes[0]) :][: len(axes)] != axes:
            return None
        groups[axes[0]] = range(new_start, new_stop)
    return tuple(each for axis in order for each in groups.get(axis, ()))
