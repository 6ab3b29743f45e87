"""Narrows the operands of linear layers, convolutions and attention. No other stage may change the answer."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from fxlower import ops
from fxlower.ir import DType, Graph, Origin, dims
from fxlower.ops import Tensor
from fxlower.ops.quantized import BLOCK, DEEPEST_SUM, quantized_product
from fxlower.passes.once import IsFrozen, one_shot
from fxlower.passes.rule import as_matrix, made_by

FEWEST_INPUTS = BLOCK
FEWEST_OUTPUTS = 16
"""A smaller layer, such as a classifier's head or a router, would gain nothing."""
FEWEST_CHANNELS = 8
"""A convolution of fewer reads a picture or a sound, and every later layer would inherit its error."""
INT4_OUTPUTS = range(256, 16384)
"""Other layers get 8 bits. Narrow ones are cheap, and in a decoder these and the vocabulary's lose the most."""


class Layer(NamedTuple):
    """A product or a convolution with frozen weights, or an attention."""

    origin: Origin
    weight: int | None
    """The input of the graph that the matrix is made from."""


Choose = Callable[[Layer, Callable[[], Tensor], Callable[[], Tensor]], Tensor | None]
"""Takes a layer that can be narrowed, and what builds its exact and its narrow result. None keeps it as it is."""


def narrow(graph: Graph, frozen: Collection[int], precision: str, choose: Choose) -> Graph:
    @one_shot(ops.Matmul)
    def narrow_layer(op: ops.Matmul, is_frozen: IsFrozen, x: Tensor, factor: Tensor) -> Tensor | None:
        matrix = as_matrix(x, factor)
        if matrix is None or x.dtype.widened is not DType.F32:
            return None
        if not is_frozen(matrix):
            matrix = _before_widening(matrix)
        if not is_frozen(matrix) or is_frozen(x) or matrix.shape[0] < FEWEST_INPUTS or matrix.shape[1] < FEWEST_OUTPUTS:
            return None
        layer = Layer(x.builder.origin, _source(matrix))
        return choose(layer, lambda: x @ factor, lambda: _product(x, matrix.swap_axes(0, 1), precision))

    @one_shot(ops.Conv)
    def narrow_convolution(op: ops.Conv, is_frozen: IsFrozen, x: Tensor, weight: Tensor) -> Tensor | None:
        stored = weight if is_frozen(weight) else _before_widening(weight)
        if op.transposed or op.groups > 1 or x.dtype.widened is not DType.F32 or not is_frozen(stored) or is_frozen(x):
            return None
        filters, channels = weight.shape[:2]
        depth = dims.product(weight.shape[1:])
        if channels < FEWEST_CHANNELS or filters < FEWEST_OUTPUTS or not FEWEST_INPUTS <= depth <= DEEPEST_SUM:
            return None
        layer = Layer(x.builder.origin, _source(stored))
        return choose(layer, lambda: x.apply(op, weight), lambda: _convolution(op, x, stored, precision))

    @one_shot(ops.Attention)
    def narrow_attention(op: ops.Attention, is_frozen: IsFrozen, q: Tensor, *others: Tensor) -> Tensor | None:
        if q.dtype.widened is not DType.F32:
            return None
        narrowed = replace(op, may_round=True)
        return choose(Layer(q.builder.origin, None), lambda: q.apply(op, *others), lambda: q.apply(narrowed, *others))

    graph = narrow_convolution(narrow_layer(graph, frozen), frozen)
    return narrow_attention(graph, frozen) if precision == "bfloat16" else graph


def _product(x: Tensor, weight: Tensor, precision: str) -> Tensor:
    """The weight is [outputs, inputs]."""
    if precision == "bfloat16":
        return x.cast(DType.BF16) @ weight.cast(DType.BF16).swap_axes(0, 1)
    outputs, depth = weight.shape
    if depth > DEEPEST_SUM:
        first, second = (
            _product(x.slice(x.rank - 1, start, length), weight.slice(1, start, length), precision)
            for start, length in ((0, DEEPEST_SUM), (DEEPEST_SUM, depth - DEEPEST_SUM))
        )
        return first + second
    codes, scales = weight.apply_for_all(ops.Quantize())
    if precision == "int4" and outputs in INT4_OUTPUTS:
        return quantized_product(x, ops.Int4Matmul(), codes.apply(ops.Compress()), scales)
    return quantized_product(x, ops.IntMatmul(), codes, scales)


def _convolution(op: ops.Conv, x: Tensor, weight: Tensor, precision: str) -> Tensor:
    """It has no 4-bit form, since many pixels meet each weight."""
    if precision == "bfloat16":
        return x.cast(DType.BF16).apply(op, weight.cast(DType.BF16))
    rows = weight.move_axis(1, -1).reshape([weight.shape[0], dims.product(weight.shape[1:])])
    quantized = ops.QuantizedConv(op.strides, op.padding, op.dilations, weight.shape[2:])
    return x.apply(quantized, *rows.apply_for_all(ops.Quantize()))


def _before_widening(matrix: Tensor) -> Tensor:
    """A 16-bit weight that the model casts to f32, which is too large to count as frozen itself."""
    if transposed := made_by(matrix, ops.Transpose):
        return _before_widening(transposed[1][0]).apply(transposed[0])
    cast = made_by(matrix, ops.Cast)
    return cast[1][0] if cast and cast[1][0].dtype.is_half else matrix


def _source(matrix: Tensor) -> int | None:
    value = matrix.value
    while value.node and value.node.inputs:
        value = value.node.inputs[0]
    return None if value.node else matrix.builder.inputs.index(value)
