"""Take, gather and scatter. ONNX wraps negative indices and raises past the end, where the core ops clamp."""

import onnx_ir as ir

from fxlower.executors.onnx.emitter import Emitter, translate
from fxlower.executors.onnx.rules.common import NARROW, nan_or_zero, via
from fxlower.ir import DType, Node
from fxlower.ops import Gather, Scatter, SliceScatter, Take, Tensor, iota


def _clamped_indices(e: Emitter, node: Node, axis: int) -> ir.Value:
    x, indices, *_ = node.inputs
    return e.op("Clip", e[indices], e.dim(0), e.dim(x.type.shape[axis] - 1))


@translate.register
def _read(op: Take | Gather, e: Emitter, node: Node) -> ir.Value:
    x, _ = node.inputs
    name = "Gather" if isinstance(op, Take) else "GatherElements"
    return e.unless_empty(
        [x.type.shape[op.axis]],
        node.output.type,
        lambda e: e.op(name, e[x], _clamped_indices(e, node, op.axis), axis=op.axis),
    )


@translate.register
def _scatter(op: Scatter, e: Emitter, node: Node) -> ir.Value:
    """Always ScatterElements: ScatterND's threads race on duplicate indices."""
    x, indices, updates = node.inputs
    dtype = x.type.dtype
    if dtype in NARROW and op.combine != "replace":
        return via(DType.I32, e, node)

    def scatter(e: Emitter) -> ir.Value:
        places = _clamped_indices(e, node, op.axis)
        if indices.type.shape != updates.type.shape:
            places = e.op("Expand", places, e.shape(updates.type.shape))
        reduction = "none" if op.combine == "replace" else op.combine
        result = e.op("ScatterElements", e[x], places, e[updates], axis=op.axis, reduction=reduction)
        if dtype.is_float and op.combine in ("min", "max"):
            old, new = (nan_or_zero(e, e[value], dtype) for value in (x, updates))
            return e.op("Sub", result, e.op("ScatterElements", old, places, new, axis=op.axis, reduction="add"))
        return result

    return e.unless_empty([x.type.shape[op.axis], *updates.type.shape], x.type, scatter, lambda e: e[x])


@translate.register
def _slice_scatter(op: SliceScatter, e: Emitter, node: Node) -> ir.Value:
    """Writes the slice as a scatter, which ONNX Runtime does in place if nothing else reads the data."""

    def scatter(x: Tensor, source: Tensor) -> Tensor:
        places = iota(x.builder, op.size) * op.step + op.start
        return x.scatter(op.axis, places.reshape(op.size if at == op.axis else 1 for at in range(x.rank)), source)

    return e.inline(scatter, *node.inputs)
