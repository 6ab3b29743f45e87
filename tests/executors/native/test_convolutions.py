"""Convolutions, alone and in chains, at sizes that leave every kind of ragged edge."""

import functools

import numpy as np
import pytest

from fxlower.executors.native.dialect import folded_scales
from fxlower.executors.native.schedule.fusion import schedule
from fxlower.executors.numpy import NumpyExecutor
from fxlower.ir import DType, Graph, Value
from fxlower.ops import ArgReduce, Conv, Pool, Transpose, concat, constant, iota
from tests.executors.graphs import assert_same, trace
from tests.executors.native.harness import HOST_ISA, agrees, call, define, kernels, lowered, random

HALVES = [DType.BF16, DType.F16]

CONVOLUTIONS = {
    "3x3": ((2, 5, 9, 21), (7, 5, 3, 3), 1, 1, 1, 1),
    "3x3 and deep": ((1, 130, 14, 14), (50, 130, 3, 3), 1, 1, 1, 1),
    "3x3 of odd size": ((2, 64, 19, 37), (64, 64, 3, 3), 1, 1, 1, 1),
    "3x3 with wide padding": ((1, 48, 2, 3), (48, 48, 3, 3), 1, 4, 1, 1),
    "3x3 without padding": ((1, 64, 18, 34), (80, 64, 3, 3), 1, 0, 1, 1),
    "to a picture": ((2, 40, 6, 21), (3, 40, 3, 4), 1, 1, 2, 1),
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


@pytest.mark.parametrize("name", ["3x3", "3x3 and deep", "1x1", "tiny images", "depthwise"])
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


def channels_last(op, *, of_weight=False):
    """The op on an input and a result whose channels come last, with an epilogue."""

    def function(x, *weights):
        y = x.move_axis(-1, 1).apply(op, *(each.move_axis(-1, 1) if of_weight else each for each in weights))
        return (y * 2).map("maximum", -1).move_axis(1, -1)

    return function


def with_frozen(function, x, *weights):
    """Where the sizes are symbolic, those of the weights then stay known."""
    return lambda x: function(x, *(constant(x.builder, each) for each in weights)), x


# name: (input with its channels last, weight, stride, padding, dilation, groups, kernel)
CHANNELS_LAST = {
    "3x3 of several blocks": ((3, 9, 13, 144), (80, 144, 3, 3), 1, 1, 1, 1, "Winograd"),
    "3x3 on a column": ((2, 70, 1, 32), (48, 32, 3, 3), 1, 2, 1, 1, "Winograd"),
    "1x1": ((2, 19, 21, 20), (37, 20, 1, 1), 1, 0, 1, 1, "ResidentGemm"),
    "1x1 with stride": ((2, 13, 38, 9), (150, 9, 1, 1), 2, 1, 1, 1, "ResidentGemm"),
    "stem": ((2, 30, 40, 3), (24, 3, 7, 7), 2, 3, 1, 1, "ResidentGemm"),
    "dilated and deep": ((2, 13, 14, 70), (140, 70, 3, 3), 1, 2, 2, 1, "PrepackedGemm"),
    "wide groups": ((2, 5, 7, 60), (57, 20, 3, 2), 1, 1, 1, 3, "PrepackedGemm"),
    "a line read in place": ((1, 90, 16), (20, 16, 5), 2, 0, 1, 1, "PrepackedGemm"),
    "a long line": ((1, 130, 16), (200, 16, 5), 2, 0, 1, 1, "ResidentGemm"),
    "unpadded groups on narrow lines": ((3, 9, 5, 40), (18, 20, 2, 3), 1, 0, 1, 2, "ResidentGemm"),
    "3x3 dilated": ((1, 19, 23, 32), (32, 32, 3, 3), 1, 2, 3, 1, "Winograd"),
    "3x3 in groups": ((2, 11, 13, 96), (144, 32, 3, 3), 1, 1, 1, 3, "Winograd"),
    "3-D": ((2, 5, 6, 7, 4), (16, 4, 3, 2, 3), 1, 1, 1, 1, "ResidentGemm"),
    "depthwise": ((2, 9, 21, 37), (37, 1, 3, 3), 1, 1, 1, 37, "ChannelStencil"),
    "depthwise with stride and dilation": ((2, 9, 37, 16), (16, 1, 2, 5), 3, 2, 2, 16, "ChannelStencil"),
    "depthwise 1-D": ((2, 50, 9), (9, 1, 7), 1, 3, 1, 9, "ChannelStencil"),
    "narrow groups": ((2, 5, 11, 24), (24, 8, 3, 3), 1, 1, 1, 3, "ChannelStencil"),
    "pairs in 3-D": ((2, 3, 4, 5, 22), (22, 2, 2, 3, 2), 2, 1, 1, 11, "ChannelStencil"),
}


@pytest.mark.parametrize("name", CHANNELS_LAST)
def test_channels_last_costs_no_transposition(name):
    shape, weight_shape, *geometry, kernel = CHANNELS_LAST[name]
    weight = random(*weight_shape) / np.float32(np.prod(weight_shape[1:]) ** 0.5)
    function, x = with_frozen(channels_last(convolution(len(shape) - 2, *geometry)), random(*shape), weight)
    launches = schedule(lowered(function, [x], symbolic=False)[0], HOST_ISA).launches
    assert type(launches[-1].kernel).__name__ == kernel
    assert name in ("1x1 with stride", "stem", "3-D") or all(
        value.node for each in launches[:-1] for value in each.read
    )
    agrees(function, x, atol=3e-5)


@pytest.mark.parametrize(("of_weight", "groups"), [(False, 1), (True, 1), (False, 2)])
def test_winograd_transforms_weights_of_either_layout_on_the_way(of_weight, groups):
    function = channels_last(convolution(2, 1, 1, 1, groups), of_weight=of_weight)
    operands = (
        random(2, 9, 13, 80 * groups),
        random(*((96, 3, 3, 80) if of_weight else (96, 80, 3, 3))) / np.float32(27),
    )
    assert kernels(function, *operands) == ["Winograd"]
    agrees(function, *operands, symbolic=False, atol=3e-5)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("stem", DType.BF16),
        ("wide groups", DType.F16),
        ("dilated and deep", DType.BF16),
        ("3x3 in groups", DType.BF16),
        ("stem", DType.F64),
    ],
)
def test_channels_last_in_other_dtypes(name, dtype):
    shape, weight_shape, *geometry, _ = CHANNELS_LAST[name]
    operands = random(*shape, dtype=dtype), random(*weight_shape, dtype=dtype)
    agrees(channels_last(convolution(2, *geometry)), *operands, symbolic=False, atol=2e-4)


@pytest.mark.parametrize("kind", ["sum", "max"])
def test_pools_and_transposed_convolutions_with_channels_last(kind):
    x = random(2, 9, 21, 19)
    x[0, 5, 5, 0], x[1, :4, :4, 1] = np.nan, -np.inf
    agrees(channels_last(Pool((2, 1), ((1, 1), (1, 2)), (1, 2), kind, (3, 3))), x)
    spread = channels_last(convolution(2, 2, 1, 1 + (kind == "max"), 1, transposed=True))
    agrees(*with_frozen(spread, random(2, 5, 7, 6), random(6, 20, 3, 4)))


BETWEEN = {
    "residual and gate": lambda y: y + y * y.reduce("sum", [2, 3]).map("tanh"),
    "pad and slice": lambda y: y.pad([(0, 0), (1, 0), (2, 1), (0, 3)], 2).slice(1, 0, 16).slice(3, 5, 3, -2),
    "concat": lambda y: concat([y.slice(1, 8, 8), -y.slice(1, 0, 8)], 1),
    "upsample": lambda y: y.unsqueeze(3).broadcast((2, 16, 6, 2, 7)).reshape((2, 16, 12, 7)),
    "take": lambda y: y.take(3, iota(y.builder, 4).unsqueeze(1) + iota(y.builder, 2)).reduce("max", [4]).squeeze(4),
    "groups": lambda y: (g := y.reshape((2, 4, 4, 42)), (g - g.mean([2, 3])).reshape(y.shape))[1],
    "argmax": lambda y: y * y.apply(ArgReduce("max", 1)).cast(y.dtype),
    "channels merged with rows": lambda y: y.reshape((2, 96, 7)).map("abs").reshape(y.shape),
    "shuffle": lambda y: y.reshape((2, 2, 8, 6, 7)).swap_axes(1, 2).reshape(y.shape),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_the_layout_is_carried_through_the_ops_between_convolutions(name):
    def function(x, weight):
        op = convolution(2, 1, 0, 1, 1)
        return BETWEEN[name](x.move_axis(-1, 1).apply(op, weight)).apply(op, weight).move_axis(1, -1)

    operands = random(2, 6, 7, 16), random(16, 16, 1, 1) / np.float32(4)
    graph, _ = lowered(function, operands, symbolic=False)
    assert not any(isinstance(node.op, Conv) for node in graph.nodes)
    is_carried = name not in ("channels merged with rows", "shuffle")
    transposed = [node for node in graph.nodes if isinstance(node.op, Transpose) and node.output.type.numel > 256]
    assert bool(transposed) != is_carried
    agrees(function, *operands, symbolic=False, machines=[HOST_ISA], atol=1e-4)


def test_a_lone_convolution_keeps_its_channels_first_and_a_chain_does_not():
    def chain(length):
        return lambda x, w: functools.reduce(lambda y, _: y.apply(convolution(2, 1, 0, 1, 1), w), range(length), x)

    operands = random(1, 16, 20, 20), random(16, 16, 1, 1)
    assert kernels(chain(1), *operands) == ["Gemm"]
    assert kernels(chain(3), *operands).count("ResidentGemm") == 3


@pytest.mark.parametrize("is_read_twice", [False, True])
def test_a_frozen_scale_is_folded_into_the_weights(is_read_twice):
    def function(x, weight, scale):
        y = x.apply(convolution(2, 1, 0, 1, 1), weight)
        return y * scale + (y if is_read_twice else 1)

    frozen = with_frozen(function, random(1, 3, 5, 5), random(4, 3, 1, 1), random(4, 1, 1))
    graph, sizes = trace(frozen[0], frozen[1:])
    folded = folded_scales(
        Graph([*graph.inputs, Value(graph.inputs[0].type)], graph.nodes, graph.outputs, graph.sizes), {1: {1}}
    )
    (product,) = (node for node in folded.nodes if node.op.name == "mul")
    assert (product.output.type.shape == (4, 3, 1, 1)) != is_read_twice
    results = call(NumpyExecutor().compile(folded, None), folded, sizes, frozen[1:] * 2)
    assert_same(results, define(*frozen))


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
def test_a_library_function_after_a_narrow_pool(dtype):
    def function(x):
        return x.apply(Pool((2, 2), ((0, 0), (0, 0)), (1, 1), "max", (2, 2))).cast(dtype).map("expm1")

    x = random(2, 3, 16, 16)
    assert kernels(function, x) == ["Depthwise"]
    agrees(function, x, symbolic=False, rtol=1e-6)


@pytest.mark.parametrize(
    ("shape", "groups"), [((32, 1, 3, 3), 32), ((3, 32, 3, 3), 1)], ids=["depthwise", "few filters"]
)
def test_a_weight_that_is_not_finite_meets_the_padding(shape, groups):
    weight = random(*shape)
    weight[1, 0, 0, 1], weight[2, 0, 1, 2] = np.inf, np.nan
    agrees(*with_frozen(channels_last(convolution(2, 1, 1, 1, groups)), random(1, 4, 11, 32), weight), atol=1e-4)


def test_a_fused_operand_is_not_read_in_rows_of_padding():
    def function(x, gate, weight):
        return channels_last(convolution(2, 1, 1, 1, 32))(x * gate, weight)

    agrees(function, random(1, 9, 12, 32), random(1, 9, 12, 1), random(32, 1, 1, 3), symbolic=False)


def test_a_planar_depthwise_convolution_transposes_its_input_once():
    def function(x, weight):
        return x.transpose((0, 3, 1, 2)).apply(convolution(2, 1, 1, 1, 20), weight)

    operands = random(2, 9, 11, 20), random(40, 1, 3, 3)
    assert kernels(function, *operands) == ["TransposingLoop", "Depthwise"]
    agrees(function, *operands)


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
