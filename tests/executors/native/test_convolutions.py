"""Convolutions, alone and in chains, at sizes that leave every kind of ragged edge."""

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import Conv, Pool, constant
from tests.executors.native.harness import agrees, define, kernels, random

HALVES = [DType.BF16, DType.F16]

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
    "short": ((2, 5, 9, 21), 7, 1, 3, 1, 1, 1),
    "tall": ((2, 5, 75, 19), 7, 1, 3, 1, 1, 1),
    "stride": ((1, 4, 67, 38), 6, 1, 5, 2, 2, 1),
    "several strips": ((1, 3, 40, 333), 61, 1, 3, 1, 0, 1),
    "whole chunks": ((1, 60, 25, 48), 96, 1, 3, 1, 1, 1),
    "stride past the window": ((1, 3, 100, 170), 17, 1, 2, 4, 1, 1),
    "deep": ((2, 70, 7, 7), 101, 1, 3, 1, 1, 1),
    "after a stem": ((1, 3, 50, 20), 8, 3, 3, 1, 1, 1),
    "dilated": ((1, 2, 70, 18), 5, 1, 3, 1, 4, 4),
    "rows of only padding": ((1, 2, 9, 18), 5, 1, 3, 1, 40, 1),
    "1-D": ((2, 6, 333), 10, 1, 4, 1, 3, 1),
    "to one pixel": ((1, 4, 7, 7), 8, 1, 7, 1, 0, 1),
    "to one column": ((2, 4, 30, 3), 8, 1, 3, 1, 0, 1),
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
    assert kernels(*with_symbolic_images(*expansion("tall")), symbolic=True) == ["Expansion"]
    assert kernels(*expansion("stride", dtype=DType.BF16)) == ["Expansion"]
    agrees(*expansion("stride", dtype=DType.BF16), symbolic=False, atol=2e-4)


def projected(name, filters, between=lambda y: y.map("maximum", 0)):
    """An expansion, then a pointwise convolution with a residual."""
    expand, *operands = expansion(name)
    (hidden,) = define(expand, *operands)
    weight = random(filters, hidden.shape[1], 1, 1) / np.float32(np.abs(hidden).max())

    def function(x, project, residual, *weights):
        y = between(expand(x, *weights)).apply(convolution(2, 1, 0, 1, 1), project)
        return y + residual.broadcast(y.shape) if isinstance(y.shape[2], int) else y

    return function, operands[0], weight, random(len(hidden), filters, *hidden.shape[2:]), *operands[1:]


@pytest.mark.parametrize(
    ("name", "filters"),
    [("tall", 3), ("several strips", 24), ("whole chunks", 128), ("stride", 70), ("after a stem", 1)],
)
def test_a_projection_joins_its_expansion(name, filters):
    assert kernels(*projected(name, filters)) == ["Expansion"]
    agrees(*projected(name, filters), symbolic=False, atol=1e-4)


@pytest.mark.parametrize("name", ["to one pixel", "to one column"])
def test_a_projection_of_an_image_with_an_axis_of_one(name):
    agrees(*projected(name, 5), symbolic=False, atol=1e-4)


def test_a_projection_with_symbolic_images():
    function, x = with_symbolic_images(*projected("several strips", 24))
    assert kernels(function, x, symbolic=True) == ["Expansion"]
    agrees(function, x, atol=1e-4)


def test_a_projection_that_reads_through_a_view_stays_apart():
    chain = projected("tall", 3, lambda y: y.slice(2, 74, 75, -1))
    assert kernels(*chain) == ["Expansion", "Gemm"]
    agrees(*chain, symbolic=False, atol=1e-4)


def test_an_epilogue_that_varies_with_the_pixel_joins_unless_it_is_a_residual():
    _, x, *weights = expansion("tall")

    def biased(x, bias, *weights):
        return expansion("tall", lambda y: y + bias)[0](x, *weights)

    for shape, expected in (
        ((75, 19), ["Expansion"]),
        ((7, 75, 19), ["Expansion"]),
        ((2, 7, 75, 19), ["Gemm", "Depthwise"]),
    ):
        assert kernels(biased, x, random(*shape), *weights) == expected
        agrees(biased, x, random(*shape), *weights, symbolic=False, atol=2e-4)


@pytest.mark.parametrize(("kind", "expected"), [("sum", ["Expansion"]), ("max", ["Gemm", "Depthwise"])])
def test_pooling_after_a_convolution(kind, expected):
    def function(x, weight):
        return x.apply(convolution(2, 1, 0, 1, 1), weight).apply(Pool((2, 2), ((1, 1), (1, 2)), (1, 1), kind, (3, 3)))

    x, weight = random(2, 3, 53, 37), random(5, 3, 1, 1)
    x[0, 0, 5, 5], x[1, 1, :4, :4] = np.nan, -np.inf
    assert kernels(function, x, weight) == expected
    agrees(function, x, weight, atol=1e-4)


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_a_library_function_after_a_narrow_pool(dtype):
    def function(x):
        return x.apply(Pool((2, 2), ((0, 0), (0, 0)), (1, 1), "max", (2, 2))).cast(dtype).map("expm1")

    x = random(2, 3, 16, 16)
    assert kernels(function, x) == ["Depthwise"]
    agrees(function, x, symbolic=False, rtol=1e-6)


@pytest.mark.parametrize(
    "between",
    [lambda y: y.swap_axes(2, 3), lambda y: y.slice(2, 74, 75, -1), lambda y: y.slice(1, 6, 7, -1)],
    ids=["transposed", "upside down", "channels reversed"],
)
def test_a_convolution_that_is_read_through_a_view_stays_apart(between):
    assert "Expansion" not in kernels(*expansion("tall", between))
    agrees(*expansion("tall", between), symbolic=False, atol=2e-4)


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


@pytest.mark.parametrize("special", [np.inf, np.nan, 3e38])
def test_winograd_keeps_what_is_not_finite(special):
    x = random(1, 48, 8, 8)
    x[0, 5, 3, 3:5] = special
    weight = np.abs(random(48, 48, 3, 3)) / 32 + np.float32(0.05)
    agrees(lambda x, w: x.apply(convolution(2, 1, 1, 1, 1), w), x, weight, symbolic=False, atol=1e-4)
