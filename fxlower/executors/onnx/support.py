"""Which nodes have an exact ONNX form that ONNX Runtime can run."""

from fxlower.executors.onnx.emitter import translate
from fxlower.executors.onnx.rules.common import number_of
from fxlower.ir import DType, Node, Op, Value
from fxlower.ops import (
    AsStrided,
    Attention,
    Conv,
    Elementwise,
    Gather,
    Gelu,
    IntMatmul,
    LayerNorm,
    Pool,
    Reshape,
    RmsNorm,
    Slice,
    SparseMatmul,
    Take,
    Transpose,
)

_WITHOUT_F64 = frozenset({"erf", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"})


def supports(node: Node) -> bool:
    dtype = node.inputs[0].type.dtype if node.inputs else None
    match node.op:
        case Slice() | Take() | Gather() | Reshape() | Transpose() if _is_strided(node.inputs[0]):
            return False  # ONNX Runtime reads only dense tensors, so numpy first picks out what is needed.
        case Elementwise(function) if function in _WITHOUT_F64:
            return dtype is DType.F32
        case Elementwise("pow") if dtype and dtype.is_integer:
            exponent = number_of(node.inputs[1])
            return exponent is not None and exponent >= 0
        case Pool(kind=kind, window=window):
            return len(window) <= 3 and (dtype is DType.F32 or (dtype is DType.F64 and kind == "max"))
        case IntMatmul():
            return all(each.type.dtype.itemsize == 1 for each in node.inputs)
        case SparseMatmul():
            return node.inputs[1].type.dtype is DType.I8
        case Conv() | Gelu() | LayerNorm() | RmsNorm() | Attention():
            # In f64 these have no kernel, or would round their scale or epsilon to f32.
            return node.output.type.dtype is DType.F32
    return translate.dispatch(type(node.op)) is not translate.dispatch(Op)


def _is_strided(value: Value) -> bool:
    while value.node and isinstance(value.node.op, Slice | Reshape | Transpose):
        value = value.node.inputs[0]
    return value.node is not None and isinstance(value.node.op, AsStrided)
