"""Makes attention over a KV cache cost what is filled of it, and not its capacity.

Eager lets a NaN behind a mask through, so masked keys cannot simply be skipped. But a cache that starts as zeros, and
that only the graph writes, still has zeros in every row past the last one written. One more piece of state counts the
rows that may have been written. Attention then reads those, all that its mask shows, and one row of zeros, which stands
for the others when a query is not finite.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fxlower import ops
from fxlower.ir import Builder, Dim, DType, Graph, Node, TensorType, Value, dims
from fxlower.ir.interface import Argument, Interface, Role
from fxlower.ops import Tensor, Window
from fxlower.passes.columns import first_columns, largest, shown_columns
from fxlower.passes.dead_code import without_dead_nodes
from fxlower.passes.driver import Driver
from fxlower.passes.places import Places
from fxlower.runtime.artifact import WriteBack

_ROW_AXIS = 2
_GRANULE = 32
"""Rows. Most calls then have the sizes of the one before, and need no new plan of memory."""
_COUNT = TensorType(DType.I64, ())
_VIEWS = ops.Reshape, ops.Transpose, ops.Slice


class Rows(NamedTuple):
    """How a cache's memory is divided: the element at offset n is in row n // stride % capacity."""

    stride: Dim
    capacity: Dim

    def advance_by(self, stride: Dim) -> bool:
        """Whether a step of this many elements can change the row."""
        return bool(dims.mod(stride, self.stride * self.capacity) != 0)

    def start_of(self, window: Window) -> Dim:
        """How many elements the window starts after the last element before it that begins a row 0."""
        return dims.mod(window.offset, self.stride * self.capacity)


class _Cached(NamedTuple):
    """Keys or values that are a piece of state, perhaps viewed and cast."""

    argument: int
    rows: Rows
    source: Value
    """The last value on the way that lies in the state's memory."""
    steps: list[ops.Reshape | ops.Transpose | ops.Slice | ops.Cast]
    """The ops from the source to the attention."""


class Skipping(NamedTuple):
    graph: Graph
    interface: Interface
    rows: dict[int, Rows]
    """The rows, for each argument that is a cache."""


def skipping_unfilled_rows(graph: Graph, interface: Interface, zeroed: Collection[int], name: str) -> Skipping | None:
    """`zeroed` are the arguments that start as zeros. The count is a new last piece of state, which starts as 0 too.

    Rows are also counted along an axis whose size a session chooses, so that a copy of the session can leave them out.
    """
    caches = _Caches(graph, interface, zeroed)
    attentions = dict(caches.attentions())
    read = dict.fromkeys((each.argument, each.rows) for pair in attentions.values() for each in pair)
    for at in sorted(caches.writes.keys() - {at for at, _ in read}):
        shape = graph.inputs[interface.input_positions.index(at)].type.shape
        axes = (axis for axis, dim in enumerate(shape) if not isinstance(dim, int))
        if (axis := next(axes, None)) is not None:
            read[at, Rows(dims.product(shape[axis + 1 :]), shape[axis])] = None
    if not read:
        return None
    place = interface.positions(Role.STATE)[-1] + 1
    rewriter = _Rewriter(graph, sum(at < place for at in interface.input_positions))
    filled = rewriter.filled_rows([(*write, rows) for at, rows in read for write in caches.writes[at]])
    limits = {mask: rewriter.limit(filled, mask) for mask in dict.fromkeys(node.inputs[3] for node in attentions)}
    for node in graph.nodes:
        if node in attentions:
            rewriter.attend(node, attentions[node], limits[node.inputs[3]])
        else:
            rewriter.copy(node)
    rewritten = rewriter.builder.finish([*(rewriter.new[each] for each in graph.outputs), filled.value])
    count = Argument(name, _COUNT, is_dense=True, role=Role.STATE)
    interface = dataclasses.replace(
        interface,
        arguments=[*interface.arguments[:place], count, *interface.arguments[place:]],
        write_backs=[*interface.write_backs, WriteBack(place, len(graph.outputs))],
    )
    return Skipping(Driver(fuel=0).run(without_dead_nodes(rewritten)), interface, dict(list(read)))


class _Caches:
    """The pieces of state that start as zeros, and whose writes' places are known before any attention has run."""

    def __init__(self, graph: Graph, interface: Interface, zeroed: Collection[int]) -> None:
        inputs = dict(zip(interface.input_positions, graph.inputs, strict=False))
        self._graph, self._places = graph, Places(graph, {inputs[at] for at in zeroed})
        self._late, self._early_nodes = set[Value](), set[Node]()
        for node in graph.nodes:
            if isinstance(node.op, ops.HostOp) and node.op.binds:
                break
            self._early_nodes.add(node)
            if isinstance(node.op, ops.Attention | ops.HostOp) or not self._late.isdisjoint(node.inputs):
                self._late.update(node.outputs)
        self.writes: dict[int, list[tuple[Node, Window]]] = {}
        self._arguments: dict[Value, int] = {}
        for at, output, _ in interface.write_backs:
            final = self._places[graph.outputs[output]]
            *versions, first = self._places.history(final.version)
            writes = [each.node for each in versions if each.node]
            is_whole = final.window == Window.whole(first.type.shape)
            if at in zeroed and first is inputs[at] and is_whole and all(map(self._is_known_early, writes)):
                self.writes[at] = [(node, self._places.writes[node].window) for node in writes]
                self._arguments.update(dict.fromkeys([first, *versions], at))

    def _is_known_early(self, write: Node) -> bool:
        has_late_indices = isinstance(write.op, ops.Scatter) and write.inputs[1] in self._late
        return write in self._early_nodes and not has_late_indices and bool(self._places.writes[write].window.by_axis())

    def attentions(self) -> Iterator[tuple[Node, tuple[_Cached, _Cached]]]:
        for node in self._graph.nodes:
            if isinstance(node.op, ops.Attention) and len(node.inputs) == 4 and node in self._early_nodes:
                _, k, v, mask = node.inputs
                keys, values = self._cached(k), self._cached(v)
                if keys and values and mask not in self._late and mask.type.shape[3] == k.type.shape[_ROW_AXIS]:
                    yield node, (keys, values)

    def _cached(self, value: Value) -> _Cached | None:
        steps: list[ops.Reshape | ops.Transpose | ops.Slice | ops.Cast] = []
        while self._places[value].version not in self._arguments:
            if not (value.node and isinstance(value.node.op, (*_VIEWS, ops.Cast))):
                return None
            steps.insert(0, value.node.op)
            value = value.node.inputs[0]
        window: Window | None = self._places[value].window
        for step in steps:
            window = window if window is None or isinstance(step, ops.Cast) else window.after(step, self._graph.sizes)
        rows = self._rows_of(window) if window else None
        return rows and _Cached(self._arguments[self._places[value].version], rows, value, steps)

    def _rows_of(self, window: Window) -> Rows | None:
        """The rows by which all of each key lies in the row that has its number."""
        if not (axes := window.by_axis()) or len(axes[_ROW_AXIS]) != 1:
            return None
        ((capacity, stride),) = axes.pop(_ROW_AXIS)
        rows = Rows(stride, capacity)
        reach = sum((extent - 1) * step for axis in axes for extent, step in axis if rows.advance_by(step))
        return rows if self._graph.sizes.is_at_least(stride - 1, rows.start_of(window) + reach) else None


class _Rewriter:
    def __init__(self, graph: Graph, count_position: int) -> None:
        self.builder, self._nodes = Builder(graph.sizes.child()), graph.nodes
        self.builder.sizes.checks += graph.sizes.checks
        self.new = {value: self.builder.input(value.type, value.name) for value in graph.inputs}
        self._count = Value(_COUNT, name="filled rows")
        self.builder.inputs.insert(count_position, self._count)
        self._copied: set[Node] = set()

    def copy(self, node: Node) -> None:
        if node not in self._copied:
            self._copied.add(node)
            self.builder.copy_all([node], self.new)

    def _tensor(self, old: Value) -> Tensor:
        return Tensor(self.builder, self.new[old])

    def _copy_ahead(self, values: Sequence[Value]) -> None:
        """Computes them now, ahead of their turn."""
        wanted, nodes = set(values), []
        for node in reversed(self._nodes):
            if not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(node.inputs)
        for node in reversed(nodes):
            self.copy(node)

    def filled_rows(self, writes: Sequence[tuple[Node, Window, Rows]]) -> Tensor:
        self._copy_ahead([node.inputs[1] for node, *_ in writes if isinstance(node.op, ops.Scatter)])
        filled = Tensor(self.builder, self._count)
        for reach in dict.fromkeys(_Reach.of(*each) for each in writes):
            filled = filled.map("maximum", self._rows_reached(reach))
        return filled

    def _rows_reached(self, reach: "_Reach") -> Tensor:
        """A write that runs past the last row, into the next head or batch, counts as filling all."""
        farthest = ops.scalar(self.builder, reach.fixed, DType.I64)
        if reach.indices is not None:
            extent = dims.product(extent for extent, _ in reach.scattered)
            rest = self._tensor(reach.indices).map("minimum", extent - 1).map("maximum", 0)
            for extent, stride in reversed(reach.scattered):
                if reach.rows.advance_by(stride):
                    farthest += rest.map("rem", extent) * stride
                rest /= extent
        return largest(farthest).map("maximum", 0) / reach.rows.stride + 1

    def limit(self, filled: Tensor, mask: Value) -> Dim:
        self._copy_ahead([mask])
        rows = (shown_columns(self._tensor(mask)).map("maximum", filled) | _GRANULE - 1) + 1
        limit = self.builder.sizes.fresh()
        self.builder.add(ops.Item(dims.show(limit)), rows.map("minimum", mask.type.shape[3]).value)
        return limit

    def attend(self, node: Node, operands: Sequence[_Cached], limit: Dim) -> None:
        self.builder.origin = node.origin
        seen = [self._first_rows(each, limit) for each in operands]
        q, mask = self._tensor(node.inputs[0]), first_columns(self._tensor(node.inputs[3]), limit)
        self.new[node.output] = q.apply(node.op, *seen, mask).value

    def _first_rows(self, cached: _Cached, count: Dim) -> Tensor:
        """The casts come last, so that they meet only those rows."""
        views, casts = ([each for each in cached.steps if isinstance(each, kind)] for kind in (_VIEWS, ops.Cast))
        rows = functools.reduce(Tensor.apply, views, self._tensor(cached.source)).slice(_ROW_AXIS, 0, count)
        return functools.reduce(Tensor.apply, casts, rows)


class _Reach(NamedTuple):
    """How far from the start of row 0 a write can be. Most layers' writes have the same."""

    rows: Rows
    fixed: Dim
    indices: Value | None
    scattered: tuple[tuple[Dim, Dim], ...]
    """The stretches that a scatter's indices step through."""

    @staticmethod
    def of(write: Node, window: Window, rows: Rows) -> "_Reach":
        axes, indices, scattered = window.by_axis() or [], None, []
        if isinstance(write.op, ops.Scatter):
            indices, scattered = write.inputs[1], axes.pop(write.op.axis)
        reach = sum((extent - 1) * stride for axis in axes for extent, stride in axis if rows.advance_by(stride))
        return _Reach(rows, dims.normal(rows.start_of(window) + reach), indices, tuple(scattered))
