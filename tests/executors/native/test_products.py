"""Matrix products, convolutions and attention, at sizes that leave every kind of ragged edge."""

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import Attention, Conv, Gelu, constant
from tests.executors.native.harness import agrees, kernels, random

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


CONVOLUTIONS = {
    "3x3": ((2, 5, 9, 21), (7, 5, 3, 3), 1, 1, 1, 1),
    "3x3 and deep": ((1, 130, 14, 14), (50, 130, 3, 3), 1, 1, 1, 1),
    "3x3 of several blocks": ((1, 144, 14, 14), (100, 144, 3, 3), 1, 1, 1, 1),
    "3x3 of odd size": ((2, 64, 19, 37), (64, 64, 3, 3), 1, 1, 1, 1),
    "3x3 of several strips": ((2, 48, 3, 131), (49, 48, 3, 3), 1, 1, 1, 1),
    "3x3 with several images to a block": ((7, 80, 5, 8), (150, 80, 3, 3), 1, 1, 1, 1),
    "3x3 on a column": ((1, 48, 250, 1), (48, 48, 3, 3), 1, 1, 1, 1),
    "3x3 with wide padding": ((1, 48, 2, 3), (48, 48, 3, 3), 1, 4, 1, 1),
    "3x3 without padding": ((1, 64, 18, 34), (70, 64, 3, 3), 1, 0, 1, 1),
    "1x1": ((2, 9, 7, 7), (20, 9, 1, 1), 1, 0, 1, 1),
    "1x1 with stride": ((1, 9, 13, 38), (5, 9, 1, 1), 2, 0, 1, 1),
    "tiny images": ((9, 6, 3, 3), (8, 3, 3, 3), 1, 1, 1, 2),
    "stem": ((1, 3, 30, 40), (8, 3, 7, 7), 2, 3, 1, 1),
    "patches": ((2, 3, 32, 48), (10, 3, 16, 16), 16, 0, 1, 1),
    "dilated groups": ((1, 6, 11, 12), (8, 3, 3, 2), 1, 2, 2, 2),
    "depthwise": ((2, 6, 9, 21), (6, 1, 3, 3), 1, 1, 1, 6),
    "depthwise with stride": ((1, 6, 9, 37), (12, 1, 5, 5), 2, 2, 1, 6),
    "depthwise 7x7": ((1, 3, 70, 50), (3, 1, 7, 7), 1, 3, 1, 3),
    "depthwise and dilated": ((1, 3, 12, 13), (3, 1, 3, 2), 3, 2, 2, 3),
    "depthwise 1-D": ((2, 5, 4000), (5, 1, 4), 1, 3, 1, 5),
    "depthwise 1-D with stride": ((2, 3, 301), (3, 1, 40), 5, 7, 2, 3),
    "depthwise on small images": ((2, 5, 7, 7), (5, 1, 3, 3), 1, 1, 1, 5),
    "depthwise to one pixel": ((2, 4, 5, 5), (4, 1, 5, 5), 1, 0, 1, 4),
    "depthwise on a column": ((1, 1, 60, 1), (1, 1, 9, 1), 1, 0, 1, 1),
    "1-D": ((2, 5, 100), (7, 5, 3), 2, 1, 1, 1),
    "3-D": ((1, 2, 5, 6, 7), (4, 2, 3, 3, 3), 1, 1, 1, 1),
}


def convolution(rank, stride, padding, dilation, groups, transposed=False):
    return Conv((stride,) * rank, ((padding, padding),) * rank, (dilation,) * rank, groups, transposed)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    shape, weight_shape, *geometry = CONVOLUTIONS[name]
    op, per_channel = convolution(len(shape) - 2, *geometry), random(weight_shape[0], *[1] * (len(shape) - 2))
    weight = random(*weight_shape) / np.float32(np.prod(weight_shape[1:]) ** 0.5)
    agrees(
        lambda x, w, scale: (x.apply(op, w) * scale).map("maximum", 0), random(*shape), weight, per_channel, atol=3e-5
    )


@pytest.mark.parametrize("name", ["3x3", "3x3 and deep", "1x1", "depthwise"])
@pytest.mark.parametrize("dtype", [*HALVES, DType.F64], ids=str)
def test_convolution_in_other_dtypes(name, dtype):
    shape, weight_shape, *geometry = CONVOLUTIONS[name]
    op = convolution(2, *geometry)
    agrees(
        lambda x, w: x.apply(op, w),
        random(*shape, dtype=dtype),
        random(*weight_shape, dtype=dtype),
        symbolic=False,
        atol=2e-4,
    )


# name: (input, channels, first window, depthwise window, stride, padding, dilation)
EXPANSIONS = {
    "one band": ((2, 5, 9, 21), 7, 1, 3, 1, 1, 1),
    "several bands": ((2, 5, 75, 19), 7, 1, 3, 1, 1, 1),
    "stride": ((1, 4, 67, 38), 6, 1, 5, 2, 2, 1),
    "several tiles": ((1, 3, 40, 300), 61, 1, 3, 1, 0, 1),
    "deep, with stragglers": ((2, 70, 7, 7), 101, 1, 3, 1, 1, 1),
    "after a stem": ((1, 3, 50, 20), 8, 3, 3, 1, 1, 1),
    "dilated": ((1, 2, 70, 18), 5, 1, 3, 1, 4, 4),
    "bands of only padding": ((1, 2, 9, 18), 5, 1, 3, 1, 40, 1),
    "1-D": ((2, 6, 333), 10, 1, 4, 1, 3, 1),
}


def expansion(name, between=lambda y: y, dtype=DType.F32):
    shape, channels, first, second, *geometry = EXPANSIONS[name]
    rank = len(shape) - 2

    def function(x, expand, filters, scale):
        y = (x.apply(convolution(rank, 1, first // 2, 1, 1), expand) * scale + scale).map("maximum", 0).cast(dtype)
        return between(y).apply(convolution(rank, *geometry, channels), filters) * scale

    shapes = shape, (channels, shape[1], *[first] * rank), (channels, 1, *[second] * rank)
    # Whole numbers keep the sums exact, so that both sides round alike in between.
    return (
        function,
        *((2 * random(*each)).round().astype(dtype.numpy) for each in shapes),
        random(channels, *[1] * rank),
    )


def with_symbolic_images(function, x, *weights):
    return lambda x: function(x, *(constant(x.builder, each) for each in weights)), x


@pytest.mark.parametrize("name", ["3x3 of several strips", "3x3 with several images to a block"])
def test_winograd_on_symbolic_images(name):
    shape, weight_shape, *geometry = CONVOLUTIONS[name]
    operands = random(*shape), random(*weight_shape) / np.float32(32)
    function, x = with_symbolic_images(lambda x, w: x.apply(convolution(2, *geometry), w), *operands)
    assert kernels(function, x, symbolic=True) == ["Winograd"]
    agrees(function, x, atol=3e-5)


@pytest.mark.parametrize("name", EXPANSIONS)
def test_a_convolution_joins_the_depthwise_one_that_reads_it(name):
    assert kernels(*expansion(name)) == ["Expansion"]
    agrees(*expansion(name), symbolic=False, atol=2e-4)
    agrees(*with_symbolic_images(*expansion(name)), atol=2e-4)


def test_an_expansion_with_symbolic_images_or_16_bit_elements():
    assert kernels(*with_symbolic_images(*expansion("several bands")), symbolic=True) == ["Expansion"]
    assert kernels(*expansion("stride", dtype=DType.BF16)) == ["Expansion"]
    agrees(*expansion("stride", dtype=DType.BF16), symbolic=False, atol=2e-4)


@pytest.mark.parametrize(
    "between",
    [lambda y: y.swap_axes(2, 3), lambda y: y.slice(2, 74, 75, -1), lambda y: y.slice(1, 6, 7, -1)],
    ids=["transposed", "upside down", "channels reversed"],
)
def test_a_convolution_that_is_read_through_a_view_stays_apart(between):
    assert "Expansion" not in kernels(*expansion("several bands", between))
    agrees(*expansion("several bands", between), symbolic=False, atol=2e-4)


def test_a_depthwise_convolution_transposes_its_input_once():
    def function(x, weight):
        return x.transpose((0, 3, 1, 2)).apply(convolution(2, 1, 1, 1, 20), weight)

    operands = random(2, 9, 11, 20), random(20, 1, 3, 3)
    assert kernels(function, *operands) == ["TransposingLoop", "Depthwise"]
    agrees(function, *operands)


def test_channels_last_convolution():
    def function(x, weight):
        y = x.transpose((0, 3, 1, 2)).apply(convolution(2, 1, 1, 1, 1), weight.transpose((0, 3, 1, 2)))
        return y.transpose((0, 2, 3, 1))

    agrees(function, random(2, 9, 11, 20), random(7, 3, 3, 20), atol=1e-4)


@pytest.mark.parametrize("geometry", [(2, 1, 1, 1), (1, 0, 2, 2), (3, 0, 1, 6), (2, 1, 3, 1)], ids=str)
def test_transposed_convolution(geometry):
    op = convolution(2, *geometry, transposed=True)
    agrees(lambda x, w: x.apply(op, w), random(2, 6, 5, 19), random(6, 4, 3, 4))


def attend(q, k, v, *mask, causal=False):
    """With the heads inside the sequence, as a transformer's projections leave them."""
    q, k, v = (each.swap_axes(1, 2) for each in (q, k, v))
    return q.apply(Attention(0.3, causal), k, v, *mask)


@pytest.mark.parametrize(("queries", "keys"), [(1, 37), (1, 300), (5, 3), (70, 70), (37, 300), (300, 140)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_grouped_heads(queries, keys, causal):
    operands = random(2, queries, 6, 24), random(2, keys, 2, 24), random(2, keys, 2, 50)
    agrees(lambda *operands: attend(*operands, causal=causal), *operands)


@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 150), (1, 3, 21, 150), (2, 1, 21, 1)], ids=str)
@pytest.mark.parametrize("queries", [1, 21])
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


@pytest.mark.parametrize("queries", [1, 5])
def test_attention_keeps_nan_and_survives_no_keys(queries):
    q, k = random(1, queries, 2, 8), random(1, 9, 2, 8)
    q[0, 0, 0, 0] = np.nan
    agrees(attend, q, k, k)
    agrees(attend, random(1, queries, 2, 8), k[:, :0], k[:, :0])


@pytest.mark.parametrize("special", [np.inf, np.nan, 3e38])
def test_winograd_keeps_what_is_not_finite(special):
    x = random(1, 48, 8, 8)
    x[0, 5, 3, 3:5] = special
    weight = np.abs(random(48, 48, 3, 3)) / 32 + np.float32(0.05)
    agrees(lambda x, w: x.apply(convolution(2, 1, 1, 1, 1), w), x, weight, symbolic=False, atol=1e-4)
