"""Layers must reach ONNX Runtime's fused kernels, and only where those compute the same."""

import pytest

from fxlower.ops import Attention, Conv, Gelu, LayerNorm, RmsNorm
from tests.executors.onnx.harness import agrees, op_types, random

POINTWISE_CONV = Conv((1,), ((0, 0),), (1,))


def kernels(function, *shapes):
    arrays = [random(*shape) for shape in shapes]
    agrees(function, *arrays, atol=1e-5)
    return [name for name in op_types(function, *arrays) if name != "Reshape"]


def test_a_linear_layer_reads_its_weight_in_place():
    def layer(x, weight, bias):
        return (x @ weight.swap_axes(0, 1) + bias).apply(Gelu()).apply(LayerNorm(1e-5), bias, bias)

    assert kernels(layer, (2, 3, 4), (5, 4), (5,)) == ["Gemm", "Gelu", "LayerNormalization"]


@pytest.mark.parametrize("shape", [(3, 3), (3, 1), (1, 1, 3), ()])
def test_only_a_bias_joins_a_matmul(shape):
    assert kernels(lambda x, addend: x @ x + addend, (3, 3), shape) == ["Gemm", "Add"]


@pytest.mark.parametrize("span", [(1, 3, 2), (0, 2, 3), (4, 1, 1), (5, 1, -2), (1, 2, 2), (5, 3, -2)], ids=str)
@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 1), (0, 6), (4, 6, 2)], ids=str)
def test_slices_that_take_single_elements(shape, span):
    agrees(lambda x: x.slice(1, *span), random(*shape))


def test_a_product_with_another_reader_is_computed_once():
    def function(x, bias):
        product = x @ x
        return product + bias, product

    assert kernels(function, (3, 3), (3,)) == ["Gemm", "Add"]


@pytest.mark.parametrize(("shape", "rest"), [((3, 1), []), ((1, 3, 1), []), ((3,), ["Add"]), ((3, 1, 1), ["Add"])])
def test_only_a_bias_per_channel_joins_a_convolution(shape, rest):
    def layer(x, weight, addend):
        return (x.apply(POINTWISE_CONV, weight) + addend).map("maximum", 0)

    assert kernels(layer, (3, 3, 3), (3, 3, 1), shape) == ["Conv", *rest, "Relu"]


def test_rms_norm_takes_its_weight():
    assert kernels(lambda x, weight: weight * x.apply(RmsNorm(1e-5)), (3, 3), (3,)) == ["RMSNormalization"]
    assert kernels(lambda x, weight: weight * x.apply(RmsNorm(1e-5)), (3, 3), (3, 1))[-1] == "Mul"


def test_attention_splits_its_own_heads():
    def layer(x):
        heads = x.reshape((2, 5, 3, 4)).swap_axes(1, 2)
        return heads.apply(Attention(0.5, causal=True), heads, heads).swap_axes(1, 2)

    assert kernels(layer, (2, 5, 12)) == ["Attention"]


def test_transposes_compose():
    assert kernels(lambda x: x.transpose((1, 2, 0)).transpose((1, 0, 2)), (2, 3, 4)) == ["Transpose"]
