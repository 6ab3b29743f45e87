"""Prepares a run, written for one request, to serve many in one call and one pass over the weights.

A product with weights treats each row alike, so it can run once on all requests' rows, laid end to end. So can the
row-wise work after it, such as norms and activations. `Join` and `Split` mark where rows enter and leave that form.
For experts, the joined rows are sorted by their group.
Everything else, such as attention and writes to a cache, stays each request's own.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from fxlower import ops
from fxlower.executors.native.dialect.weights import Grouped, PrepackedMatmul, Sparse, WhereComputed
from fxlower.ir import Builder, Dim, Graph, Node, Op, Shape, Sizes, TensorType, Value, dims
from fxlower.ops import Tensor
from fxlower.ops.groups import group_of_each_row
from fxlower.passes.dead_code import without_dead_nodes
from fxlower.passes.preparation import Known
from fxlower.passes.rule import as_matrix


@dataclass(frozen=True)
class Join(Op):
    """A request's rows, as its part of a matrix that has every request's. The symbol counts the rows in that."""

    symbol: str

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        return x.with_dim(0, dims.symbol(self.symbol))


@dataclass(frozen=True)
class Split(Op):
    """A request's part of a joined matrix."""

    rows: Dim

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        return x.with_dim(0, self.rows)


def batched(graph: Graph, shared: Collection[int]) -> Graph:
    """`shared` are the inputs that are the same for every request."""
    batcher = _Batcher(graph, shared)
    for node in graph.nodes:
        batcher.add(node)
    return without_dead_nodes(batcher.builder.finish(batcher.own(value).value for value in graph.outputs))


class _Sorting(NamedTuple):
    """All requests' rows, sorted by their group. Each field has an entry for each row."""

    order: Tensor
    ranks: Tensor
    """The inverse of the order."""
    groups: Tensor
    """In sorted order."""

    @staticmethod
    def of(groups: Tensor) -> "_Sorting":
        count = groups.shape[0]
        order = groups.apply(sort := ops.Topk(0, count, largest=False))
        return _Sorting(order.reshape([count]), order.apply(sort).reshape([count]), groups.gather(0, order))


class _Batcher:
    def __init__(self, graph: Graph, shared: Collection[int]) -> None:
        self.builder = Builder(graph.sizes.child())
        self._own, self._joined = self.builder.share_inputs(graph), dict[Value, Tensor]()
        self._weights = Known(each for at, each in enumerate(graph.inputs) if at in shared and each.type.is_static)
        self._weights.extend(graph.nodes)
        self._totals: dict[Dim, str] = {}
        """The symbol for the sum of each number of rows."""
        self._sortings: dict[tuple[Value, Dim], _Sorting] = {}
        """For the ends of each request's groups, and its number of rows."""

    def own(self, value: Value) -> Tensor:
        if value not in self._own:
            self._own[value] = self._joined[value].apply(Split(_rows(value))).reshape(value.type.shape).value
        return Tensor(self.builder, self._own[value])

    def add(self, node: Node) -> None:
        self.builder.origin = node.origin
        is_eligible = node.inputs and node.outputs and all(map(_has_fixed_rows, (node.inputs[0], *node.outputs)))
        if is_eligible and node.outputs[0] not in self._weights and (results := self._for_all_requests(node)):
            self._joined.update(zip(node.outputs, results, strict=True))
        else:
            copy = self.builder.copy(node, [self.own(each).value for each in node.inputs])
            self._own.update(zip(node.outputs, copy.outputs, strict=True))

    def _join(self, value: Value) -> Tensor:
        if value not in self._joined:
            self._joined[value] = self._with_all_requests(self.own(value))
        return self._joined[value]

    def _with_all_requests(self, x: Tensor) -> Tensor:
        if (rows := _rows(x.value)) not in self._totals:
            self._totals[rows] = dims.show(self.builder.sizes.fresh())
        return x.reshape([rows, x.shape[-1]]).apply(Join(self._totals[rows]))

    def _in_groups(self, op: Grouped, x: Value, stack: Value, ends: Value) -> Tensor:
        if (key := (ends, _rows(x))) not in self._sortings:
            groups = group_of_each_row(self.own(ends), _rows(x)).unsqueeze(1)
            self._sortings[key] = _Sorting.of(self._with_all_requests(groups))
        order, ranks, groups = self._sortings[key]
        return self._join(x).take(0, order).apply(replace(op, by_rows=True), self.own(stack), groups).take(0, ranks)

    def _for_all_requests(self, node: Node) -> list[Tensor] | None:
        op, (x, *others), leading = node.op, node.inputs, node.outputs[0].type.shape[:-1]
        if isinstance(op, ops.Pointwise):
            return self._pointwise(node, leading) if not self._joined.keys().isdisjoint(node.inputs) else None
        if isinstance(op, ops.Reshape):
            return [self._joined[x]] if x in self._joined and op.shape[-1] == x.type.shape[-1] else None
        if x.type.shape[:-1] != leading:
            return None
        if isinstance(op, Sparse) and others[0] in self._weights:
            return [self._join(x).apply(op, self.own(others[0]), self._join(others[1]))]
        if isinstance(op, Grouped) and others[0] in self._weights:
            return [self._in_groups(op, x, *others)]
        if isinstance(op, WhereComputed) and x in self._joined:
            return [self._joined[x].apply(op, self._join(others[0]))]
        if isinstance(op, ops.Concat) and all(each in self._joined for each in node.inputs):
            return [ops.concat([self._joined[each] for each in node.inputs], 1)]
        if not all(each in self._weights for each in others) and not isinstance(op, ops.Matmul):
            return None
        if isinstance(op, ops.Matmul):
            matrix = as_matrix(Tensor(self.builder, x), Tensor(self.builder, others[0]))
            return (
                [self._join(x) @ self.own(matrix.value)]
                if matrix is not None and matrix.value in self._weights
                else None
            )
        is_product = isinstance(op, ops.IntMatmul) or (isinstance(op, PrepackedMatmul) and not op.of_windows)
        if is_product or isinstance(op, ops.Quantize):
            return self._join(x).apply_for_all(op, *map(self.own, others))
        on_matrix = _on_a_matrix(op, len(leading)) if x in self._joined else None
        return [self._joined[x].apply(on_matrix, *map(self.own, others))] if on_matrix else None

    def _pointwise(self, node: Node, leading: Shape) -> list[Tensor] | None:
        """Applies the op to joined rows.

        Each operand must have a row for each of the result's, or be one row of weights.
        """
        vectors = {each for each in node.inputs if each in self._weights and _rows(each) == 1}
        if not all(
            each in vectors or (_has_fixed_rows(each) and each.type.shape[:-1] == leading) for each in node.inputs
        ):
            return None
        first, *others = (
            self.own(each).reshape([1, each.type.numel]) if each in vectors else self._join(each)
            for each in node.inputs
        )
        return [first.apply(node.op, *others)]


def _on_a_matrix(op: Op, last: int) -> Op | None:
    """The same op for an operand of two axes, if it works along the last axis alone."""
    match op:
        case ops.LayerNorm() | ops.RmsNorm():
            return op
        case ops.Slice() | ops.Softmax() if op.axis == last and not op.dims():
            return replace(op, axis=1)
        case ops.Reduce() if op.axes == (last,):
            return replace(op, axes=(1,))
        case ops.Pad() if all(each == (0, 0) for each in op.widths[:-1]) and not op.dims():
            return replace(op, widths=((0, 0), op.widths[-1]))
    return None


def _rows(value: Value) -> Dim:
    return dims.product(value.type.shape[:-1])


def _has_fixed_rows(value: Value) -> bool:
    """Whether its last axis is equally long in every request."""
    return value.type.ranked and value.type.rank > 0 and isinstance(value.type.shape[-1], int)
