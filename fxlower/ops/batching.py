"""Runs a graph for each entry of a batch at once, as `vmap` does."""

import dataclasses
from collections.abc import Sequence

from fxlower.ir import Builder, Graph, Node, dims
from fxlower.ops.casts import Check, TensorStaticInfoCast
from fxlower.ops.composites import Softmax
from fxlower.ops.elementwise import Pointwise, broadcast_shapes
from fxlower.ops.heavy import Matmul
from fxlower.ops.indexing import Take
from fxlower.ops.movement import Broadcast, Concat, Reshape, Slice, Transpose
from fxlower.ops.reduction import ArgReduce, Reduce, Scan, Topk
from fxlower.ops.tensor import Tensor, concat, iota


class CannotBatch(Exception):
    """The graph has an op that has no rule here. The message is its name."""


def batched(builder: Builder, graph: Graph, operands: Sequence[Tensor], depth: int) -> list[Tensor]:
    """The graph's outputs. Each of those and of the operands has `depth` more leading axes, which broadcast."""
    values = dict(zip(graph.inputs, operands, strict=True))
    for node in graph.nodes:
        results = _batched_node(builder, node, [values[each] for each in node.inputs], depth)
        values.update(zip(node.outputs, results, strict=True))
    return [values[each] for each in graph.outputs]


def shared(x: Tensor, depth: int) -> Tensor:
    """An operand that is the same for all of a batch."""
    return x.reshape((*[1] * depth, *x.shape))


def _batched_node(builder: Builder, node: Node, operands: Sequence[Tensor], depth: int) -> list[Tensor]:
    op, batch = node.op, broadcast_shapes(builder.sizes, (1,) * depth, *(x.shape[:depth] for x in operands))
    if isinstance(op, Check):
        return operands[0].apply_for_all(op)
    if not op.is_pure:
        raise CannotBatch(op.name)
    if all(size == 1 for size in batch):
        results = builder.add(op, *(x.reshape(x.shape[depth:]).value for x in operands)).outputs
        return [shared(Tensor(builder, each), depth) for each in results]
    x, shape = operands[0], node.outputs[0].type.shape

    def aligned(x: Tensor) -> Tensor:
        return x.reshape((*x.shape[:depth], *[1] * (depth + len(shape) - x.rank), *x.shape[depth:]))

    match op:
        case Pointwise() | Matmul():
            return [aligned(x).apply(op, *map(aligned, operands[1:]))]
        case Reshape() | TensorStaticInfoCast():
            return [x.reshape((*batch, *shape))]
        case Broadcast():
            return [aligned(x).broadcast((*batch, *shape))]
        case Transpose():
            return [x.transpose((*range(depth), *(depth + axis for axis in op.permutation)))]
        case Reduce():
            return [x.reduce(op.kind, (depth + axis for axis in op.axes))]
        case Slice() | Softmax() | ArgReduce() | Scan() | Topk():
            return [x.apply(dataclasses.replace(op, axis=depth + op.axis))]
        case Concat():
            return [concat([each.broadcast((*batch, *each.shape[depth:])) for each in operands], depth + op.axis)]
        case Take():
            return [_take(x, op.axis, operands[1], depth)]
    raise CannotBatch(op.name)


def _take(x: Tensor, axis: int, indices: Tensor, depth: int) -> Tensor:
    """Takes from one table of all the batch's slices, so that `x` is never stretched to the indices' batch."""
    x = x.move_axis(depth + axis, depth)
    batch, (size, *rest), rank = x.shape[:depth], x.shape[depth:], indices.rank
    rows, count = indices, dims.product(batch)
    if count != 1:
        firsts = (iota(x.builder, count) * size).reshape((*batch, *[1] * (rank - depth)))
        rows = firsts + indices.map("minimum", size - 1).map("maximum", 0)
    taken = x.reshape((count * size, *rest)).take(0, rows)
    before, after = range(rank, rank + axis), range(rank + axis, taken.rank)
    return taken.transpose((*range(depth), *before, *range(depth, rank), *after))
