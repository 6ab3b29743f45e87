import pytest
import torch
import torch.nn.functional as F

from tests.frontend.aten.checks import NAN, assert_each_like_eager, assert_raises_like_eager, ramp
from tests.support import assert_like_eager

READS_AND_WRITES = {
    "index": (lambda x, i: x[:, i], True),
    "two indices": (lambda x, i: x[i - i, i], True),
    "_unsafe_index": (lambda x, i: torch.ops.aten._unsafe_index(x, [i - i, i]), True),
    "index_put": (lambda x, i: x.index_put((i,), x[:2]), True),
    "take": (lambda x, i: x[0].take(i), True),
    "index_fill": (lambda x, i: x.index_fill(0, i, 7), True),
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "embedding_bag": (lambda x, i: F.embedding_bag(i[None], x), False),
    "index_select rows": (lambda x, i: x.index_select(0, i), False),
    "index_select columns": (lambda x, i: x.index_select(1, i), False),
    "gather": (lambda x, i: x.gather(1, i[None]), False),
    "scatter": (lambda x, i: x.scatter(1, i[None], 1.5), False),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), False),
    "index_add to a vector": (lambda x, i: x[0].index_add(0, i, x[1, :2]), False),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2]), False),
    "cross_entropy": (lambda x, i: F.cross_entropy(x[:2], i), False),
    "one_hot": (lambda x, i: F.one_hot(i, 4), False),
}


@pytest.mark.parametrize("name", READS_AND_WRITES)
def test_a_bad_index_raises_eagers_error(executor, name):
    fn, wraps = READS_AND_WRITES[name]
    x, good = ramp(4, 4), torch.tensor([-4 if wraps else 0, 3])
    for bad in (4, -5 if wraps else -1):
        torch.compiler.reset()
        assert_raises_like_eager(fn, (x, good), (x, torch.tensor([1, bad])), executor)


def test_negative_indices_count_from_a_dynamic_end(executor):
    picks = torch.tensor([[-1, 0], [-3, 2]])
    assert_each_like_eager(lambda x: (x[:, picks], x[:, -2] * 2), [(ramp(2, n, 3),) for n in (3, 5, 8)], executor)


def test_where_the_indexed_axes_go(executor):
    def fn(x, i):
        return x[0, :, i], x[i, :, i], x[:, i, i[:, None]], x[..., i.int()], x.gather(2, i.expand(1, 2, 2))

    assert_like_eager(fn, ramp(2, 3, 4), torch.tensor([1, 0]), executor=executor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.bool])
def test_duplicates_accumulate(executor, dtype):
    def fn(x, i, updates):
        return (
            x.index_put((i,), updates, accumulate=True),
            x.index_add(0, i, updates),
            x.index_put((i, i % 2), x[1, 0], True),
        )

    rows = torch.arange(600) % 3
    assert_like_eager(fn, ramp(4, 2, dtype=dtype), rows, (ramp(600, 2) % 5).to(dtype), executor=executor)


@pytest.mark.parametrize("include_self", [True, False])
def test_scatter_reductions_with_nan_and_a_smaller_index(executor, include_self):
    def fn(x, index, source):
        hows = "sum", "prod", "mean", "amax", "amin"
        return [x.scatter_reduce(1, index, source, how, include_self=include_self) for how in hows]

    source = ramp(3, 5)
    source[0, 1] = NAN
    assert_like_eager(fn, ramp(3, 4), torch.tensor([[0, 0, 2], [3, 1, 3]]), source, executor=executor)


def test_a_cache_update_is_one_scatter(executor):
    def fn(cache, positions, new):
        cache.index_copy_(2, positions, new)
        return cache.sum(2)

    compiled = assert_like_eager(fn, ramp(1, 2, 6, 3), torch.tensor([4, 5]), ramp(1, 2, 2, 3), executor=executor)
    (scatter,) = (node for node in compiled.graphs[0].graph.nodes if node.op.name == "scatter")
    assert scatter.inputs[0] in compiled.graphs[0].graph.inputs


def test_masks_select_some_none_or_all(executor):
    def fn(x):
        kept, y = x.masked_select(x > 0), x.clone()
        y[x > 0] = 1.5
        return kept * 2, kept.sum(), x[x[:, 0] > 0], x.nonzero(), y, x.masked_scatter(x > 0, -x)

    assert_each_like_eager(fn, [(ramp(3, 4) + shift,) for shift in (0, -20, 20)], executor)


def test_repeat_interleave_by_data(executor):
    calls = [(ramp(3), torch.tensor(counts)) for counts in ([2, 0, 3], [0, 0, 0], [0, 4, 0])]
    assert_each_like_eager(lambda x, counts: x.repeat_interleave(counts), calls, executor)


def test_data_that_a_loss_refuses(executor):
    p = torch.tensor([0.2, 1.0])
    assert_raises_like_eager(lambda a, b: F.binary_cross_entropy(a, b), (p, p), (p + 1, p), executor)


def test_too_short_a_source_for_masked_scatter(executor):
    x, source = ramp(6), ramp(3)
    assert_raises_like_eager(lambda x, mask: x.masked_scatter(mask, source), (x, x > 1), (x, x > -9), executor)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_that_are_empty_or_padded(executor, mode):
    def fn(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=1)

    table = ramp(5, 3)
    table[4, 0] = NAN
    assert_like_eager(fn, table, torch.tensor([0, 4, 1, 1, 4, 2, 1]), torch.tensor([0, 2, 2, 4]), executor=executor)
