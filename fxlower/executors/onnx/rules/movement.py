"""Sources, and ops that move elements."""

import onnx_ir as ir

from fxlower.executors.onnx.emitter import Emitter, translate
from fxlower.executors.onnx.rules.common import via
from fxlower.ir import DType, Node
from fxlower.ops import Broadcast, Concat, Constant, DimValue, Iota, Pad, Reshape, Slice, Snapshot, Transpose


@translate.register
def _constant(op: Constant, e: Emitter, node: Node) -> ir.Value:
    return e.constant(op.array)


@translate.register
def _iota(op: Iota, e: Emitter, node: Node) -> ir.Value:
    return e.op("Range", e.dim(0), e.dim(op.size), e.dim(1))


@translate.register
def _dim_value(op: DimValue, e: Emitter, node: Node) -> ir.Value:
    return e.dim(op.dim)


@translate.register
def _reshape(op: Reshape, e: Emitter, node: Node) -> ir.Value:
    return e.reshape(e[node.inputs[0]], op.shape)


@translate.register
def _transpose(op: Transpose, e: Emitter, node: Node) -> ir.Value:
    x, permutation = e[node.inputs[0]], list(op.permutation)
    if (earlier := x.producer()) and earlier.op_type == "Transpose" and earlier.inputs[0]:  # Attention ends in one.
        x, first = earlier.inputs[0], earlier.attributes["perm"].as_ints()
        permutation = [first[axis] for axis in permutation]
    return x if permutation == sorted(permutation) else e.op("Transpose", x, perm=permutation)


@translate.register
def _broadcast(op: Broadcast, e: Emitter, node: Node) -> ir.Value:
    if node.output.type.dtype is DType.BF16:
        return via(DType.F32, e, node)
    return e.op("Expand", e[node.inputs[0]], e.shape(op.shape))


@translate.register
def _slice(op: Slice, e: Emitter, node: Node) -> ir.Value:
    (x,) = node.inputs
    extent = x.type.shape[op.axis]
    period = extent if op.size == 1 else op.step
    is_last = x.type.rank > 1 and all(dim == 1 for dim in x.type.shape[op.axis + 1 :])
    if is_last and isinstance(period, int) and period > 1 and e.sizes.is_equal(op.size * period, extent):
        # Taking every nth element of one long line is ten times as fast as taking a few from each of many rows.
        line, count = e.reshape(e[x], (x.type.numel,)), x.type.numel
        taken = e.op("Slice", line, *(e.shape([each]) for each in (op.start, count, 0, period)))
        return e.reshape(taken, node.output.type.shape)
    end = op.start + op.size * op.step
    if op.step < 0:  # Counted from the back, since an end of -1 would mean the last element.
        end -= extent

    def sliced(e: Emitter) -> ir.Value:
        return e.op("Slice", e[x], *(e.shape([each]) for each in (op.start, end, op.axis, op.step)))

    return sliced(e) if op.step > 0 else e.unless_empty([op.size], node.output.type, sliced)


@translate.register
def _concat(op: Concat, e: Emitter, node: Node) -> ir.Value:
    return e.op("Concat", *(e[part] for part in node.inputs), axis=op.axis)


@translate.register
def _pad(op: Pad, e: Emitter, node: Node) -> ir.Value:
    x, fill = node.inputs
    # Around an f16 Pad, ONNX Runtime inserts casts that cancel the rounding before it.
    if x.type.dtype in (DType.I16, DType.F16):
        return via(DType.F32, e, node)
    before, after = zip(*op.widths, strict=True)
    return e.op("Pad", e[x], e.shape(before + after), e[fill])


@translate.register
def _snapshot(op: Snapshot, e: Emitter, node: Node) -> ir.Value:
    """Nothing is updated during a session's run, and its outputs are fresh."""
    return e[node.inputs[0]]
