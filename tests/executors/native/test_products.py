"""Matrix products and attention, at sizes that leave every kind of ragged edge."""

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import Attention, AttentionGradients, AttentionWithNormalizer, Gelu, constant
from tests.executors.native.harness import HOST_ISA, agrees, kernels, random

HALVES = [DType.BF16, DType.F16]
SIZES = [(1, 70, 33), (3, 64, 101), (5, 7, 3), (17, 33, 1), (37, 1, 50), (197, 300, 55), (70, 2100, 800), (300, 20, 64)]


def linear(x, weight, bias):
    return (x @ weight.swap_axes(0, 1) + bias).apply(Gelu())


@pytest.mark.parametrize(("m", "k", "n"), SIZES)
def test_a_linear_layer(m, k, n):
    agrees(linear, random(m, k), random(n, k) / np.float32(k**0.5), random(n))


@pytest.mark.parametrize(("m", "k", "n"), SIZES)
def test_a_weight_that_is_not_transposed(m, k, n):
    agrees(
        lambda x, weight, residual: x @ weight + residual, random(m, k), random(k, n) / np.float32(k**0.5), random(m, n)
    )


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16], ids=str)
@pytest.mark.parametrize("m", [6, 10, 11, 13])
def test_a_few_rows_take_several_passes_over_each_weight(m, dtype):
    operands = random(m, 134, dtype=dtype), random(51, 134, dtype=dtype)
    agrees(lambda x, weight: x @ weight.swap_axes(0, 1), *operands, atol=5e-4)
    is_few = m <= HOST_ISA.lanes * 3 // 4
    assert kernels(lambda x, weight: x @ weight.swap_axes(0, 1), *operands) == ["Gemv" if is_few else "Gemm"]


@pytest.mark.parametrize(("k", "n"), [(17000, 9), (40, 7000)])
def test_a_matrix_vector_product_of_several_blocks(k, n):
    agrees(lambda x, a, b: (x @ a, x @ b.swap_axes(0, 1)), random(2, k), random(k, n), random(n, k), atol=2e-3)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(1, 70, 33), (37, 64, 50), (20, 33, 9), (18, 2300, 7)])
def test_16_bit_operands_accumulate_in_f32(m, k, n, dtype):
    operands = random(m, k, dtype=dtype), random(k, n, dtype=dtype), random(n, k, dtype=dtype)
    agrees(lambda x, a, b: (x @ a, x @ b.swap_axes(0, 1)), *operands, atol=5e-4)


@pytest.mark.parametrize("dtype", [DType.F64, DType.I64], ids=str)
def test_other_dtypes(dtype):
    operands = random(2, 5, 19, dtype=dtype), random(19, 21, dtype=dtype), random(21, 19, dtype=dtype)
    agrees(lambda x, a, b: (x @ a, x @ b.swap_axes(0, 1)), *operands, rtol=1e-12, atol=1e-12)


def test_constant_weights():
    def function(x):
        return x @ constant(x.builder, random(33, 50)), x @ constant(x.builder, random(50, 33).T)

    agrees(function, random(20, 33), symbolic=False)


def test_batches_broadcast():
    agrees(lambda a, b: (a @ b, b.swap_axes(2, 3) @ a.swap_axes(2, 3)), random(2, 1, 9, 20), random(1, 3, 20, 35))


def test_operands_are_read_through_views():
    def function(a, b):
        merged = a.transpose((1, 0, 2)).reshape((a.shape[1], a.shape[0] * a.shape[2]))
        return (
            merged @ merged.swap_axes(0, 1),
            merged.swap_axes(0, 1) @ b.slice(1, 1, 20, 2),
            (b + 1) @ b.swap_axes(0, 1),
        )

    agrees(function, random(3, 21, 24), random(21, 45), atol=1e-4)


def test_an_epilogue_under_another_shape():
    def function(x, weight, scale):
        return (x @ weight.swap_axes(0, 1)).reshape((2, 10, 3, 8)) * scale

    agrees(function, random(20, 7), random(24, 7), random(2, 1, 3, 1), symbolic=False)


def test_a_small_matrix_is_packed_for_many_rows():
    def layer(x, weight):
        return (x @ weight.swap_axes(0, 1)).map("tanh")

    assert kernels(layer, random(3, 90, 20), random(40, 20))[-1] == "ResidentGemm"
    assert kernels(layer, random(90, 20), random(40, 20)) == ["Gemm"]
    agrees(layer, random(3, 90, 20), random(40, 20), symbolic=False)


def test_a_narrow_product_of_unknown_depth_is_padded_to_whole_words():
    agrees(lambda a, b: a @ b, random(35, 41, dtype=DType.BF16), random(41, 33, dtype=DType.BF16), atol=1e-4)


def attend(q, k, v, *mask, causal=False):
    """With the heads inside the sequence, as a transformer's projections leave them."""
    q, k, v = (each.swap_axes(1, 2) for each in (q, k, v))
    return q.apply(Attention(0.3, causal), k, v, *mask)


@pytest.mark.parametrize(("queries", "keys"), [(1, 37), (1, 300), (7, 600), (9, 3), (70, 70), (37, 300), (300, 140)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_grouped_heads(queries, keys, causal):
    operands = random(2, queries, 6, 24), random(2, keys, 2, 24), random(2, keys, 2, 50)
    agrees(lambda *operands: attend(*operands, causal=causal), *operands)


@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 150), (1, 3, 21, 150), (2, 1, 21, 1)], ids=str)
@pytest.mark.parametrize("queries", [6, 21])
def test_attention_masks(mask_shape, queries):
    mask = random(*mask_shape)[:, :, :queries]
    mask[mask > 0.5] = -np.inf
    mask[0, 0, 0] = -np.inf
    mask[-1, -1, -1, :140] = -np.inf
    agrees(attend, random(2, queries, 3, 16), random(2, 150, 3, 16), random(2, 150, 3, 16), mask)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("queries", [1, 20])
def test_attention_on_16_bit_operands(dtype, queries):
    agrees(attend, *(random(1, length, 2, 32, dtype=dtype) for length in (queries, 41, 41)), symbolic=False)


@pytest.mark.parametrize("dtype", [DType.F16, DType.I8], ids=str)
@pytest.mark.parametrize(("queries", "causal"), [(1, False), (3, True), (150, True)])
def test_attention_reads_a_narrow_cache_where_it_lies(dtype, queries, causal):
    def function(q, k, v, key_scales, value_scales):
        k, v = k.cast(DType.F32), v.cast(DType.F32)
        return attend(q, *((k, v) if dtype.is_float else (k * key_scales, value_scales * v)), causal=causal)

    cache = random(2, 541, 2, 24, dtype=dtype), random(2, 541, 2, 19, dtype=dtype)
    operands = random(2, queries, 4, 24), *cache, random(2, 541, 2, 1) / 9, random(2, 541, 1, 1)
    operands[3][1, 0, 0] = np.inf
    agrees(function, *operands, atol=1e-4)
    assert len(kernels(function, *operands)) == 1


@pytest.mark.parametrize("queries", [2, 9])
def test_attention_keeps_nan_and_survives_no_keys(queries):
    q, k = random(1, queries, 2, 8), random(1, 9, 2, 8)
    q[0, 0, 0, 0] = np.nan
    agrees(attend, q, k, k)
    agrees(attend, random(1, queries, 2, 8), k[:, :0], k[:, :0])


@pytest.mark.parametrize(("queries", "keys", "causal", "is_masked"), [(70, 150, True, False), (3, 131, False, True)])
def test_attention_gradients_hold_no_score_matrix(queries, keys, causal, is_masked):
    def function(grad, q, k, v, *mask):
        operands = [each.swap_axes(1, 2) for each in (k, v)]
        result, normalizer = q.apply_for_all(AttentionWithNormalizer(0.3, causal), *operands, *mask)
        statistics = normalizer, (grad * result).reduce("sum", [3])
        return normalizer, *grad.apply_for_all(AttentionGradients(0.3, causal), *statistics, q, *operands, *mask)

    mask = np.where(random(2, 1, queries, keys) > 0.5, -np.inf, 1).astype(np.float32)
    mask[0, 0, 0] = -np.inf
    operands = random(2, 6, queries, 83), random(2, 6, queries, 24), random(2, keys, 3, 24), random(2, keys, 3, 83)
    assert kernels(function, *operands, *[mask] * is_masked) == ["TiledAttention", "Loop", "AttentionGradients"]
    agrees(function, *operands, *[mask] * is_masked, atol=1e-4)


@pytest.mark.parametrize("dtype", [DType.F64, DType.I64, DType.I8], ids=str)
def test_products_without_a_microkernel_are_tiled(dtype):
    def function(a, b):
        return a @ b.swap_axes(1, 2) + 1

    operands = random(2, 19, 23, dtype=dtype), random(2, 45, 23, dtype=dtype)
    assert kernels(function, *operands) == ["PlainGemm"]
    agrees(function, *operands)
