import pytest
import torch

from tests.frontend.aten.checks import EXACT, INF, NAN, assert_each_like_eager, ramp
from tests.support import Compiled, assert_like_eager


def test_nan_wins_from_any_position(executor):
    def fn(x):
        return (
            x.amax(1),
            x.amin(0),
            x.max(),
            x.argmax(1),
            x.argmin(0),
            x.argmax(),
            x.max(1),
            x.cummax(1),
            x.median(1)[0],
        )

    x = ramp(19, 19).fill_diagonal_(NAN)
    x[3, 11] = NAN
    assert_like_eager(fn, x, executor=executor)


def test_reducing_nothing(executor):
    def fn(x):
        return x.sum(1), x.prod(1), x.mean(1), x.any(1), x.all(1), x.logsumexp(1), x.norm(dim=1), x.cumsum(1), x.amax(0)

    assert_each_like_eager(fn, [(ramp(3, 2),), (ramp(3, 0),)], executor)


def test_rank_0_takes_an_axis(executor):
    def fn(x):
        return (
            x.sum(0),
            x.cumsum(-1),
            x.softmax(0),
            x.argmax(0),
            x.sort(0),
            x.topk(1),
            x.max(0),
            x.flip(0),
            x.kthvalue(1),
        )

    assert_like_eager(fn, torch.tensor(2.5), executor=executor)


def test_an_empty_list_of_axes(executor):
    assert_like_eager(lambda x: (x.sum(()), x.amax(()), x.any(()), x.mean(())), ramp(2, 3), executor=executor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_accumulates_wider(executor, dtype):
    assert_like_eager(lambda x: (x.sum(0), x.mean(0), x.var(0)), torch.ones(4096, 2, dtype=dtype), executor=executor)


def test_long_sums_stay_accurate(executor):
    x = torch.full((1 << 19, 2), 0.1)
    assert_like_eager(lambda x: (x.sum(0), x.mean(), x.cumsum(0)[-1] + 0), x, executor=executor, rtol=5e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integer_reductions_are_exact_at_the_limits(executor, dtype):
    def fn(x):
        return x.sum(1), x.prod(1), x.cumsum(1), x.sum(dtype=dtype), x.amax(1), x.argmin(1), x.sort(1, descending=True)

    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    assert_like_eager(fn, torch.tensor([[high, high - 1, 3], [low, 1, low + 2]], dtype=dtype), executor=executor)


def test_moments_follow_torch(executor):
    def fn(x):
        return x.var(1), x.std(0, correction=0), torch.var_mean(x + 1e4, 1), (x * 1e19).std(), x[:1].var(0), x.median()

    assert_like_eager(fn, ramp(3, 4), executor=executor)


def test_a_descending_sort_is_stable_with_nan_first(executor):
    def fn(x):
        return x.sort(stable=True, descending=True), x.sort(stable=True), x.topk(3).values, x.nanmedian()

    assert_like_eager(fn, torch.tensor([1, NAN, 2, 1, -INF, NAN, 2, INF, 1]), executor=executor)


def test_softmax_of_a_hidden_row_is_nan(executor):
    x = torch.tensor([[-INF, 1, 2], [-INF, -INF, -INF], [1e30, 0, -1e30]])
    assert_like_eager(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), x.softmax(0)), x, executor=executor)


def test_searching_a_sequence_of_any_length(executor):
    def fn(edges, x):
        return torch.searchsorted(edges, x), torch.bucketize(x, edges, right=True, out_int32=True)

    values = torch.tensor([NAN, -INF, 0, 1, 1.5, 99])
    assert_each_like_eager(fn, [(torch.arange(n) // 2 * 1.0, values) for n in (4, 5, 17)], executor, **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.uint8], ids=str)
@pytest.mark.parametrize("largest", [False, True])
def test_a_few_of_many_are_the_start_of_a_stable_sort(dtype, largest):
    special = [NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-42, -1.5] if dtype.is_floating_point else [0, 1, 127, 200, 255]
    x = torch.tensor(special, dtype=dtype)[ramp(40, 30, dtype=torch.int64) % len(special)]
    x = -x if dtype is torch.int32 else x
    for axis in (0, 1):
        indices = Compiled(lambda x, axis=axis: x.topk(14, axis, largest).indices)(x)
        assert indices.equal(x.argsort(dim=axis, descending=largest, stable=True).narrow(axis, 0, 14))
