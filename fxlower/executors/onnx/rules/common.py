"""Ways around the gaps in ONNX Runtime's kernels that several rules share."""

import onnx_ir as ir

from fxlower.executors.onnx.emitter import Emitter
from fxlower.ir import DType, Node, Value
from fxlower.ops import Elementwise, Tensor, constant_of

NARROW = frozenset({DType.U8, DType.I8, DType.I16})
"""Few kernels take these. Computing in i32 and casting back wraps in the same way."""


def via(dtype: DType, e: Emitter, node: Node) -> ir.Value:
    """The node computed in a wider `dtype`, for its operands that are neither conditions nor indices."""
    narrow = next((value.type.dtype for value in node.inputs if value.type.dtype is not DType.BOOL), DType.BOOL)

    def widely(*operands: Tensor) -> Tensor:
        first, *others = (each.cast(dtype) if each.dtype is narrow else each for each in operands)
        return first.apply(node.op, *others).cast(node.output.type.dtype)

    return e.inline(widely, *node.inputs)


def nan_or_zero(e: Emitter, value: ir.Value, dtype: DType) -> ir.Value:
    """ONNX Runtime's max and min reductions lose NaN. Summed alike and subtracted, this restores it."""
    zero = e.scalar(0, dtype)
    return e.op("Clip", value, zero, zero)


def number_of(value: Value) -> float | None:
    """The value of a rank-0 constant."""
    array = constant_of(value)
    return array.item() if array is not None and array.ndim == 0 else None


def bounded(node: Node | None, function: str) -> tuple[Value, float] | None:
    """(x, bound), if the node is the "maximum" or "minimum" of a float tensor and a number other than NaN."""
    if node and node.op == Elementwise(function) and node.output.type.dtype.is_float:
        for x, other in (node.inputs, node.inputs[::-1]):
            if (bound := number_of(other)) is not None and bound == bound:
                return x, bound
    return None
