"""Fits the ops that have kernels of their own to those kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from fxlower import ops
from fxlower.executors.native import index as ix
from fxlower.executors.native.attention import Heads, SingleQueryAttention, TiledAttention
from fxlower.executors.native.definitions import Tensor, define, replaced, window_element
from fxlower.executors.native.expr import (
    Accumulator,
    Expr,
    Fold,
    Guard,
    Load,
    bounded,
    literal,
    split_folds,
    substitute,
)
from fxlower.executors.native.index import ONE, Index, Lookup, Point, Var
from fxlower.executors.native.kernel import Kernel
from fxlower.executors.native.loops import Copy, Loop, RunningTotal, Verify
from fxlower.executors.native.packing import Epilogue, Packer
from fxlower.executors.native.product import Matrix, Product
from fxlower.executors.native.target import Target
from fxlower.executors.native.tiles import DOT_COLUMNS
from fxlower.executors.native.winograd import CHANNEL_MULTIPLE, Winograd
from fxlower.ir import DType, Node, dims

_FEWEST_GROUP_ROWS = 3
_FEWEST_WINOGRAD_CHANNELS = 48


@dataclass(frozen=True)
class Sketch:
    """A kernel whose terms still hold reads. Once they are resolved, `build(*arguments)` makes it."""

    build: Callable[..., Kernel]
    arguments: tuple[Any, ...]


class Memory(Protocol):
    """What the scheduler tells a template about its operands."""

    def strides(self, element: Expr, *variables: Var) -> list[Index | None]:
        """How far apart in memory the element's steps along each variable lie, looking through views."""

    def in_place(self, element: Expr, *variables: Var, unit: Var | None = None) -> Expr:
        """Arrange that the element is a load with fixed strides along the variables, and stride 1 along `unit`."""


def result(dtype: DType, offset: Index) -> Load:
    """A kernel's first buffer is the one that it writes."""
    return Load(0, dtype, offset)


def all_points(tensor: Tensor, name: str = "i") -> tuple[Var, Index, Point]:
    var, offset = ix.variable(name, tensor.numel)
    return var, offset, ix.unflatten(offset, tensor.shape)


@dataclass(frozen=True)
class Contraction:
    """A product before its epilogue is known."""

    operands: Sketch
    """Its `build` also takes the stored value, and the variable in which that is given: the offset."""
    accumulator: Expr
    """What stands for the product's element in the epilogue."""

    def sketch(self, target: Target, var: Var, epilogue: Expr) -> Sketch:
        return Sketch(self.operands.build, (*self.operands.arguments, target, var, epilogue))


def _plain(
    batch: Var, row: Var, column: Var, depth: Var, scalars: Expr, vectors: Expr, offset: Index, *, transposed: bool
) -> Contraction:
    operands = Sketch(_product, (batch, row, column, depth, scalars, vectors, offset, transposed))
    return Contraction(operands, Accumulator(row.index + column.index))


def _product(
    batch: Var,
    row: Var,
    column: Var,
    depth: Var,
    scalars: Load,
    vectors: Expr,
    offset: Index,
    transposed: bool,
    target: Target,
    var: Var,
    value: Expr,
) -> Kernel:
    out = result(value.dtype, offset)
    epilogue = Epilogue.of(out, substitute(value, var, offset), row, column, transposed=transposed)
    packer = Packer.of(vectors, depth, column, along_depth=True if transposed and _is_few(column.extent) else None)
    return Product.of(target, batch, row, column, depth, Matrix.of(scalars, row, depth), packer, epilogue)


def _is_few(count: Index) -> bool:
    return count.constant is not None and count.constant <= DOT_COLUMNS


def is_contraction(node: Node) -> bool:
    """Whether the product template suits the node."""
    if not isinstance(node.op, ops.Matmul | ops.Conv) or node.output.type.dtype is not DType.F32:
        return False
    if isinstance(node.op, ops.Matmul):
        return True
    channels = node.output.type.shape[1]
    is_deep = node.op.groups == 1 or (isinstance(channels, int) and channels >= _FEWEST_GROUP_ROWS * node.op.groups)
    return is_deep and not node.op.transposed


def contraction(node: Node, memory: Memory, out: Tensor, *operands: Tensor) -> Contraction:
    if isinstance(node.op, ops.Conv):
        return (_winograd if _suits_winograd(node.op, out, operands[1]) else _convolution)(
            node.op, memory, out, *operands
        )
    return _matmul(memory, out, *operands)


def _matmul(memory: Memory, out: Tensor, a: Tensor, b: Tensor) -> Contraction:
    # When every batch meets the same right operand, the batches are just more rows.
    batch_rank = 0 if ix.product(b.shape[:-2]) == ONE else len(out.shape) - 2
    batch_shape, left_shape = out.shape[:batch_rank], out.shape[batch_rank:-1]
    (batch, batches), (depth, k) = ix.variable("b", ix.product(batch_shape)), ix.variable("k", a.shape[-1])
    (left, m), (right, n) = ix.variable("m", ix.product(left_shape)), ix.variable("n", out.shape[-1])
    point = ix.unflatten(batches, batch_shape) + ix.unflatten(m, left_shape)
    from_a, from_b = a[(*point, k)], b[(*point[:-1], k, n)]
    offset = (batches * left.extent + m) * right.extent + n

    # The operand whose rows are consecutive along the depth streams best, and a linear layer's weight is such.
    (depth_stride,) = memory.strides(from_b, depth)
    if depth_stride == ONE or _is_few(left.extent):
        return _plain(batch, right, left, depth, memory.in_place(from_b, right, depth), from_a, offset, transposed=True)
    return _plain(batch, left, right, depth, memory.in_place(from_a, left, depth), from_b, offset, transposed=False)


def _convolution(op: ops.Conv, memory: Memory, out: Tensor, x: Tensor, weight: Tensor) -> Contraction:
    """Output channels are the rows and pixels the columns, so activations stay channels-first from layer to layer."""
    groups = ix.number(op.groups)
    batch, batches = ix.variable("b", out.shape[0] * groups)
    row, filter_number = ix.variable("m", out.shape[1].split(groups)[0])
    column, pixel = ix.variable("n", ix.product(out.shape[2:]))
    depth, k = ix.variable("k", ix.product(weight.shape[1:]))
    (image, group), inner = ix.unflatten(batches, (out.shape[0], groups)), ix.unflatten(k, weight.shape[1:])
    leading = (image, group * weight.shape[1] + inner[0])
    patch = window_element(op, x, leading, ix.unflatten(pixel, out.shape[2:]), inner[1:], literal(0, x.dtype))
    filters = memory.in_place(weight[(group * row.extent + filter_number, *inner)], row, depth)
    offset = (batches * row.extent + filter_number) * column.extent + pixel
    return _plain(batch, row, column, depth, filters, patch, offset, transposed=False)


def _suits_winograd(op: ops.Conv, out: Tensor, weight: Tensor) -> bool:
    filters, channels, *window = (extent.constant or 0 for extent in weight.shape)
    pixels = ix.product(out.shape[2:]).constant
    is_plain = (window, op.strides, op.dilations, op.groups, weight.dtype) == ([3, 3], (1, 1), (1, 1), 1, DType.F32)
    is_large = min(filters, channels) >= _FEWEST_WINOGRAD_CHANNELS and (pixels is None or pixels >= 36)
    return is_plain and is_large and channels % CHANNEL_MULTIPLE == 0


def _winograd(op: ops.Conv, memory: Memory, out: Tensor, x: Tensor, weight: Tensor) -> Contraction:
    names = "b", "m", "y", "x"
    axes, point = zip(*(ix.variable(name, extent) for name, extent in zip(names, out.shape, strict=True)), strict=True)
    channel, depth = Var("c", x.shape[1]), Var("k", ix.product(weight.shape[1:]))
    padded = Var("py", ix.number(2**62)), Var("px", ix.number(2**62))
    source = [var.index - before for var, (before, _) in zip(padded, op.padding, strict=True)]
    element = bounded(source, x.shape[2:], x[(point[0], channel.index, *source)], literal(0, x.dtype))
    filters = memory.in_place(
        weight[(point[1], *ix.unflatten(depth.index, weight.shape[1:]))], axes[1], depth, unit=depth
    )
    # The transforms would turn an infinity into NaN, so any result that is not finite is computed again directly.
    fast = Accumulator(axes[2].index + axes[3].index)
    exact = Guard(fast.map("abs").map("lt", math.inf), fast, define(op, out, point, x, weight))
    arguments = (*axes, channel, depth, *padded, element, filters, ix.flatten(point, out.shape))
    return Contraction(Sketch(_winograd_kernel, arguments), exact)


def _winograd_kernel(
    image: Var,
    row: Var,
    y: Var,
    x: Var,
    channel: Var,
    depth: Var,
    padded_y: Var,
    padded_x: Var,
    element: Expr,
    filters: Load,
    offset: Index,
    target: Target,
    var: Var,
    value: Expr,
) -> Kernel:
    out, value = result(value.dtype, offset), split_folds(substitute(value, var, offset))
    return Winograd(image, channel, padded_y, padded_x, element, Matrix.of(filters, row, depth), row, y, x, out, value)


def attention(op: ops.Attention, memory: Memory, out: Tensor, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Sketch:
    head, heads = ix.variable("h", ix.product(q.shape[:2]))
    (query, i), (key, j) = ix.variable("i", q.shape[2]), ix.variable("j", k.shape[2])
    (feature, e), (value_feature, f) = ix.variable("e", q.shape[3]), ix.variable("f", v.shape[3])
    image, query_head = ix.unflatten(heads, q.shape[:2])
    group = query_head if q.shape[1] == k.shape[1] else query_head * k.shape[1] // q.shape[1]
    is_single = query.extent == ONE and not op.causal
    keys = memory.in_place(k[image, group, j, e], key, feature, unit=feature if is_single else None)
    values = memory.in_place(v[image, group, j, f], key, value_feature, unit=value_feature if is_single else None)
    scaled = q[image, query_head, i, e].widened() * op.scale
    bias = mask[0][image, query_head, i, j] if mask else None
    place = result(out.dtype, (heads * query.extent + i) * value_feature.extent + f)
    axes = head, query, key, feature, value_feature
    return Sketch(_attention, (*axes, scaled, keys, values, bias, place, op.causal, is_single))


def _attention(
    head: Var,
    query: Var,
    key: Var,
    feature: Var,
    value_feature: Var,
    scaled: Expr,
    keys: Load,
    values: Load,
    bias: Expr | None,
    out: Load,
    causal: bool,
    is_single: bool,
) -> Kernel:
    matrices = Matrix.of(keys, key, feature), Matrix.of(values, value_feature, key)
    heads = Heads(head, query.extent, key.extent, feature.extent, value_feature.extent, *matrices)
    if is_single:
        return SingleQueryAttention(heads, feature, scaled, key, bias or literal(0, DType.F32), value_feature, out)
    mask = None if bias is None else Packer.of(bias, key, query, whole_windows=False)
    total = Accumulator(query.index + value_feature.index)
    epilogue = Epilogue.of(out, total, value_feature, query, transposed=True)
    return TiledAttention(heads, Packer.of(scaled, feature, query), mask, epilogue, causal)


def scatter(op: ops.Scatter, out: Tensor, data: Tensor, indices: Tensor, updates: Tensor) -> list[Sketch]:
    var, offset, point = all_points(out)
    copy = Sketch(_copy, (var, result(out.dtype, offset), data[point]))
    if updates.numel == ix.ZERO:
        return [copy]
    # The extra axis has no steps if the data's axis is empty, since there is then nowhere to write.
    extent = out.shape[op.axis]
    is_open = ix.size(dims.minimum(extent.as_dim(), 1))
    var, offset = ix.variable("i", is_open * updates.numel)
    point = ix.unflatten(offset, (is_open, *updates.shape))[1:]
    target = ix.flatten(replaced(point, op.axis, Lookup(indices[point], extent).index), out.shape)
    combine = {"min": "minimum", "max": "maximum"}.get(op.combine, op.combine)
    return [copy, Sketch(Loop.over, (var, result(out.dtype, target), updates[point], combine))]


def _copy(var: Var, out: Load, value: Expr) -> Kernel:
    loop = Loop.over(var, out, value)
    return Copy(loop) if isinstance(value, Load) and value.offset == out.offset else loop


def scan(op: ops.Scan, out: Tensor, x: Tensor) -> Sketch:
    lines = replaced(x.shape, op.axis, ONE)
    (line, number), (step, index) = ix.variable("i", ix.product(lines)), ix.variable("j", x.shape[op.axis])
    point = replaced(ix.unflatten(number, lines), op.axis, index)
    return Sketch(RunningTotal, (op.kind, line, step, result(out.dtype, ix.flatten(point, out.shape)), x[point]))


def check(condition: Tensor) -> Sketch:
    var, _, point = all_points(condition, "k")
    return Sketch(_verify, (Fold("min", [var], condition[point]),))


def _verify(condition: Expr) -> Kernel:
    return Verify(split_folds(condition))
