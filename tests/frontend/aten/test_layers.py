import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.frontend.aten.checks import EXACT, INF, NAN, assert_each_like_eager, ramp
from tests.support import assert_like_eager


@pytest.mark.parametrize("hidden", [False, -INF, torch.finfo(torch.float32).min])
def test_a_query_that_may_see_no_key(executor, hidden):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    visible = torch.ones(5, 5, dtype=torch.bool).tril(-2)
    mask = visible if hidden is False else torch.where(visible, 0, hidden)
    assert_like_eager(fn, torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 2, 5, 8), mask, executor=executor)


def test_layers_reach_the_executor_whole():
    def fn(x, weight):
        x = F.gelu(F.layer_norm(F.linear(x, weight), [8]))
        return F.scaled_dot_product_attention(x, x, x, is_causal=True).softmax(-1)

    names = assert_like_eager(fn, torch.randn(1, 2, 3, 8), torch.randn(8, 8)).op_names
    assert [name for name in names if name not in ("reshape", "transpose", "constant", "broadcast", "materialize")] == [
        "matmul", "layer_norm", "gelu", "attention", "softmax",
    ]  # fmt: skip


def test_a_bias_scaled_by_zero_is_not_read(executor):
    def fn(bias, x):
        return torch.addmm(bias, x, x, beta=0, alpha=2), x[:, :0] @ x[:0]

    assert_like_eager(fn, torch.full((3,), NAN), ramp(3, 3), executor=executor)


def test_a_bfloat16_product_and_its_bias_round_once(executor):
    x, weight, bias = (ramp(*shape).bfloat16() for shape in ((5, 9), (7, 9), (7,)))
    assert_like_eager(lambda *args: F.linear(*args).relu(), x, weight, bias, executor=executor, **EXACT)


def test_autocast(executor):
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.Linear(6, 8), nn.LayerNorm(8)).eval()
    with torch.no_grad(), torch.autocast("cpu"):
        assert_like_eager(model, torch.randn(2, 3, 8), executor=executor, rtol=0.02, atol=0.02)


def test_float64_layers_stay_float64(executor):
    model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.GroupNorm(2, 4), nn.GELU(), nn.AvgPool2d(2), nn.Softplus()).double()
    with torch.no_grad():
        assert_like_eager(model, torch.randn(1, 2, 5, 5).double(), executor=executor, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_output_padding_of_a_transposed_convolution(executor, padding):
    layer = nn.ConvTranspose1d(4, 6, 4, stride=3, padding=padding, output_padding=2, groups=2).requires_grad_(False)
    assert_each_like_eager(layer, [(torch.randn(2, 4, n),) for n in (5, 8)], executor)


def test_windows_that_overhang(executor):
    def fn(x):
        averages = [F.avg_pool2d(x, 4, 3, 1, ceil_mode=True, count_include_pad=counted) for counted in (True, False)]
        return averages, F.max_pool2d(x, 2, 3, 1, ceil_mode=True, return_indices=True), F.adaptive_avg_pool2d(x, (4, 3))

    assert_each_like_eager(fn, [(ramp(1, 2, n, n + 1),) for n in (6, 7, 8)], executor, dynamic=True)


def test_max_pooling_with_nan_ties_and_minus_infinity(executor):
    def fn(x):
        return F.max_pool2d(x, 3, 2, 1, return_indices=True), F.adaptive_max_pool2d(x, 4, return_indices=True)

    x = ramp(2, 2, 7, 7) % 4
    x[0, 0, 1, 1:3], x[1, 1, :4, :4] = NAN, -INF
    assert_like_eager(fn, x, executor=executor)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_reads_eagers_pixels_at_every_size(executor, mode):
    def fn(x, like):
        return F.interpolate(x, like.shape, mode=mode)

    calls = [
        (ramp(1, 1, source), torch.empty(target))
        for source in range(2, 30)
        for target in range(2, 30)
        if source != target
    ]
    assert_each_like_eager(fn, calls[::3], executor, dynamic=True, **EXACT)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolation(executor, mode):
    def fn(x):
        ways = (
            {"size": (3, 1)},
            {"scale_factor": 1.5},
            {"size": (3, 14), "antialias": True},
            {"scale_factor": (0.5, 1.05), "antialias": True},
            {"size": 5, "align_corners": True},
        )
        return [F.interpolate(x, mode=mode, **way) for way in ways]

    assert_like_eager(fn, torch.rand(1, 2, 8, 11), executor=executor)


def test_antialiasing_at_dynamic_sizes(executor):
    def fn(x):
        return F.interpolate(x, (3, 9), mode="bicubic", antialias=True)

    unchanged = torch.rand(1, 2, 8, 9).index_fill(3, torch.tensor(4), NAN)
    calls = [(torch.rand(1, 2, 8, 11),), (torch.rand(1, 2, 17, 5),), (unchanged,)]
    assert_each_like_eager(fn, calls, executor, dynamic=True)


def test_a_count_of_differences_passes_nan_on(executor):
    def fn(x):
        return torch.cdist(x, x, 0), torch.pdist(x, 0)

    assert_like_eager(fn, torch.tensor([[NAN, 1, INF], [0, 1, 2], [0, 0.5, INF]]), executor=executor)


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_the_fast_path_of_a_transformer_layer(executor, norm_first, activation):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first).eval()

    def fn(x, padding, future):
        return layer(x), layer(x, src_key_padding_mask=padding), layer(x, future, padding)

    padding, future = torch.arange(5) >= torch.tensor([[5], [3], [0]]), torch.ones(5, 5, dtype=torch.bool).triu(1)
    with torch.no_grad():
        compiled = assert_like_eager(fn, torch.randn(3, 5, 8), padding, future, executor=executor, uses_cache=False)
    assert "_transformer_encoder_layer_fwd" in compiled.graphs[0].lowered.module.code


@pytest.mark.parametrize("averaged", [True, False])
def test_fused_attention_returns_its_weights(averaged):
    def fn(x, *parameters):
        return torch._native_multi_head_attention(x, x, x, 8, 2, *parameters, None, True, averaged)

    assert_like_eager(fn, *(torch.randn(shape) / 2 for shape in ((3, 5, 8), (24, 8), (24,), (8, 8), (8,))))


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_of_a_transposed_input_has_eagers_strides(training):
    def fn(x, mean, variance):
        return F.batch_norm(x.transpose(1, 2), mean, variance, training=training)

    assert_like_eager(fn, torch.randn(2, 5, 3), torch.randn(3), torch.rand(3))
