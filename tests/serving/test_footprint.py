"""How much memory generated code plans for and touches. These count bytes, and time nothing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from fxlower.executors.native.loader import arenas
from tests.entries import ENTRIES, through
from tests.programs.models import lowered, reloaded
from tests.support import EXECUTORS, Compiled, pages_touched

pytestmark = pytest.mark.skipif("native" not in EXECUTORS, reason="it needs the native executor")


@pytest.fixture
def borrowed(monkeypatch):
    """The size of each call's arena."""
    sizes, borrow = [], arenas.ArenaPool.borrow
    monkeypatch.setattr(arenas.ArenaPool, "borrow", lambda pool, size: sizes.append(size) or borrow(pool, size))
    return sizes


def causal_attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


GREEDY = {
    "transposed convolution": (lambda: nn.ConvTranspose2d(16, 16, 9, padding=4), [(1, 16, 128, 128)]),
    "strided and transposed": (lambda: nn.ConvTranspose1d(8, 8, 61, 2, 7, 1, groups=2), [(2, 8, 20_000)]),
    "depthwise convolution": (lambda: nn.Conv2d(16, 16, 9, padding=4, groups=16), [(4, 16, 64, 64)]),
    "bilinear": (lambda: nn.Bilinear(100, 100, 100), [(2000, 100)] * 2),
}


@pytest.mark.parametrize("name", GREEDY)
def test_a_layer_and_its_gradients_need_a_few_times_their_operands(name, borrowed):
    make, shapes = GREEDY[name]
    model, inputs = make(), [torch.randn(shape, requires_grad=True) for shape in shapes]

    def results(run):
        y = run(*inputs)
        return [y, *torch.autograd.grad(y, [*inputs, model.weight], y.detach().sin())]

    for got, want in zip(results(Compiled(model, "native")), expected := results(model), strict=True):
        assert (got - want).abs().max() < 1e-4 * want.abs().max()
    assert max(borrowed) < 12 * sum(each.nbytes for each in expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_float64_attention_holds_the_scores_of_a_few_queries(dynamic, borrowed):
    x = torch.randn(1, 2, 2001, 8, dtype=torch.float64)
    assert_close(Compiled(causal_attention, "native", dynamic=dynamic)(x), causal_attention(x))
    assert max(borrowed) < 2001 * 2001 * 8 / 4


def test_an_arena_that_grows_frees_the_old_one_first(monkeypatch):
    pool, alive = arenas.ArenaPool(), []
    monkeypatch.setattr(arenas.Arena, "__del__", lambda arena: alive.pop(), raising=False)
    monkeypatch.setattr(
        arenas.Arena, "__init__", lambda arena, size: alive.append(vars(arena).update(size=size, others=len(alive)))
    )
    pool.give_back(pool.borrow(10))
    assert pool.borrow(100).others == 0


def add_to_rows(table, rows, x):
    table[rows] += x


def write_columns(table, rows, x):
    table.T[:, rows] = x.T


def recur(table, rows, x):
    for row in range(1, 9):
        table[row] += table[row - 1] * x[0]


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("write", [add_to_rows, write_columns, recur])
def test_a_write_touches_only_its_rows(write, entry):
    def table():
        return torch.frombuffer(arenas.HOST.new_pages(64 << 20), dtype=torch.float32).view(-1, 256)

    rest = torch.tensor([3, 900]), torch.ones(2, 256)
    run = through(entry, write, table(), *rest, dynamic=False)
    run(table(), *rest)
    got, want = table(), table()
    assert pages_touched(run, got, *rest) < 500
    write(want, *rest)
    assert_close(got[:1000], want[:1000])


class Cached(nn.Module):
    """`view` gives a layer's [batch, heads, rows, features] of the stored cache."""

    def __init__(self, shape, view, dtype):
        super().__init__()
        self.view, self.keys, self.values = view, torch.zeros(shape, dtype=dtype), torch.zeros(shape, dtype=dtype)

    def forward(self, x, places):
        for layer in range(2):
            keys, values = self.view(self.keys, layer), self.view(self.values, layer)
            keys[:, :, places] = values[:, :, places] = x.to(keys.dtype)
            mask = torch.arange(keys.shape[2]) <= places[:, None]
            x = F.scaled_dot_product_attention(x, keys.float(), values.float(), mask)
        return x


CAPACITY = 1 << 15
CACHES = {
    "layers in one tensor": ((2, 1, 2, CAPACITY, 64), lambda cache, layer: cache[layer], torch.float32),
    "bfloat16": ((1, 2, CAPACITY, 64), lambda cache, layer: cache, torch.bfloat16),
    "rows before heads": ((1, CAPACITY, 2, 64), lambda cache, layer: cache.transpose(1, 2), torch.float32),
}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("name", CACHES)
def test_a_step_over_a_cache_touches_what_is_filled(name, is_loaded, borrowed, tmp_path):
    model, calls = Cached(*CACHES[name]), [(torch.randn(1, 2, 1, 64), torch.tensor([at])) for at in range(3)]
    program = lowered(model, *calls[0])
    program = reloaded(program, tmp_path) if is_loaded else program
    program.new_session().run(*calls[0])
    assert pages_touched(lambda: program.new_session().run(*calls[0])) < 500
    assert max(borrowed) < 2 << 20
    session = program.new_session()
    np.testing.assert_allclose([session.run(*each) for each in calls], [model(*each) for each in calls], atol=1e-5)
