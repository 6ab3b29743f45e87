"""Matrix products, convolution and pooling."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from fxlower.executors.onnx.emitter import Emitter, translate
from fxlower.executors.onnx.rules.common import NARROW, bounded, nan_or_zero, via
from fxlower.ir import DType, Node, Value, dims
from fxlower.ops import Conv, IntMatmul, Matmul, Pool, SparseMatmul, Tensor, Transpose, constant_of, iota
from fxlower.ops.weight_formats import BIAS


@translate.register
def _matmul(op: Matmul, e: Emitter, node: Node) -> ir.Value:
    a, b = node.inputs
    if a.type.dtype in NARROW:
        return via(DType.I32, e, node)
    if is_linear(e, node):
        return linear(e, node, None)
    return e.unless_empty(
        a.type.shape + b.type.shape, node.output.type, lambda e: e.op("MatMul", e.widened(a), e.widened(b))
    )


@translate.register
def _int_matmul(op: IntMatmul, e: Emitter, node: Node) -> ir.Value:
    a, b = node.inputs
    return e.unless_empty(
        a.type.shape + b.type.shape, node.output.type, lambda e: _integer_product(e, _unsigned_rows(e, a), a, b)
    )


@translate.register
def _sparse_matmul(op: SparseMatmul, e: Emitter, node: Node) -> ir.Value:
    """Multiplies the rows whose scale is not 0.

    One row is always multiplied, since the kernel takes no empty operand.
    """
    a, b, scales = node.inputs
    count, flat = scales.type.numel, node.output.type.with_shape((scales.type.numel, b.type.shape[0]))

    def is_wanted(scales: Tensor) -> Tensor:
        return scales.reshape([count]).ne(0) | iota(scales.builder, count).eq(0)

    def product(e: Emitter) -> ir.Value:
        places = e.op("Transpose", e.op("NonZero", e.inline(is_wanted, scales)))
        rows, own_scales = (
            e.op("GatherND", e.reshape(each, (count, width)), places)
            for each, width in ((_unsigned_rows(e, a), a.type.shape[-1]), (e[scales], 1))
        )
        sums = e.op("Mul", e.cast(_integer_product(e, rows, a, b), DType.F32), own_scales)
        return e.reshape(e.op("ScatterND", e.full(flat, 0), places, sums), node.output.type.shape)

    return e.unless_empty(a.type.shape + b.type.shape, node.output.type, product)


def _unsigned(x: Tensor) -> Tensor:
    return x if x.dtype is DType.U8 else (x.cast(DType.I32) + BIAS).cast(DType.U8)


def _unsigned_rows(e: Emitter, a: Value) -> ir.Value:
    return e.shared(("unsigned rows", a), lambda: e.inline(_unsigned, a))


def _integer_product(e: Emitter, rows: ir.Value, a: Value, b: Value) -> ir.Value:
    """The product for some rows of `a`.

    Both operands are unsigned, since without VNNI the kernel for mixed signs saturates.
    """
    if (array := constant_of(b)) is not None and b.type.dtype is DType.I8:
        right = e.shared(("unsigned", b), lambda: e.constant(np.ascontiguousarray((array.view(np.uint8) ^ BIAS).T)))
    else:
        right = e.inline(lambda x: _unsigned(x).swap_axes(0, 1), b)
    zeros = (e.scalar(BIAS * (each.type.dtype is DType.I8), DType.U8) for each in (a, b))
    return e.op("MatMulInteger", rows, right, *zeros)


def is_linear(e: Emitter, matmul: Node) -> bool:
    """Whether Gemm can do it, which reads a transposed weight in place and adds a bias."""
    weight = matmul.inputs[1].type
    return weight.dtype.is_float and weight.rank == 2 and e.sizes.is_at_least(weight.numel, 1)


def linear(e: Emitter, matmul: Node, bias: ir.Value | None) -> ir.Value:
    x, weight = matmul.inputs
    right, transposed = _matrix(e, weight)
    if x.type.rank == 2:
        left, left_transposed = _matrix(e, x)
        return e.op("Gemm", left, right, bias, transA=left_transposed, transB=transposed)
    out, count = matmul.output.type, dims.product(x.type.shape[:-1])
    rows = e.shared(("rows", x), lambda: e.reshape(e.widened(x), (count, x.type.shape[-1])))
    result = e.op("Gemm", rows, right, bias, transB=transposed)
    return e.reshape(e.typed(result, out.with_shape((count, out.shape[-1]))), out.shape)


def _matrix(e: Emitter, value: Value) -> tuple[ir.Value, int]:
    """A matrix as it lies in memory, and 1 if that is its transpose."""
    if value.node and value.node.op == Transpose((1, 0)):
        return e.widened(value.node.inputs[0]), 1
    if (array := constant_of(value)) is not None and array.flags.fnc and not value.type.dtype.is_half:
        return e.constant(array.T), 1
    return e.widened(value), 0


def _geometry(op: Conv | Pool) -> dict[str, Any]:
    before, after = zip(*op.padding, strict=True)
    return {"strides": op.strides, "dilations": op.dilations, "pads": before + after}


@translate.register
def _conv(op: Conv, e: Emitter, node: Node) -> ir.Value:
    return e.unless_empty(_conv_sizes(node), node.output.type, lambda e: convolution(e, node, None))


def _conv_sizes(conv: Node) -> tuple[dims.Dim, ...]:
    """The sizes that the kernels need to be positive: all but the batch."""
    x, weight = conv.inputs
    return x.type.shape[1:] + weight.type.shape + conv.output.type.shape[1:]


def has_terms(e: Emitter, conv: Node) -> bool:
    return all(e.sizes.is_at_least(size, 1) for size in _conv_sizes(conv))


def convolution(e: Emitter, conv: Node, bias: ir.Value | None) -> ir.Value:
    op, operands = conv.op, map(e.widened, conv.inputs)
    assert isinstance(op, Conv)
    return e.op("ConvTranspose" if op.transposed else "Conv", *operands, bias, group=op.groups, **_geometry(op))


@translate.register
def _pool(op: Pool, e: Emitter, node: Node) -> ir.Value:
    (x,), out = node.inputs, node.output.type
    nothing = 0 if op.kind == "sum" else -math.inf
    if any(max(pad) >= size for pad, size in zip(op.padding, op.window, strict=True)):  # The kernels refuse that.
        unpadded = Pool(op.strides, ((0, 0),) * len(op.window), op.dilations, op.kind, op.window)
        return e.inline(lambda x: x.pad(((0, 0), (0, 0), *op.padding), nothing).apply(unpadded), x)
    pool = _sum_pool if op.kind == "sum" else _max_pool
    return e.unless_empty(x.type.shape[1:], out, lambda e: pool(op, e, x), lambda e: e.full(out, nothing))


def _average(op: Pool, e: Emitter, x: ir.Value) -> ir.Value:
    return e.op("AveragePool", x, kernel_shape=op.window, count_include_pad=1, **_geometry(op))


def _sum_pool(op: Pool, e: Emitter, x: Value) -> ir.Value:
    return e.op("Mul", _average(op, e, e[x]), e.scalar(math.prod(op.window), DType.F32))


def _max_pool(op: Pool, e: Emitter, x: Value) -> ir.Value:
    """MaxPool loses NaN, and gives the lowest finite number for a window of -inf."""
    dtype = x.type.dtype

    def largest(values: ir.Value) -> ir.Value:
        return e.op("MaxPool", values, kernel_shape=op.window, **_geometry(op))

    floor = bounded(x.node, "maximum")
    if floor and floor[1] >= 0 and dtype is DType.F32 and max(op.dilations) == 1:
        # After a ReLU there is no -inf, and an average is NaN only by a NaN. This stays in the convolutions' layout.
        return e.op("Sub", largest(e[x]), nan_or_zero(e, _average(op, e, e[x]), dtype))

    def nowhere(flags: ir.Value) -> ir.Value:
        return e.op("Equal", largest(e.cast(flags, DType.F32)), e.scalar(0, DType.F32))

    minus_infinity = e.scalar(-math.inf, dtype)
    result = e.op("Where", nowhere(e.op("Greater", e[x], minus_infinity)), minus_infinity, largest(e[x]))
    return e.op("Where", nowhere(e.op("IsNaN", e[x])), result, e.scalar(math.nan, dtype))
