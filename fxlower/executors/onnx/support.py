"""Which nodes have an exact ONNX form that ONNX Runtime can run."""

from fxlower.executors.onnx.emitter import translate
from fxlower.executors.onnx.rules.common import number_of
from fxlower.ir import DType, Node, Op
from fxlower.ops import Attention, Conv, Elementwise, Gelu, LayerNorm, Pool, RmsNorm

_WITHOUT_F64 = frozenset({"erf", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"})


def supports(node: Node) -> bool:
    dtype = node.inputs[0].type.dtype if node.inputs else None
    match node.op:
        case Elementwise(function) if function in _WITHOUT_F64:
            return dtype is DType.F32
        case Elementwise("pow") if dtype and dtype.is_integer:
            exponent = number_of(node.inputs[1])
            return exponent is not None and exponent >= 0
        case Pool(kind=kind, window=window):
            return len(window) <= 3 and (dtype is DType.F32 or (dtype is DType.F64 and kind == "max"))
        case Conv() | Gelu() | LayerNorm() | RmsNorm() | Attention():
            # In f64 these have no kernel, or would round their scale or epsilon to f32.
            return node.output.type.dtype is DType.F32
    return translate.dispatch(type(node.op)) is not translate.dispatch(Op)
