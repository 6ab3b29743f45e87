"""Ops that torch would trace through a Python definition, or a functional form, that is not eager's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlower
from tests.frontend.aten.checks import EXACT, INF, NAN, assert_each_like_eager, assert_raises_like_eager, ramp
from tests.support import Compiled, assert_like_eager, fx_graph

pytestmark = pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gradient(fn):
    def both(x, *others):
        x = x.detach().requires_grad_()
        result = fn(x, *others)
        return result, torch.autograd.grad(result, x, result.detach().nan_to_num(1, 2, 3) + 1)

    return both


def assert_trains_like_eager(fn, *calls, executor="numpy", **how):
    compiled = Compiled(fn, executor, **how)
    for args in calls:
        got, want = (torch.manual_seed(0) and with_gradient(each)(*args) for each in (compiled, fn))
        torch.testing.assert_close(got, want, equal_nan=True)
    return compiled


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_by_a_factor_that_rounds_reads_the_pixels_of_the_kernel_that_eager_takes(executor, mode):
    def fn(x):
        return F.interpolate(x, scale_factor=(1.2, 2.1), mode=mode)

    images = ramp(1, 1, 4, 3), ramp(1, 4, 4, 70), channels_last(ramp(1, 4, 4, 70)), channels_last(ramp(1, 3, 4, 70))
    assert_each_like_eager(fn, [(x,) for x in images], executor, dynamic=False, **EXACT)
    assert_each_like_eager(fn, [(x,) for x in images], executor, dynamic=True, **EXACT)


def test_factors_that_reach_past_the_source(executor):
    def fn(x):
        return torch.ops.aten.upsample_nearest2d(x, [6, 10], 2.3, 4.7)

    assert_like_eager(fn, ramp(1, 1, 2, 2), executor=executor)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolation_beside_an_infinite_pixel(executor, mode):
    x = torch.rand(1, 2, 6, 7)
    x[0, 0, 2, 3] = x[0, 1, 5, 0] = INF
    assert_like_eager(lambda x: [F.interpolate(x, n, mode=mode) for n in ((12, 9), (6, 14))], x, executor=executor)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_interpolated_in_pytorch(mode):
    def fn(x):
        return F.interpolate(x, (14, 17), mode=mode)

    x = torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8)
    assert assert_like_eager(fn, x, fallback=True).fallbacks == [f"aten.upsample_{mode}2d.default"]
    whole = fx_graph(lambda x: getattr(torch.ops.aten, f"upsample_{mode}2d").vec(x, [14, 17], False, None))
    torch.testing.assert_close(fxlower.lower(whole, "u8[1,3,9,11]")(x)[0], fn(x))


@pytest.mark.parametrize(("mode", "rank"), [("nearest", 3), ("bilinear", 4), ("bicubic", 4), ("trilinear", 5)])
def test_gradients_of_interpolation_at_dynamic_sizes(executor, mode, rank):
    def fn(x):
        return F.interpolate(x, scale_factor=1.3, mode=mode)

    calls = [(torch.rand(1, 2, *[size] * (rank - 2)),) for size in (5, 3, 8)]
    assert len(assert_trains_like_eager(fn, *calls, executor=executor, dynamic=True).graphs) == 2


FILLS = {
    "bernoulli": lambda x: x.bernoulli_(),
    "bernoulli of a tensor": lambda x: x.bernoulli_(torch.full(x.shape[-1:], 0.3)),
    "normal": lambda x: x.normal_(1, 2),
    "normal after arithmetic": lambda x: x.mul_(2).normal_(),
    "others": lambda x: [fill().clone() for fill in (x.uniform_, x.exponential_, x.cauchy_, x.log_normal_)],
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.5, True),
    "dropout in place": lambda x: F.dropout(x, 0.5, inplace=True),
    "rrelu": lambda x: F.rrelu(x - 0.5, training=True),
}
VIEWS = {"permuted": lambda x: x.permute(2, 0, 1), "gapped": lambda x: x[1:, :, ::2]}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("fill", FILLS)
def test_random_fills_follow_the_strides_of_their_destination(fill, view):
    fill, view, x = FILLS[fill], VIEWS[view], torch.rand(3, 4, 6)
    assert_like_eager(fill, view(x), fallback=True)
    assert_like_eager(lambda x: fill(view(x)), x, fallback=True, dynamic=True)


def test_a_recomputed_mask_is_the_same():
    def fn(x):
        return torch.utils.checkpoint.checkpoint(lambda x: F.alpha_dropout(x.t(), 0.5, True), x, use_reentrant=False)

    assert_trains_like_eager(fn, (torch.rand(5, 6),), fallback=True)


@pytest.mark.parametrize("shrink", [F.softshrink, F.hardshrink])
def test_shrinks(executor, shrink):
    x = torch.tensor([0.3, -0.3, 0.31, INF, 0.1, -2])
    assert_like_eager(lambda x: shrink(x, 0.3), x.bfloat16(), executor=executor, **EXACT)
    assert_trains_like_eager(lambda x: shrink(x, 0.3) * INF, (x,), executor=executor, dynamic=True)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_margin_losses_ignore_nan_and_ties(executor, reduction):
    x = torch.tensor([[NAN, 1, 2], [INF, 0, 1], [1, 2, -INF], [0, 1, 2]])
    classes, labels = torch.tensor([1, 1, 0, 1]), torch.tensor([[1, -1, 0], [1, 1, -1], [0, 2, -1], [1, -1, -1]])
    for loss, target in ((F.multi_margin_loss, classes), (F.multilabel_margin_loss, labels)):
        calls = (x, target, loss), (x[3], target[3], loss)
        assert_trains_like_eager(lambda x, y, loss: loss(x, y, reduction=reduction), *calls, executor=executor)


def test_a_label_out_of_range_raises_even_after_the_last(executor):
    good, bad = ((ramp(1, 3), torch.tensor([[1, -1, last]])) for last in (0, 3))
    assert_raises_like_eager(F.multilabel_margin_loss, good, bad, executor)


def test_one_hot_is_contiguous_and_wants_int64():
    assert_like_eager(lambda x: F.one_hot(x, 3), torch.randint(3, (4, 5)).t())
    with pytest.raises(RuntimeError, match="LongTensor"):
        Compiled(lambda x: F.one_hot(x, 3))(torch.ones(2, dtype=torch.int32))


def test_padded_sequences_broadcast():
    assert_like_eager(lambda *each: torch.ops.aten.pad_sequence(each), ramp(3, 2), ramp(2, 1))


def test_istft_of_a_batch_checks_its_window():
    def fn(x, window):
        return torch.istft(torch.view_as_complex(x), 16, window=window)

    good, bad = ((torch.randn(2, 9, 5, 2), window) for window in (torch.hann_window(16), torch.eye(16)[0]))
    assert_raises_like_eager(fn, good, bad, "numpy")


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrent_layers_drop_out(kind):
    layers = kind(3, 4, 2, dropout=0.5, batch_first=True, bidirectional=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_trains_like_eager(lambda x: layers(x)[0], (torch.randn(2, 3, 3),), fallback=True)


def test_max_pool1d_is_contiguous_unless_it_needs_a_gradient():
    x = ramp(2, 6, 3).transpose(1, 2)
    for each in (x, x.detach().requires_grad_()):
        assert_like_eager(lambda x: F.max_pool1d(x, 2), each)


def test_singular_values_come_without_vectors_unless_they_need_a_gradient():
    compiled = assert_like_eager(torch.linalg.svdvals, torch.randn(4, 3), fallback=True, **EXACT)
    (call,) = compiled.graphs[0].lowered.module.graph.find_nodes(
        op="call_function", target=torch.ops.aten._linalg_svd.default
    )
    assert call.meta["val"][0].numel() == 0
    assert_trains_like_eager(torch.linalg.svdvals, (torch.randn(4, 3),), fallback=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_an_empty_batch(mode):
    x = torch.ones(0, 3, 4, 5)
    assert_like_eager(lambda x: (F.interpolate(x, scale_factor=1.5, mode=mode), F.interpolate(x, 3, mode=mode)), x)
