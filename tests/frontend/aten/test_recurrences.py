"""Recurrent layers, `scan`, and the triangular solve of a chunked delta rule."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.utils.rnn import pack_sequence

import fxlower
from tests.entries import ENTRIES, exported, through
from tests.support import assert_like_eager, aten_graph

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(5, 7, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(5, 7, 2),
    "relu": lambda: nn.RNN(5, 7, nonlinearity="relu", bias=False),
    "tanh": lambda: nn.RNN(5, 7, bidirectional=True),
}


@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_one_graph_serves_any_length(kind, executor):
    layer = LAYERS[kind]()
    compiled = fxlower.compile(copy.deepcopy(layer), executor=executor, fallback=False)
    for shape in [(6, 3, 5), (40, 2, 5), (2, 9, 5)]:
        torch.testing.assert_close(compiled(x := torch.randn(shape)), layer(x))
    assert len(fxlower.stats(compiled).graphs) == 1
    assert not fxlower.stats(compiled).graph_breaks


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_gradients(kind):
    layer, x = LAYERS[kind](), torch.randn(6, 3, 5, requires_grad=True)
    got, want = (
        torch.autograd.grad(run(x)[0].square().sum(), [x, *layer.parameters()])
        for run in (through("fxlower.compile", layer), layer)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@torch.no_grad()
def test_a_packed_recurrence_from_a_given_state(kind):
    layer = LAYERS[kind]()
    weights, op = list(layer.parameters()), getattr(torch, kind)
    settings = True, 2, 0.0, False, layer.bidirectional
    run = through("fxlower.compile", lambda rows, sizes, first: op(rows, sizes, first, weights, *settings))
    packed, first = pack_sequence([torch.randn(each, 5) for each in (7, 4, 4, 2)]), torch.randn(len(weights) // 4, 4, 7)
    first = (first, -first) if kind == "lstm" else first
    outputs, last = layer(packed, first)
    torch.testing.assert_close(run(*packed[:2], first), (outputs.data, *(last if kind == "lstm" else [last])))


class Packing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, sequences):
        return self.layer(pack_sequence(sequences, enforce_sorted=False))


@pytest.mark.parametrize(("kind", "is_inside"), [("lstm", True), ("gru", False), ("projected", False), ("tanh", True)])
@torch.no_grad()
def test_packed_sequences(kind, is_inside):
    model = Packing(LAYERS[kind]())
    compiled = copy.deepcopy(model)
    root = fxlower.compile(compiled if is_inside else compiled.layer, fallback=False)
    for lengths in [(4, 7, 4, 2), (3, 11, 9)]:
        sequences = [torch.randn(each, 5) for each in lengths]
        torch.testing.assert_close(compiled(sequences), model(sequences))
    assert [each.calls for each in fxlower.stats(root).graphs if "_recur" in each.function] == [2]


def test_gradients_of_packed_sequences():
    model, sequences = Packing(LAYERS["gru"]()), [torch.randn(each, 5, requires_grad=True) for each in (2, 5, 3)]
    compiled = fxlower.compile(copy.deepcopy(model), fallback=False)
    got, want = (
        torch.autograd.grad(each(sequences)[0].data.square().sum(), [*sequences, *each.parameters()])
        for each in (compiled, model)
    )
    torch.testing.assert_close(got, want)
    assert fxlower.stats(compiled).calls


@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_autocast_gives_eagers_dtypes(kind):
    layer, x = LAYERS[kind](), torch.randn(4, 3, 5)
    with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(enabled=False):
        torch.testing.assert_close(through("fxlower.compile", layer)(x), layer(x), atol=0.03, rtol=0)


@torch.no_grad()
def test_an_lstm_that_torch_has_exported_or_decomposed():
    layer, x = LAYERS["lstm"]().eval(), torch.randn(3, 6, 5)
    for graph in (exported(layer, x, dynamic=False), aten_graph(layer, x, metadata=True)):
        torch.testing.assert_close(fxlower.lower(graph, fallback=False).run(x), layer(x))


@pytest.mark.parametrize("entry", ENTRIES)
@torch.no_grad()
def test_scan(entry, executor):
    weight = torch.randn(4, 4)

    def run(first, xs, weight):
        return scan(lambda state, x: ((state @ weight + x).tanh(), state.sum(1)), first, xs, reverse=True)

    compiled = through(entry, run, torch.randn(3, 4), torch.randn(5, 3, 4), weight, executor=executor)
    for length in (5, 11):
        state, xs, sums = torch.randn(3, 4), torch.randn(length, 3, 4), []
        got = compiled(state, xs, weight)
        for x in xs.flip(0):
            sums.insert(0, state.sum(1))
            state = (state @ weight + x).tanh()
        torch.testing.assert_close(got, (state, torch.stack(sums)))


@pytest.mark.parametrize("size", [0, 3, 19])
def test_triangular_systems(size, executor):
    def solve(a, b):
        flags = itertools.product([False, True], repeat=2)
        return [
            torch.linalg.solve_triangular(a, b if left else b.mT, upper=upper, left=left, unitriangular=upper == left)
            for upper, left in flags
        ]

    a = torch.randn(2, 1, size, size) / 8 + torch.eye(size)
    assert_like_eager(solve, a, torch.randn(3, size, 5), executor=executor, dynamic=size == 19)
