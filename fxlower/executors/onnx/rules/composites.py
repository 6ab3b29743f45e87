"""The composites, as ONNX Runtime's fused kernels."""

import numpy as np
import onnx_ir as ir

from fxlower.executors.onnx.emitter import Emitter, translate
from fxlower.ir import DType, Node, Value
from fxlower.ops import Attention, Gelu, LayerNorm, RmsNorm, Sigmoid, Softmax, Transpose

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


@translate.register
def _sigmoid(op: Sigmoid, e: Emitter, node: Node) -> ir.Value:
    """The Sigmoid kernel is 17% off at -15, gives 0 from -18, and can exceed 1."""
    return e.inline(op.expand, *node.inputs)


@translate.register
def _gelu(op: Gelu, e: Emitter, node: Node) -> ir.Value:
    return e.op("Gelu", e[node.inputs[0]], approximate="tanh" if op.approximate else "none")


@translate.register
def _softmax(op: Softmax, e: Emitter, node: Node) -> ir.Value:
    return e.op("Softmax", e[node.inputs[0]], axis=op.axis)


@translate.register
def _layer_norm(op: LayerNorm, e: Emitter, node: Node) -> ir.Value:
    out = node.output.type
    return e.unless_empty(
        out.shape[-1:], out, lambda e: e.op("LayerNormalization", *(e[each] for each in node.inputs), epsilon=op.eps)
    )


@translate.register
def _rms_norm(op: RmsNorm, e: Emitter, node: Node) -> ir.Value:
    out = node.output.type
    return rms_norm(e, node, e.full(out.with_shape(out.shape[-1:]), 1))


def rms_norm(e: Emitter, node: Node, weight: ir.Value) -> ir.Value:
    op, (x,) = node.op, node.inputs
    assert isinstance(op, RmsNorm)
    return e.unless_empty(x.type.shape[-1:], x.type, lambda e: e.op("RMSNormalization", e[x], weight, epsilon=op.eps))


@translate.register
def _attention(op: Attention, e: Emitter, node: Node) -> ir.Value:
    q, k, v, *_ = node.inputs
    if not (np.float32(op.scale) > 0 and e.sizes.is_at_least(q.type.shape[3], 1)):  # The kernel refuses these.
        return e.inline(op.expand, *node.inputs)
    mask = _mask(e, node) if len(node.inputs) > 3 else None
    sizes = q.type.shape + k.type.shape + v.type.shape
    return e.unless_empty(sizes, node.output.type, lambda e: _attend(op, e, node, mask))


def _mask(e: Emitter, node: Node) -> ir.Value:
    q, k, _, mask = node.inputs
    shape = (*mask.type.shape[:2], q.type.shape[2], k.type.shape[2])

    def prepared() -> ir.Value:
        # The kernel takes the lowest float for -inf, where eager attends evenly. One rounding step tells them apart.
        finite = e.op("Mul", e[mask], e.scalar(1 - 2**-24, DType.F32))
        return finite if shape == mask.type.shape else e.op("Expand", finite, e.shape(shape))

    return e.shared((mask, shape), prepared)


def _attend(op: Attention, e: Emitter, node: Node, mask: ir.Value | None) -> ir.Value:
    operands = node.inputs[:3]
    settings = {"scale": op.scale, "is_causal": int(op.causal)}
    projections = [projection for value in operands if (projection := _by_token(value))]
    if len(projections) < 3:
        return e.op("Attention", *map(e.widened, operands), mask, **settings)

    # Given rank 3, the kernel finds the heads itself, which saves transposing three operands and the result.
    merged = [e.reshape(e.widened(x), (*x.type.shape[:2], x.type.shape[2] * x.type.shape[3])) for x in projections]
    batch, heads, queries, width = node.output.type.shape
    result = e.op("Attention", *merged, mask, q_num_heads=heads, kv_num_heads=operands[1].type.shape[1], **settings)
    return e.op("Transpose", e.reshape(result, (batch, queries, heads, width)), perm=_SWAP_HEADS_AND_TOKENS)


def _by_token(heads: Value) -> Value | None:
    """The [batch, tokens, heads, width] tensor of which this is the transpose, if there is one."""
    if heads.node and heads.node.op == Transpose(_SWAP_HEADS_AND_TOKENS) and isinstance(heads.type.shape[1], int):
        return heads.node.inputs[0]
    return None
