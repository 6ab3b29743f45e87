"""Each test is a place where ONNX Runtime, used in the obvious way, would give a wrong answer or crash."""

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import (
    ArgReduce,
    Attention,
    Conv,
    Gelu,
    LayerNorm,
    Pool,
    RmsNorm,
    Scan,
    Sigmoid,
    Softmax,
    Topk,
    constant,
    iota,
)
from tests.executors.onnx.harness import INF, NAN, agrees, f32, random, run

LOWEST = np.finfo(np.float32).min
SAME = (1, 1), ((1, 1), (1, 1)), (1, 1)

ON_EMPTY = {
    "reshape": (lambda x: x.reshape((x.shape[1], x.shape[1])), (2, 0)),
    "reduce": (lambda x: tuple(x.reduce(kind, [1]) for kind in ("sum", "prod", "min", "max")), (2, 0)),
    "mean": (lambda x: x.mean([1]), (2, 0)),
    "any and all": (lambda x: ((x < 0).reduce("max", [1]), (x < 0).reduce("min", [1])), (2, 0)),
    "integer sum": (lambda x: x.cast(DType.I64).reduce("sum", [0, 1]), (2, 0)),
    "arg_reduce": (lambda x: (x.apply(ArgReduce("max", 0)), x.apply(ArgReduce("max", 1))), (2, 0)),
    "scan and topk": (lambda x: (x.apply(Scan("sum", 1)), x.apply(Topk(1, x.shape[1], True))), (2, 0)),
    "softmax": (lambda x: (x.apply(Softmax(0)), x.apply(Softmax(1))), (2, 0)),
    "rms_norm": (lambda x: (x.apply(RmsNorm(1e-5)), x.swap_axes(0, 1).apply(RmsNorm(1e-5))), (2, 0)),
    "layer_norm": (lambda x, w: x.apply(LayerNorm(1e-5), w, w), (2, 0), (0,)),
    "layer_norm of no rows": (lambda x, w: x.apply(LayerNorm(1e-5), w, w), (0, 2), (2,)),
    "flip": (lambda x: x.slice(1, x.shape[1] - 1, x.shape[1], -1), (2, 0)),
    "backward slice": (lambda x, y: x.slice(0, y.shape[0] - 1, y.shape[0], -1), (3,), (0,)),
    "pad": (lambda x: x.pad(((0, 1), (1, 1)), 3), (2, 0)),
    "where": (lambda x: (x < 0).where(x, -x), (2, 0)),
    "take": (lambda x: x.take(1, iota(x.builder, 3)), (2, 0)),
    "gather": (lambda x, i: x.gather(1, i.cast(DType.I64)), (2, 0), (2, 3)),
    "scatter nothing": (lambda x, u: x.scatter(1, u.cast(DType.I64), u, "add"), (2, 3), (2, 0)),
    "scatter nowhere": (lambda x, u: x.scatter(1, u.cast(DType.I64), u, "add"), (2, 0), (2, 3)),
    "linear": (lambda x, w, b: x @ w + b, (2, 3, 0), (0, 4), (4,)),
    "linear of no rows": (lambda x, b: x.reshape((x.shape[0], 1, 1)) @ b.reshape((1, 1)) + b, (0,), (1,)),
    "batched matmul": (lambda a, b: a @ b, (2, 3, 0), (2, 0, 4)),
    "conv": (lambda x, w: x.apply(Conv(*SAME), w), (2, 0, 3, 3), (4, 0, 3, 3)),
    "conv of no images": (lambda x, w: x.apply(Conv(*SAME), w), (0, 2, 3, 3), (4, 2, 3, 3)),
    "pool": (lambda x: tuple(x.apply(Pool(*SAME, kind, (2, 2))) for kind in ("max", "sum")), (2, 3, 0, 4)),
    "pool of no images": (lambda x: tuple(x.apply(Pool(*SAME, kind, (2, 2))) for kind in ("max", "sum")), (0, 3, 4, 4)),
    "attention without keys": (lambda q, k: q.apply(Attention(1.0), k, k), (1, 1, 3, 1), (1, 1, 0, 1)),
    "attention without queries": (lambda q, k: q.apply(Attention(1.0), k, k), (1, 1, 0, 1), (1, 1, 3, 1)),
    "attention without features": (lambda q, v: q.apply(Attention(1.0), q, v), (1, 1, 3, 0), (1, 1, 3, 2)),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["known", "found at run time"])
@pytest.mark.parametrize("case", ON_EMPTY)
def test_empty_tensors(case, symbolic):
    function, *shapes = ON_EMPTY[case]
    agrees(function, *(random(*shape) for shape in shapes), symbolic=symbolic, atol=1e-6)


def test_rank_zero():
    def function(x, i):
        return x.transpose(()), x.broadcast((2,)).take(0, i), (x < 0).where(x, -x), x.reshape((1,)).reshape(())

    agrees(function, f32(-2), np.array(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("position", range(3))
def test_nan_wins_wherever_it_is(position, dtype):
    def function(x):
        return tuple(y for kind in ("min", "max") for y in (x.reduce(kind, [0]), x.apply(ArgReduce(kind, 0))))

    agrees(function, np.insert(np.array([1, 2], dtype), position, NAN))


@pytest.mark.parametrize("after_relu", [False, True])
@pytest.mark.parametrize("channels", [3, 16])
def test_max_pool_keeps_nan_and_infinities(channels, after_relu):
    x = random(1, channels, 9, 9)
    x[0, 0, ::3, ::4], x[0, 1, :6], x[0, 2, :5], x[0, 2, 7] = NAN, -INF, LOWEST, INF

    def function(x):
        x = x.map("maximum", 0) if after_relu else x
        return x.apply(Pool((2, 2), *SAME[1:], "max", (3, 3))), x.apply(Pool((1, 1), SAME[1], (2, 2), "max", (2, 2)))

    agrees(function, x, rtol=0)


@pytest.mark.parametrize("kind", ["max", "sum"])
def test_pool_with_padding_as_wide_as_the_window(kind):
    agrees(lambda x: x.apply(Pool((2,), ((0, 3),), (1,), kind, (2,))), random(1, 2, 5))


@pytest.mark.parametrize("high", [INF, 6])
def test_activations_fused_into_a_convolution_keep_nan_and_infinity(high):
    def function(x):
        weight = constant(x.builder, np.abs(random(16, 16, 3, 3)))
        return x.apply(Conv(*SAME), weight).map("maximum", 0).map("minimum", high)

    x = random(1, 16, 8, 8)
    x[0, 0, 0, 0], x[0, 0, 7, 7] = NAN, INF
    agrees(function, x, atol=1e-4)


def test_one_sided_and_crossed_bounds():
    def function(x):
        lower, upper = x.map("maximum", 2), x.map("minimum", 2)
        return lower, upper, x.map("maximum", NAN), x.map("maximum", 3).map("minimum", 1)

    agrees(function, f32([-INF, 0, 5, INF, NAN]), rtol=0)


@pytest.mark.parametrize("later_opset", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_tells_the_lowest_float_from_minus_infinity(causal, later_opset):
    def function(q, k, v, mask):
        by_head = (each.swap_axes(1, 2) for each in (k, v))
        return q.swap_axes(1, 2).apply(Attention(0.5, causal), *by_head, mask), q.apply(Scan(kind, 0))

    kind = "prod" if later_opset else "sum"
    mask = f32([[LOWEST] * 3, [-INF] * 3, [-INF, LOWEST, LOWEST], [0, LOWEST, -1e9], [-1e9] * 3]).reshape(1, 1, 5, 3)
    agrees(function, random(1, 5, 4, 4), random(1, 3, 2, 4), random(1, 3, 2, 2), mask, atol=1e-6)


@pytest.mark.parametrize("mask_shape", [(1, 1, 1, 3), (2, 1, 5, 1), (1, 4, 1, 1), (2, 4, 5, 3)])
@pytest.mark.parametrize("scale", [0.5, 0.0, -1.0])
def test_attention_broadcasts_masks_and_takes_any_scale(mask_shape, scale):
    def function(q, k, v, mask):
        q, k, v = (each.swap_axes(1, 2) for each in (q, k, v))
        return q.apply(Attention(scale), k, v, mask), (q + 1).apply(Attention(scale), k, v, mask)

    agrees(function, random(2, 5, 4, 8), random(2, 3, 2, 8), random(2, 3, 2, 6), random(*mask_shape), atol=3e-6)


def test_causal_attention_ignores_what_it_cannot_see():
    q, k, v = np.abs(random(1, 1, 3, 2)), random(1, 1, 4, 2), random(1, 1, 4, 3)
    k[0, 0, 3] = 1e38
    agrees(lambda q, k, v: q.apply(Attention(1.0, causal=True), k, v), q / q.sum(), k, v, atol=1e-6)


def test_where_keeps_negative_zero():
    def function(condition, x):
        return tuple(1 / condition.where(*branches) for branches in ((x, 1), (1, x), (x, -x), (-0.0, x)))

    agrees(function, np.array([True, True, False, False]), f32([0.0, -0.0, 0.0, -0.0]))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("divisor", [0, -1, -2])
def test_integer_division_by_a_constant_cannot_trap(divisor, dtype):
    agrees(lambda x: (x / divisor, x.map("rem", divisor)), np.array([np.iinfo(dtype).min, -7, 7], dtype))


def test_integer_arithmetic_is_exact_and_wraps():
    def function(x):
        return x.reduce("sum", [0]), x.reduce("prod", [0]), x.map("pow", 39), x.map("pow", 0), (1 / x) * x

    agrees(function, np.array([3, 2**53 + 1, 2**62, 2**62]))


def test_scatter_adds_every_duplicate_on_two_threads():
    def function(x, indices, updates):
        return x.scatter(0, indices, updates, "add"), x.scatter(0, indices, updates)

    updates = np.arange(4096, dtype=np.float32)[:, None].repeat(256, 1)
    agrees(function, np.zeros((4, 256), np.float32), np.arange(4096)[:, None] % 4, updates, rtol=0, threads=2)


def test_sigmoid_is_accurate_in_its_tail():
    agrees(lambda x: x.apply(Sigmoid()), f32([-80, -40, -18, -15, -5, 17.84]))


def test_silu_is_accurate_in_its_tail():
    agrees(lambda x: x * x.apply(Sigmoid()), np.linspace(-80, 40, 400, dtype=np.float32))


def test_tanh_and_sigmoid_stay_in_range():
    results = run(lambda x: (x.map("tanh"), (2 * x).apply(Sigmoid())), np.linspace(8, 9.5, 20000, dtype=np.float32))
    assert max(result.max() for result in results) <= 1


@pytest.mark.parametrize("shape", [(2**20, 2), (4096, 16), (256, 16)])
def test_long_sums_are_accurate(shape):
    x = np.full(shape, 0.1, np.float32)
    agrees(lambda x: (x.reduce("sum", [0]), x.reduce("sum", [0, 1]), x.apply(Scan("sum", 0))), x, rtol=3e-6)


def test_a_scale_is_not_moved_past_a_product():
    agrees(lambda x, y: (x * 1e-20) @ y, np.full((2, 2, 2), 1e30, np.float32), np.full((2, 2, 2), 1e20, np.float32))


def test_a_transposed_matrix_times_one_column():
    agrees(lambda x, y: x.swap_axes(1, 2) @ y, random(2, 3, 2), random(2, 3, 1), atol=1e-6)


def test_a_residual_norm_is_accurate_for_a_large_mean():
    def function(x, y, weight):
        return (x + y).apply(LayerNorm(1e-5), weight, weight)

    x, weight = random(2, 8, 256), np.ones(256, np.float32)
    total = (x + np.float32(1000)).astype(np.float64)
    exact = (total - total.mean(-1, keepdims=True)) / np.sqrt(total.var(-1, keepdims=True) + 1e-5) + 1
    np.testing.assert_allclose(run(function, x, np.full_like(x, 1000), weight)[0], exact, atol=5e-4)


@pytest.mark.parametrize("half", [DType.F16, DType.BF16], ids=str)
def test_rounding_to_sixteen_bits_survives(half):
    def function(x):
        rounded = x.cast(half)
        moved = rounded, rounded.pad([(1, 0)]), (x < 0).where(0, rounded), rounded.broadcast((2, 1))
        return tuple(each.widened() - 4096 for each in moved)

    agrees(function, f32([4097]), rtol=0)


def test_constants_are_kept_exactly():
    agrees(lambda x: (1 / (x * 0.0), 1 / (x * -0.0), (x - 1) + 1e-9, x * 1.000005), f32([1]), rtol=0)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate):
    agrees(lambda x: x.apply(Gelu(approximate)), f32([-INF, -9, -1, 0, 0.5, 9, INF, NAN]), atol=1e-7)
