"""A `nonzero` in the middle of a run, whose count the later kernels take as a size."""

import numpy as np
import pytest
import torch

import fxlower
from fxlower import ops
from fxlower.executors.native.loader.arenas import ArenaPool
from fxlower.ir import DType, dims
from tests.entries import Calls, exported
from tests.executors.graphs import assert_same
from tests.executors.native.harness import random, results
from tests.support import assert_like_eager


def nonzero(mask):
    return mask.apply(ops.Nonzero(dims.show(mask.sizes.fresh())))


def rows_where(x, mask):
    found = nonzero(mask)
    return x.take(0, found.reshape([found.shape[0]]))


def first_true(count, length):
    return np.random.default_rng(count).permutation(length) < count


def assert_gives(function, arrays, expected, **tolerance):
    for is_symbolic in (False, True):
        for each in results(function, arrays, is_symbolic):
            assert_same(each, list(map(np.asarray, expected)), **tolerance)


@pytest.mark.parametrize("counts", [(0, 1), (7, 64), (65, 3), (70, 300), (300, 300)])
def test_counts_within_their_room_and_beyond(counts):
    """The first selection is still wanted after the second has had its memory moved."""

    def function(x, weight, first, second):
        a, b = (rows_where(x, mask) @ weight.swap_axes(0, 1) for mask in (first, second))
        return (a @ b.swap_axes(0, 1)).map("tanh").reduce("sum", [0, 1]), ops.concat([a, b], 0).reduce("sum", [0])

    x, weight, masks = random(300, 24), random(20, 24) / 24, [first_true(count, 300) for count in counts]
    a, b = (x[mask] @ weight.T for mask in masks)
    expected = np.tanh(a @ b.T).sum(keepdims=True), np.concatenate([a, b]).sum(0, keepdims=True)
    assert_gives(function, (x, weight, *masks), expected, atol=2e-3)


@pytest.mark.parametrize("shape", [(5,), (3, 1, 70), (2, 0, 3)])
def test_coordinates_come_in_order(shape):
    def function(mask):
        found = nonzero(mask)
        return (found * ops.iota(mask.builder, found.shape[0]).unsqueeze(1)).reduce("sum", [0])

    mask = random(*shape, dtype=DType.BOOL)
    found = np.argwhere(mask)
    for each in results(function, [mask], symbolic=True):
        assert_same(each, [(found * np.arange(len(found))[:, None]).sum(0, keepdims=True)])


def test_arithmetic_on_counts():
    def function(first, second):
        a, b = (nonzero(mask).shape[0] for mask in (first, second))
        wanted = a * b - first.shape[0], dims.floor_div(a - b, 7), dims.minimum(a, b)
        return tuple(ops.emit(first.builder, ops.DimValue(each)) for each in wanted)

    assert_gives(function, [first_true(2, 99), first_true(20, 99)], [-59, -3, 2])


def steps_of(function, *args):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = assert_like_eager(function, *args, executor="native", dynamic=True)
    return [name.removeprefix("fxlower::") for name in compiled.graphs[0].observer.steps if "check" not in name]


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda x: x[x > 0].exp().mean(), ["native"]),
        (lambda x: x[x[:, 0] > 0].softmax(0).square().sum(0) + x[x[:, 1] > 0].cumsum(0).sum(0), ["native"]),
        (lambda x: x[x > 0].exp(), ["native", "nonzero", "native"]),
        (lambda x: x[x > 0][:5].sum(), ["native", "nonzero", "native"]),
    ],
)
def test_python_finds_only_a_count_that_it_needs(function, steps):
    assert steps_of(function, torch.randn(200, 3, dtype=torch.float64)) == steps


def test_a_later_step_gets_the_count():
    def function(x):
        count = (x > 0).nonzero().shape[0]
        return x[x < -1].exp() * count

    assert steps_of(function, torch.randn(200)).count("nonzero") == 1


def test_a_failure_after_a_move_writes_nothing():
    def function(x, places, total):
        total += x[places[places != 0]].sum()

    x, places, total = torch.ones(9), torch.ones(500, dtype=torch.int64), torch.zeros(())
    program = fxlower.lower(exported(Calls(function), x, places, total), executor="native")
    places[-1] = 9
    with pytest.raises(IndexError):
        program(x, places, total)
    assert total == 0
    places[-1] = 0
    program(x, places, total)
    assert total == 499


def test_a_call_with_the_same_sizes_needs_no_move(monkeypatch):
    x, borrow, borrowed = torch.rand(1000), ArenaPool.borrow, []
    program = fxlower.lower(exported(Calls(lambda x: x[x > 0.5].sum()), x), executor="native")
    monkeypatch.setattr(ArenaPool, "borrow", lambda *args: borrowed.append(args) or borrow(*args))
    for arenas in (2, 3):
        torch.testing.assert_close(program.run(x), x[x > 0.5].sum())
        assert len(borrowed) == arenas
