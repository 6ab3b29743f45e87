"""Reductions, scans and topk."""

import onnx_ir as ir

from fxlower.executors.onnx.emitter import Emitter, translate
from fxlower.executors.onnx.rules.common import NARROW, nan_or_zero, via
from fxlower.ir import DType, Node, Value, dims
from fxlower.ops import ArgReduce, Reduce, Scan, Topk, identity

_LONGEST_F32_SUM = 256
"""ReduceSum adds one element after another, so its error grows with the length. Longer sums go through f64."""
_SCANS = {"sum": "CumSum", "prod": "CumProd"}


@translate.register
def _reduce(op: Reduce, e: Emitter, node: Node) -> ir.Value:
    (x,), out = node.inputs, node.output.type
    return e.unless_empty(
        x.type.shape, out, lambda e: _reduce_elements(op, e, node), lambda e: e.full(out, identity(op.kind, out.dtype))
    )


def _reduce_elements(op: Reduce, e: Emitter, node: Node) -> ir.Value:
    (x,), dtype, axes = node.inputs, node.output.type.dtype, e.shape(op.axes)
    kernel = "Reduce" + op.kind.capitalize()
    if dtype in NARROW:
        return via(DType.I32, e, node)
    if op.kind in ("min", "max"):
        result = e.op(kernel, e[x], axes)
        return e.op("Sub", result, e.op("ReduceSum", nan_or_zero(e, e[x], dtype), axes)) if dtype.is_float else result
    if dtype.is_integer:
        return _exact_total(op, e, x)
    length = dims.product(x.type.shape[axis] for axis in op.axes)
    if op.kind == "sum" and dtype is DType.F32 and not e.sizes.is_at_least(_LONGEST_F32_SUM, length):
        return e.cast(e.op(kernel, e.cast(e[x], DType.F64), axes), dtype)
    return e.op(kernel, e[x], axes)


def _exact_total(op: Reduce, e: Emitter, x: Value) -> ir.Value:
    """ReduceSum and ReduceProd round integers above 2**53, and saturate. The scans are exact, and wrap."""
    total = e[x]
    for axis in op.axes:
        running = e.op(_SCANS[op.kind], total, e.dim(axis))
        total = e.op("Gather", running, e.shape([-1]), axis=axis)
    return total


@translate.register
def _arg_reduce(op: ArgReduce, e: Emitter, node: Node) -> ir.Value:
    (x,) = node.inputs
    if x.type.dtype in NARROW:
        return via(DType.I32, e, node)

    def position(e: Emitter) -> ir.Value:
        extreme = e.op("Arg" + op.kind.capitalize(), e[x], axis=op.axis)
        if not x.type.dtype.is_float:
            return extreme
        nans = e.cast(e.op("IsNaN", e[x]), DType.U8)
        has_nan = e.cast(e.op("ReduceMax", nans, e.shape([op.axis])), DType.BOOL)
        return e.op("Where", has_nan, e.op("ArgMax", nans, axis=op.axis), extreme)

    return e.unless_empty(x.type.shape, node.output.type, position)


@translate.register
def _scan(op: Scan, e: Emitter, node: Node) -> ir.Value:
    (x,) = node.inputs
    if x.type.dtype in NARROW or x.type.dtype is DType.F32:
        return via(DType.F64 if x.type.dtype.is_float else DType.I32, e, node)
    return e.op(_SCANS[op.kind], e[x], e.dim(op.axis))


@translate.register
def _topk(op: Topk, e: Emitter, node: Node) -> ir.Value:
    (x,), out = node.inputs, node.output.type
    if x.type.dtype in NARROW:
        return via(DType.I32, e, node)
    return e.unless_empty(
        out.shape,
        out,
        lambda e: e.op_with_results(2, "TopK", e[x], e.shape([op.k]), axis=op.axis, largest=int(op.largest))[1],
    )
