"""Elementwise nodes that become part of the kernel before them. Each function declines by returning None."""

import math

import onnx_ir as ir

from fxlower.executors.onnx.emitter import Emitter
from fxlower.executors.onnx.rules import composites, heavy
from fxlower.executors.onnx.rules.common import bounded
from fxlower.ir import DType, Node, Value
from fxlower.ops import Conv, Elementwise, Matmul, RmsNorm, Sigmoid, constant_of


def absorbing(e: Emitter, node: Node) -> ir.Value | None:
    if node.op.name in ("maximum", "minimum"):
        return _clip(e, node)
    if node.output.type.dtype is not DType.F32:
        return None
    match node.op.name, node.inputs:
        case "add", (a, b):
            return _bias(e, a, b) or _bias(e, b, a)
        case "mul", (a, b):
            return _weight(e, a, b) or _weight(e, b, a) or _silu(e, a, b) or _silu(e, b, a)
        case "sub", (a, b) if constant_of(b) is not None:  # ONNX Runtime folds an Add into a Conv, but not a Sub.
            return e.op("Add", e[a], e.op("Neg", e[b]))
    return None


def _runs_along(axis: int, vector: Value, x: Value) -> bool:
    """Whether `vector` has x's size along `axis`, counted from the end, and broadcasts along all the others."""
    expected = (x.type.shape[axis], *[1] * (-axis - 1))
    return vector.type.rank <= x.type.rank and vector.type.shape == (1,) * (vector.type.rank + axis) + expected


def _bias(e: Emitter, x: Value, bias: Value) -> ir.Value | None:
    if (matmul := e.sole_use(x, Matmul)) and heavy.is_linear(e, matmul) and _runs_along(-1, bias, x):
        return heavy.linear(e, matmul, e.reshape(e[bias], x.type.shape[-1:]) if bias.type.rank > 1 else e[bias])
    if (conv := e.sole_use(x, Conv)) and _runs_along(1 - x.type.rank, bias, x) and heavy.has_terms(e, conv):
        return heavy.convolution(e, conv, e.reshape(e[bias], x.type.shape[1:2]))
    return None


def _weight(e: Emitter, x: Value, weight: Value) -> ir.Value | None:
    if (norm := e.sole_use(x, RmsNorm)) and weight.type.shape == x.type.shape[-1:]:
        return composites.rms_norm(e, norm, e[weight])
    return None


def _silu(e: Emitter, x: Value, gate: Value) -> ir.Value | None:
    """One division in place of a reciprocal and a product. ONNX Runtime's fused kernel would lose the tail below -8."""
    if (sigmoid := e.sole_use(gate, Sigmoid)) and sigmoid.inputs == (x,):
        return e.inline(lambda x: x / (1 + (-x).map("exp")), x)
    return None


def _clip(e: Emitter, node: Node) -> ir.Value | None:
    """Unlike Max and Min, Relu and Clip keep a zero's sign and fuse into a Conv. A missing bound would be finite."""
    low, high, dtype = -math.inf, math.inf, node.output.type.dtype
    if lower := bounded(node, "maximum"):
        x, low = lower
    elif upper := bounded(node, "minimum"):
        x, high = upper
        if (lower := bounded(e.sole_use(x, Elementwise), "maximum")) and lower[1] <= high:
            x, low = lower
    else:
        return None
    if (low, high, dtype) == (0, math.inf, DType.F32):
        return e.op("Relu", e[x])
    return e.op("Clip", e[x], e.scalar(low, dtype), e.scalar(high, dtype))
