"""Each core op's element, as an expression of its operands' elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce, singledispatch

import numpy as np

from fxlower import ops
from fxlower.executors.native import dialect
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.elements import (
    Apply,
    CachedRow,
    Expr,
    Fold,
    Guard,
    Position,
    Read,
    Within,
    bounded,
    literal,
)
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Lookup, Point
from fxlower.ir import Dim, DType, Op, dims
from fxlower.ops.heavy import Windowed
from fxlower.ops.reduction import Reducer

_MOST_UNROLLED_TAPS = 9


@dataclass(frozen=True)
class Indexable:
    """A value of the graph, as definitions see it."""

    number: int
    dtype: DType
    shape: Point

    @property
    def numel(self) -> Index:
        return ix.product(self.shape)

    def __getitem__(self, point: Sequence[Index]) -> Expr:
        """The point broadcasts: it may have extra leading axes, and any index along an axis of size 1."""
        if ZERO in self.shape:
            return literal(0, self.dtype)
        aligned = zip(point[len(point) - len(self.shape) :], self.shape, strict=True)
        return Read(self.number, self.dtype, tuple(ZERO if extent == ONE else index for index, extent in aligned))


def replaced(point: Point, axis: int, *indices: Index) -> Point:
    return (*point[:axis], *indices, *point[axis + 1 :])


@singledispatch
def define(op: Op, out: Indexable, point: Point, *operands: Indexable) -> Expr:
    """The element of `out` at `point`."""
    raise NotImplementedError(f"{op.name} has no native definition")


def is_defined(op: Op) -> bool:
    return type(op) in define.registry


@define.register
def _(op: dialect.Join | dialect.Split, out: Indexable, point: Point, x: Indexable) -> Expr:
    return x[point]


@define.register
def _(op: dialect.WhereComputed, out: Indexable, point: Point, sums: Indexable, scales: Indexable) -> Expr:
    row = scales[point].map("eq", 0).where(literal(0, DType.I64), Position(point[0]))
    return sums[Lookup(row, sums.shape[0]).index, point[1]]


@define.register
def _(op: ops.Iota, out: Indexable, point: Point) -> Expr:
    return Position(point[0])


@define.register
def _(op: ops.DimValue, out: Indexable, point: Point) -> Expr:
    return position_of(op.dim)


def position_of(dim: Dim) -> Expr:
    """A dim of either sign, although kernels get only magnitudes."""
    return Position(ix.size(dims.maximum(dim, 0)) - ix.size(dims.maximum(-dim, 0)))


@define.register
def _(op: ops.Cast, out: Indexable, point: Point, x: Indexable) -> Expr:
    return x[point].cast(op.dtype)


@define.register
def _(op: ops.Bitcast, out: Indexable, point: Point, x: Indexable) -> Expr:
    return Apply("bitcast", op.dtype, [x[point]])


@define.register
def _(op: ops.Elementwise, out: Indexable, point: Point, x: Indexable, *others: Indexable) -> Expr:
    return x[point].map(op.function, *(other[point] for other in others))


@define.register
def _(op: ops.Where, out: Indexable, point: Point, condition: Indexable, then: Indexable, otherwise: Indexable) -> Expr:
    return condition[point].where(then[point], otherwise[point])


@define.register
def _(op: ops.Sigmoid, out: Indexable, point: Point, x: Indexable) -> Expr:
    return literal(1, x.dtype) / (x[point].map("neg").map("exp") + 1)


@define.register
def _(op: ops.Gelu, out: Indexable, point: Point, operand: Indexable) -> Expr:
    x = operand[point]
    if not op.approximate:
        return x.map("gelu")
    scale = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)).
    return x / ((x * (x * x).map("fma", scale * 0.044715, scale)).map("exp") + 1)


@define.register
def _(op: ops.Reshape, out: Indexable, point: Point, x: Indexable) -> Expr:
    return x[ix.reshape(point, out.shape, x.shape)]


@define.register
def _(op: ops.Transpose, out: Indexable, point: Point, x: Indexable) -> Expr:
    return x[[point[op.permutation.index(axis)] for axis in range(len(point))]]


@define.register
def _(op: ops.Broadcast, out: Indexable, point: Point, x: Indexable) -> Expr:
    return x[point]


@define.register
def _(op: ops.Slice, out: Indexable, point: Point, x: Indexable) -> Expr:
    return x[replaced(point, op.axis, ix.size(op.start) + point[op.axis] * op.step)]


@define.register
def _(op: ops.Concat, out: Indexable, point: Point, *parts: Indexable) -> Expr:
    def search(among: Sequence[Indexable], index: Index) -> Expr:
        if len(among) == 1:
            return among[0][replaced(point, op.axis, index)]
        left, right = among[: len(among) // 2], among[len(among) // 2 :]
        length = ix.total(part.shape[op.axis] for part in left)
        return Guard(Within(index, length), search(left, index), search(right, index - length))

    return search(parts, point[op.axis])


@define.register
def _(op: ops.Pad, out: Indexable, point: Point, x: Indexable, fill: Indexable) -> Expr:
    inner = tuple(index - ix.size(before) for index, (before, _) in zip(point, op.widths, strict=True))
    padded = [axis for axis, widths in enumerate(op.widths) if widths != (0, 0)]
    return bounded([inner[axis] for axis in padded], [x.shape[axis] for axis in padded], x[inner], fill[()])


def _look_up(x: Indexable, axis: int, index: Expr, before: Point, after: Point) -> Expr:
    extent = x.shape[axis]
    return bounded([ZERO], [extent], x[(*before, Lookup(index, extent).index, *after)], literal(0, x.dtype))


@define.register
def _(op: ops.Take, out: Indexable, point: Point, x: Indexable, indices: Indexable) -> Expr:
    end = op.axis + len(indices.shape)
    return _look_up(x, op.axis, indices[point[op.axis : end]], point[: op.axis], point[end:])


@define.register
def _(op: ops.Gather, out: Indexable, point: Point, x: Indexable, indices: Indexable) -> Expr:
    return _look_up(x, op.axis, indices[point], point[: op.axis], point[op.axis + 1 :])


def fold(kind: Reducer, name: str, shape: Point, element: Callable[[Point], Expr]) -> Fold:
    """Reduce over all points of a shape. The loop starts flat, and is split only where the element needs it."""
    var, offset = ix.variable(name, ix.product(shape))
    return Fold(kind, [var], element(ix.unflatten(offset, shape)))


@define.register
def _(op: ops.Reduce, out: Indexable, point: Point, x: Indexable) -> Expr:
    def element(inner: Point) -> Expr:
        reduced = dict(zip(op.axes, inner, strict=True))
        return x[[reduced.get(axis, index) for axis, index in enumerate(point)]]

    return fold(op.kind, "k", tuple(x.shape[axis] for axis in op.axes), element)


@define.register
def _(op: ops.ArgReduce, out: Indexable, point: Point, x: Indexable) -> Expr:
    extent = x.shape[op.axis]
    extreme = fold(op.kind, "k", (extent,), lambda k: x[replaced(point, op.axis, *k)])

    def candidate(k: Point) -> Expr:
        element = x[replaced(point, op.axis, *k)]
        wins = element.map("eq", extreme).map("or", element.map("eq", element).map("not"))
        return wins.where(Position(*k), Position(extent))

    return fold("min", "l", (extent,), candidate).map("minimum", Position(extent))


def _row(x: Indexable, point: Point) -> CachedRow:
    var, index = ix.variable("r", x.shape[-1])
    return CachedRow(var, x[(*point[:-1], index)])


def _mean(row: CachedRow, name: str, function: Callable[[Expr], Expr]) -> Expr:
    total = fold("sum", name, (row.axis.extent,), lambda k: function(row[k[0]]))
    return total / Position(row.axis.extent).cast(total.dtype)


def _inverse_root(x: Expr) -> Expr:
    return literal(1, x.dtype) / x.map("sqrt")


@define.register
def _(op: ops.Softmax, out: Indexable, point: Point, x: Indexable) -> Expr:
    row, (var, index) = _row(x, point), ix.variable("s", x.shape[-1])
    peak = fold("max", "k", x.shape[-1:], lambda k: row[k[0]])
    weights = CachedRow(var, (row[index] - peak).map("exp"))
    return weights[point[-1]] * (literal(1, x.dtype) / fold("sum", "l", x.shape[-1:], lambda k: weights[k[0]]))


@define.register
def _(op: ops.LayerNorm, out: Indexable, point: Point, x: Indexable, weight: Indexable, bias: Indexable) -> Expr:
    """The mean is `ops.composites.pivoted_mean`. Any row with an infinity gives NaN, whatever its pivot."""
    row = _row(x, point)
    first, middle = row[ZERO], row[ix.size(dims.floor_div(x.shape[-1].as_dim(), 2))]
    pivot = first.map("eq", middle).where(first, literal(0, x.dtype))
    mean = pivot + _mean(row, "k", lambda element: element - pivot)
    squares = fold("sum", "l", x.shape[-1:], lambda k: (row[k[0]] - mean) * (row[k[0]] - mean))
    share = literal(1, x.dtype) / Position(x.shape[-1]).cast(x.dtype)  # A row's steps wait on each other: save one.
    scale = _inverse_root(squares.map("fma", share, op.eps))
    return ((row[point[-1]] - mean) * scale).map("fma", weight[point], bias[point])


@define.register
def _(op: ops.RmsNorm, out: Indexable, point: Point, x: Indexable) -> Expr:
    row = _row(x, point)
    return row[point[-1]] * _inverse_root(_mean(row, "k", lambda element: element * element) + op.eps)


def window_source(op: Windowed, place: Point, tap: Point) -> Point:
    """Where a tap of the window at a place of the result lies in the input, along the first few axes."""
    steps = zip(place, tap, op.strides, op.dilations, op.padding, strict=False)
    return tuple(index * stride + offset * dilation - before for index, offset, stride, dilation, (before, _) in steps)


def window_element(op: Windowed, x: Indexable, leading: Point, place: Point, tap: Point, fill: Expr) -> Expr:
    """What that tap covers."""
    source, extents = window_source(op, place, tap), x.shape[len(leading) :]
    padded = [axis for axis, widths in enumerate(op.padding) if widths != (0, 0)]
    return bounded([source[axis] for axis in padded], [extents[axis] for axis in padded], x[(*leading, *source)], fill)


@define.register
def _(op: ops.Pool, out: Indexable, point: Point, x: Indexable) -> Expr:
    nothing = literal(ops.identity(op.kind, x.dtype), x.dtype)

    def at_tap(tap: Point) -> Expr:
        return window_element(op, x, point[:2], point[2:], tap, nothing)

    def at_input(source: Point) -> Expr:
        steps = zip(source, point[2:], op.strides, op.padding, strict=True)
        taps = [index + before - place * stride for index, place, stride, (before, _) in steps]
        return bounded(taps, ix.extents(op.window), x[(*point[:2], *source)], nothing)

    if math.prod(op.window) <= _MOST_UNROLLED_TAPS:
        elements = (at_tap(tuple(map(ix.number, tap))) for tap in np.ndindex(*op.window))
        return reduce(lambda total, element: total.map("add" if op.kind == "sum" else "maximum", element), elements)
    inputs = ix.product(x.shape[2:]).constant
    if inputs is not None and inputs <= math.prod(op.window) and max(op.dilations) == 1:  # Mostly padding, or global.
        return fold(op.kind, "k", x.shape[2:], at_input)
    return fold(op.kind, "k", ix.extents(op.window), at_tap)


@define.register
def _(op: ops.Conv, out: Indexable, point: Point, x: Indexable, weight: Indexable) -> Expr:
    """A convolution as a plain loop, for the dtypes that the templates do not have.

    The convolution is not transposed.
    """
    batch, channel, *place = point
    group = channel // ix.size(dims.floor_div(weight.shape[0].as_dim(), op.groups))

    def term(inner: Point) -> Expr:
        leading = batch, group * weight.shape[1] + inner[0]
        element = window_element(op, x, leading, tuple(place), inner[1:], literal(0, x.dtype))
        return element * weight[(channel, *inner)]

    return fold("sum", "k", weight.shape[1:], term)


@define.register
def _(op: ops.Matmul, out: Indexable, point: Point, a: Indexable, b: Indexable) -> Expr:
    """A product as a plain loop, for the dtypes that have no GEMV, where there are too few columns for a GEMM."""
    *batch, row, column = point
    return fold("sum", "k", a.shape[-1:], lambda k: a[(*batch, row, *k)] * b[(*batch, *k, column)])


@define.register
def _(op: dialect.Overlap, out: Indexable, point: Point, spread: Indexable) -> Expr:
    conv, rank = op.conv, len(op.conv.strides)
    window, places = spread.shape[2 : 2 + rank], spread.shape[2 + rank :]
    # Without dilation, only every stride-th tap can reach a given output.
    skips = [stride if dilation == 1 else 1 for stride, dilation in zip(conv.strides, conv.dilations, strict=True)]

    def element(counts: Point) -> Expr:
        taps, sources, phases = [], [], []
        for axis, (count, skip) in enumerate(zip(counts, skips, strict=True)):
            place, stride = point[2 + axis] + conv.padding[axis][0], conv.strides[axis]
            taps.append(place % skip + count * skip)
            distance = place - count * skip * conv.dilations[axis]
            sources.append(distance // stride)
            phases.append(distance % stride if skip == 1 else ZERO)
        inside = spread[(*point[:2], *taps, *sources)]
        return bounded([*taps, *sources, *phases], [*window, *places, *[ONE] * rank], inside, literal(0, out.dtype))

    counts = (ix.size(dims.ceil_div(extent.as_dim(), skip)) for extent, skip in zip(window, skips, strict=True))
    return fold("sum", "k", tuple(counts), element)


@define.register
def _(op: dialect.Unfold, out: Indexable, point: Point, x: Indexable) -> Expr:
    return window_element(op, x, point[:1], point[1 : len(x.shape)], point[len(x.shape) :], literal(0, x.dtype))


@dataclass(frozen=True)
class _ChannelsFirst(Indexable):
    """A tensor whose channels come last, as an op that expects them first sees it."""

    stored: Indexable

    @staticmethod
    def of(x: Indexable) -> _ChannelsFirst:
        return _ChannelsFirst(x.number, x.dtype, (x.shape[0], x.shape[-1], *x.shape[1:-1]), x)

    def __getitem__(self, point: Sequence[Index]) -> Expr:
        return self.stored[(point[0], *point[2:], point[1])]


@define.register
def _(op: dialect.ChannelsLast, out: Indexable, point: Point, x: Indexable, *weights: Indexable) -> Expr:
    moved = point[0], point[-1], *point[1:-1]
    return define(op.op, _ChannelsFirst.of(out), moved, _ChannelsFirst.of(x), *weights[:1])


@define.register
def _(op: dialect.Prepack, out: Indexable, point: Point, x: Indexable) -> Expr:
    strip, word, lane, part = point
    source = strip * op.lanes + lane, word * op.depth + part
    return bounded(source, x.shape, x[source], literal(0, x.dtype))


@define.register
def _(op: ops.AsStrided, out: Indexable, point: Point, memory: Indexable) -> Expr:
    return memory[[ix.size(op.offset) + ix.strided(point, op.strides)]]


@define.register
def _(op: ops.Snapshot, out: Indexable, point: Point, x: Indexable) -> Expr:
    return x[point]
