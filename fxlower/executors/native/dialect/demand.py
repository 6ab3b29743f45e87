"""Computes only the rows that are read. A classifier reads one token, and so needs no other in its last layer."""

from collections.abc import Sequence
from typing import NamedTuple

from fxlower import ops
from fxlower.executors.native.dialect.weights import PRODUCTS
from fxlower.ir import Dim, Graph, Node, Shape, Value, dims
from fxlower.ops import Tensor
from fxlower.passes.once import Frozen, Rebuilding

_ROW_WISE = ops.LayerNorm, ops.RmsNorm, ops.Quantize, ops.IntMatmul, ops.Int4Matmul


class _Part(NamedTuple):
    """A slice of the middle factor of an axis, whose size is before * extent * after. So it survives a reshape."""

    axis: int
    before: Dim
    extent: Dim
    after: Dim
    start: Dim
    size: int

    def shape_in(self, whole: Shape) -> Shape:
        return *whole[: self.axis], dims.product((self.before, self.size, self.after)), *whole[self.axis + 1 :]

    def of(self, x: Tensor) -> Tensor:
        factored = x.reshape((*x.shape[: self.axis], self.before, self.extent, self.after, *x.shape[self.axis + 1 :]))
        return factored.slice(self.axis + 1, self.start, self.size).reshape(self.shape_in(x.shape))


_Demand = _Part | None
"""The part of a value that is read. None stands for the whole."""


def only_rows_that_are_read(graph: Graph, frozen: Frozen) -> Graph:
    parts, demands = _demands(graph)
    if not any(isinstance(node.op, PRODUCTS) for node in parts):
        return graph
    new = Rebuilding(graph, frozen, only_rows_that_are_read)

    def operand(value: Value, part: _Demand) -> Tensor:
        return new[value] if part is None or value.node in parts else part.of(new[value])

    for node in graph.nodes:
        new.builder.origin = node.origin
        if node in parts:
            x, *others = map(operand, node.inputs, demands[node])
            op = node.op
            if isinstance(op, ops.Reshape | ops.Broadcast):
                op = type(op)(parts[node].shape_in(node.output.type.shape))
            new.new.update(zip(node.outputs, (each.value for each in x.apply_for_all(op, *others)), strict=True))
        else:
            is_done = isinstance(node.op, ops.Slice) and node.inputs[0].node in parts
            new.replace(node, new[node.inputs[0]] if is_done else None)
    return new.finish()


def _demands(graph: Graph) -> tuple[dict[Node, _Part], dict[Node, Sequence[_Demand]]]:
    """The nodes of whose results all readers want the same part, and what those nodes want of their operands."""
    wanted: dict[Node | None, set[_Demand]] = {value.node: {None} for value in graph.outputs}
    parts, demands = dict[Node, _Part](), dict[Node, Sequence[_Demand]]()
    for node in reversed(graph.nodes):
        part, *others = wanted.get(node, [None])
        needed = None if part is None or others else _of_operands(node, part)
        if part is not None and needed is not None:
            parts[node], demands[node] = part, needed
        for value, each in zip(node.inputs, needed or [_sliced(node)] * len(node.inputs), strict=True):
            wanted.setdefault(value.node, set()).add(each)
    return parts, demands


def _sliced(node: Node) -> _Demand:
    op = node.op
    if not (isinstance(op, ops.Slice) and isinstance(op.size, int) and op.step == 1):
        return None
    extent = node.inputs[0].type.shape[op.axis]
    is_known_early = dims.symbols(op.start) <= dims.symbols(extent)
    is_small = 0 < 2 * op.size <= dims.typical(extent)
    return _Part(op.axis, 1, extent, 1, op.start, op.size) if is_small and is_known_early else None


def _of_operands(node: Node, part: _Part) -> Sequence[_Demand] | None:
    """The parts of its operands that a part of a node's result needs.

    None if the node cannot compute that part alone.
    """
    op, shape = node.op, node.outputs[0].type.shape
    from_end = len(shape) - part.axis

    def aligned(value: Value) -> _Demand:
        axis = value.type.rank - from_end
        return part._replace(axis=axis) if axis >= 0 and value.type.shape[axis] != 1 else None

    only_first = [part, *[None] * (len(node.inputs) - 1)]
    match op:
        case ops.Reshape():
            source = _before_reshape(part, shape, node.inputs[0].type.shape) if node.inputs[0].type.ranked else None
            return source and [source]
        case ops.Transpose():
            return [part._replace(axis=op.permutation[part.axis])]
        case ops.Pointwise() | ops.Broadcast():
            return list(map(aligned, node.inputs))
        case ops.Matmul() if from_end > 1:
            return [aligned(node.inputs[0]), aligned(node.inputs[1]) if from_end > 2 else None]
        case ops.SparseMatmul() if from_end > 1:
            return [part, None, part]
        case ops.Attention() if part.axis == 2 and not op.causal:
            return [part, None, None, *map(aligned, node.inputs[3:])]
        case ops.Softmax() if op.axis != part.axis:
            return only_first
        case ops.Reduce() if part.axis not in op.axes:
            return only_first
    return only_first if isinstance(op, _ROW_WISE) and from_end > 1 else None


def _before_reshape(part: _Part, shape: Shape, source: Shape) -> _Demand:
    """The same elements under the source's shape, if they are a part of one axis there too."""
    if 0 in (*shape, *source):
        return None
    outer, inner = dims.product((*shape[: part.axis], part.before)), dims.product((part.after, *shape[part.axis + 1 :]))
    for axis, size in enumerate(source):
        leading, trailing = dims.product(source[:axis]), dims.product(source[axis + 1 :])
        before, after = dims.floor_div(outer, leading), dims.floor_div(inner, trailing)
        products = map(dims.product, ((before, leading), (after, trailing), (before, part.extent, after)))
        if tuple(products) == (outer, inner, size):
            return part._replace(axis=axis, before=before, after=after)
    return None
