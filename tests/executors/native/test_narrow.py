"""The kernels for prepacked, quantised and computed weights, on each instruction set that has its own microkernels."""

import numpy as np
import pytest

from fxlower import ops
from fxlower.executors.native.isa import x86
from fxlower.executors.native.loader.executable import NativeExecutable
from fxlower.ir import DType
from fxlower.ops.weight_formats import FORMATS
from tests.executors.native.harness import (
    FencedArenas,
    agrees,
    call,
    define,
    finely_shared,
    kernels,
    lowered,
    random,
    runs_here,
)

I8, U8, BF16, F32 = DType.I8, DType.U8, DType.BF16, DType.F32
MACHINES = [x86.HASWELL, x86.ALDER_LAKE, x86.SKYLAKE, x86.COOPER_LAKE]
SIZES = [(1, 64, 17), (4, 192, 300), (13, 192, 40), (50, 128, 70), (301, 64, 33), (7, 8256, 20)]
"""Rows, depth and columns."""


def codes(*shape, dtype=I8):
    return np.random.default_rng(sum(shape)).integers(dtype.lowest, dtype.highest, shape, dtype.numpy, endpoint=True)


def agrees_for_any_rows(function, array, **options):
    def with_known_depth(x):
        x.sizes.require_equal(x.shape[-1], array.shape[-1], "the depth")
        return function(x)

    agrees(with_known_depth, array, machines=MACHINES, **options)


@pytest.mark.parametrize(("rows", "depth", "columns"), SIZES)
@pytest.mark.parametrize("form", [None, *FORMATS], ids=str)
def test_prepacked_integers(rows, depth, columns, form):
    depth += -depth % form.block if form else 0
    weight = codes(columns, depth)
    op, weight = (ops.Int4Matmul(form), *ops.run(ops.Compress(form), weight)) if form else (ops.IntMatmul(), weight)
    agrees_for_any_rows(lambda x: x.apply(op, ops.constant(x.builder, weight)), codes(rows, depth), symbolic=rows == 4)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(3, 9, 17), (23, 2101, 70), (50, 35, 170)])
@pytest.mark.parametrize("dtype", [F32, BF16, DType.F16], ids=str)
def test_prepacked_floats(rows, depth, columns, dtype):
    def layer(x):
        return (x @ ops.constant(x.builder, random(depth, columns, dtype=I8).astype(dtype.numpy))).map("maximum", 0)

    x = random(2, rows, depth, dtype=I8).astype(dtype.numpy)[: 1 + (rows > 4)]
    assert kernels(layer, x)[-1].startswith(("Prepacked", "Resident") if rows == 50 else "Prepacked")
    agrees_for_any_rows(layer, x, symbolic=False)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(2, 7, 5), (37, 130, 50)])
@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
def test_integers_in_place(rows, depth, columns, dtype):
    operands = codes(rows, depth, dtype=dtype), codes(columns, depth)
    agrees(lambda a, b: a.apply(ops.IntMatmul(), b), *operands, machines=MACHINES, symbolic=rows == 2)


@pytest.mark.parametrize("rows", [3, 67])
def test_a_weight_is_dequantised_on_the_way(rows):
    def layer(x, weight, scales):
        return x @ ((weight.cast(F32) - 8) * scales).reshape((53, 608)).swap_axes(0, 1)

    x, scales = (random(*shape, dtype=I8).astype(np.float32) for shape in ((rows, 608), (53, 19, 1)))
    operands = x, random(53, 19, 32, dtype=I8), scales
    assert len(kernels(layer, *operands)) == 1
    agrees(layer, *operands, symbolic=False)


@pytest.mark.parametrize("depth", [1, 64, 200])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_quantize(depth, dtype):
    """On whole numbers the rotation is exact, so the codes must be the same."""
    x = random(2, 5, depth, dtype=I8).astype(dtype.numpy)
    x[0, 0] = 0
    agrees_for_any_rows(lambda x: tuple(x.apply_for_all(ops.Quantize())), x)


def test_a_norm_is_fused_into_quantising_and_an_activation_into_the_product_before():
    def block(x, gain):
        rows, scales = (x.apply(ops.RmsNorm(1e-5)) * gain).apply_for_all(ops.Quantize())
        hidden = rows.apply(ops.IntMatmul(), ops.constant(x.builder, codes(128, 64))).cast(F32) * scales
        return tuple(hidden.apply(ops.Gelu()).apply_for_all(ops.Quantize()))

    packing_and_sums = "InterleavingLoop", "TransposingLoop", "Loop"
    found = [each for each in kernels(block, random(19, 64), random(64)) if each not in packing_and_sums]
    assert found == ["QuantizeRows", "PrepackedGemm", "QuantizeRows"]


@pytest.mark.parametrize(("queries", "keys", "causal"), [(70, 33, False), (20, 259, False), (131, 131, True)])
def test_attention_in_bfloat16(queries, keys, causal):
    def attend(q, k, v, mask):
        for each in (q, k):
            each.sizes.require_equal(each.shape[3], 24, "the features")
        return q.apply(ops.Attention(0.2, causal, may_round=True), k, v, mask)

    arrays = random(2, 4, queries, 24), random(2, 2, keys, 24), random(2, 2, keys, 7), random(2, 1, 1, keys)
    agrees(attend, *arrays, machines=[x86.COOPER_LAKE], rtol=0, atol=0.02)
    if runs_here(x86.COOPER_LAKE):
        graph, sizes = lowered(attend, arrays, symbolic=False)
        (result,) = call(NativeExecutable(finely_shared(graph, x86.COOPER_LAKE), FencedArenas()), graph, sizes, arrays)
        assert np.abs(result - define(attend, *arrays)[0]).max() > 1e-4


@pytest.mark.parametrize(("channels", "stride", "dilation"), [(64, 1, 1), (128, 2, 1), (64, 1, 2), (64, 3, 1)])
def test_pixels_of_whole_blocks_are_rotated_once_for_their_windows(channels, stride, dilation):
    op = ops.QuantizedConv((stride, 1 + stride // 3), ((1, 1), (0, 2)), (dilation, 1), (3, 2))

    def convolve(x, rows):
        return x.apply(op, *rows.apply_for_all(ops.Quantize()))

    x, rows = (np.round(8 * random(*shape)) for shape in [(2, channels, 9, 7), (19, 6 * channels)])
    x[0, :, 4:], x[1, 5, 2, 3] = 0, np.nan
    agrees(convolve, x, rows, symbolic=False, machines=MACHINES, rtol=1e-5, atol=1e-3)
    graph, _ = lowered(convolve, (x, rows), False)
    assert any(node.op.name == "rotate" for node in graph.nodes) == (stride < 3)


@pytest.mark.parametrize(
    ("channels", "window", "stride", "is_signed", "dtype"),
    [
        (3, (7, 5), 2, True, F32),
        (64, (3, 3), 1, False, BF16),
        (33, (3, 2), 2, False, F32),
        (40, (1, 1), 1, True, BF16),
    ],
)
def test_an_image_is_quantised_once_for_its_windows(channels, window, stride, is_signed, dtype):
    op = ops.ImageConv((stride, 1), tuple((size // 2, size // 3) for size in window), (1, 1), window, is_signed)
    x = random(4, channels, 15, 9) * np.float32([1, 1e20, 0, 1]).reshape(4, 1, 1, 1)
    x[3, 1, 2, 3] = np.nan
    operands = x if is_signed else np.abs(x), codes(19, channels * np.prod(window)), random(19, 1)
    agrees(lambda x, *weights: x.cast(dtype).apply(op, *weights), *operands, symbolic=False, machines=MACHINES)
