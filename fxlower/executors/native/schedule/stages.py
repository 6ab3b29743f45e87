"""Rewrites that come before scheduling, for ops that are faster in another form than the graph's."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxlower import ops
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Tensor, define, fold
from fxlower.executors.native.expr.elements import Expr, bounded, literal
from fxlower.executors.native.expr.index import ONE, ZERO, Point
from fxlower.ir import Builder, Dim, Node, Op, Sizes, dims

_PARTS = 64
_SHORTEST_PART = 512


@dataclass(frozen=True)
class Overlap(Op):
    """Adds up [batch, channels, *window, *input places] where a transposed convolution sends each."""

    conv: ops.Conv


def in_stages(node: Node, sizes: Sizes) -> list[Node]:
    """The nodes to schedule in place of `node`. The last has its results."""
    builder = Builder(sizes)
    operands = [ops.Tensor(builder, value) for value in node.inputs]
    if isinstance(node.op, ops.Conv) and node.op.transposed:
        op, last = _transposed_convolution(node.op, *operands)
    elif isinstance(node.op, ops.Reduce) and node.output.type.numel == 1 and (stage := _total(node.op, *operands)):
        op, last = stage
    elif isinstance(node.op, ops.Matmul) and (weight := _constant_by_columns(operands[1])) is not None:
        return [*builder.nodes, replace(node, inputs=(node.inputs[0], weight.value))]
    else:
        return [node]
    return [*builder.nodes, replace(node, op=op, inputs=(last.value,))]


def _constant_by_columns(weight: ops.Tensor) -> ops.Tensor | None:
    """A frozen weight, to be stored as a linear layer's is: products then stream it without packing."""
    source = weight.value.node
    if source is None or not isinstance(source.op, ops.Constant) or weight.rank != 2:
        return None
    return ops.constant(weight.builder, source.op.array.T).swap_axes(0, 1)


def _total(op: ops.Reduce, x: ops.Tensor) -> tuple[Op, ops.Tensor] | None:
    """A long reduction to one element as many partial ones, which threads can share, and then theirs."""
    shape = [dim for dim in x.shape if dim != 1]
    if len(shape) == 1 and isinstance(shape[0], int) and shape[0] % _PARTS == 0:
        shape = [_PARTS, shape[0] // _PARTS]
    # Each part must be long enough to be worth its own sum across lanes.
    cuts = (cut for cut in range(len(shape) - 1, 0, -1) if not _is_below(dims.product(shape[cut:]), _SHORTEST_PART))
    if (cut := next(cuts, None)) is None or _is_below(x.numel, _PARTS * _SHORTEST_PART):
        return None
    partial = x.reshape(shape).reduce(op.kind, range(cut, len(shape))).reshape((dims.product(shape[:cut]),))
    return ops.Reduce(op.kind, tuple(range(x.rank))), partial.reshape((partial.numel, *[1] * (x.rank - 1)))


def _is_below(dim: Dim, limit: int) -> bool:
    return isinstance(dim, int) and dim < limit


def _transposed_convolution(op: ops.Conv, x: ops.Tensor, weight: ops.Tensor) -> tuple[Op, ops.Tensor]:
    """A matrix product, for every tap at every input place, and their `Overlap`."""
    (batch, channels, *places), (_, filters, *window) = x.shape, weight.shape
    depth = dims.floor_div(channels, op.groups)
    left = weight.reshape((op.groups, depth, dims.product((filters, *window)))).swap_axes(1, 2)
    products = left @ x.reshape((batch, op.groups, depth, dims.product(places)))
    return Overlap(op), products.reshape((batch, filters * op.groups, *window, *places))


@define.register
def _(op: Overlap, out: Tensor, point: Point, spread: Tensor) -> Expr:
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
def _(op: ops.AsStrided, out: Tensor, point: Point, memory: Tensor) -> Expr:
    return memory[[ix.total(index * ix.size(stride) for index, stride in zip(point, op.strides, strict=True))]]
