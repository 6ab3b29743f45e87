"""A slice of the sweep of generated programs, and one program for each kind of fault that it has found."""

import collections

import pytest
import torch
import torch.nn.functional as F

from fxlower import FallbackWarning
from fxlower.adapter.fallbacks import FallbackError
from fxlower.frontend.capture.aot import capture
from tests.aliasing.entries import failures_survived
from tests.aliasing.sweep import compare
from tests.entries import ENTRIES
from tests.support import EXECUTORS, Compiled, assert_like_eager

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")


def ramp(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape)


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_generated_programs(first):
    calls = collections.Counter()
    for seed in range(first, first + 10):
        assert compare(seed, EXECUTORS[seed % len(EXECUTORS)], calls) is None
    assert calls["compiled"] > calls["in PyTorch"]


@pytest.mark.parametrize("entry", ENTRIES)
def test_generated_programs_through_each_entry_with_calls_that_fail(entry):
    assert sum(failures_survived(seed, entry, EXECUTORS[seed % len(EXECUTORS)]) for seed in range(24)) > 5


@pytest.mark.parametrize("seed", [2598, 2665, 4463])
def test_returned_views_that_autograd_would_rebuild_wrongly(seed):
    assert compare(seed, "numpy", collections.Counter()) is None


@pytest.mark.parametrize("windows", [lambda x: x.unfold(0, 2, 1), lambda x: (x * 1).as_strided((4, 2), (1, 1))])
def test_a_piece_of_overlapping_windows_has_eagers_gradient(windows):
    x = ramp(5).requires_grad_()
    with pytest.warns(FallbackWarning, match="a piece of windows"):
        piece, _ = Compiled(lambda x: (windows(x).split(2)[0], x.sum()), fallback=True, may_refuse=True)(x * 1)
    piece.backward(ramp(2, 2))
    assert x.grad.tolist() == [1, 5, 4, 0, 0]


def test_the_generator_finds_a_lost_offset(monkeypatch):
    monkeypatch.setitem(capture.__globals__, "rebase_returned_views", lambda *_: None)
    assert any(compare(seed, "numpy", collections.Counter()) for seed in range(200))


def right_half(x):
    half = x.shape[1] // 2
    x[:, half:] = x[:, :half] * 2
    return x[:, half:]


COMPILED = {
    "a view of a written input": right_half,
    "a view after arithmetic in place": lambda x: x.add_(1)[x.shape[0] // 2 :],
    "as_strided after an unsafe view": lambda x: aten._unsafe_view(x[1:], [-1]).as_strided([4], [1], 0),
    "a write through dropout that does nothing": lambda x: F.dropout(x, training=False).add_(1),
    "a write keeps a permuted layout": lambda x: (x.t() + 1).tril_(),
    "`out` keeps its layout": lambda x: torch.add(x.view(4, -1).t(), 1, out=x * 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_on_an_input_with_an_offset(name, dynamic, executor):
    assert_like_eager(COMPILED[name], ramp(5, 4)[1:], executor=executor, dynamic=dynamic)


def test_rrelu_in_place_keeps_a_permuted_layout():
    assert_like_eager(lambda x: F.rrelu(x.t() - 9, inplace=True), ramp(5, 4), fallback=True)


def free_then_add(x):
    y = (z := x.clone()) * 2
    z.untyped_storage().resize_(0)
    return y + x


IN_PYTORCH = {
    "reaches into the storage": lambda x: F.dropout(x, 0).add_(10).as_strided([3], [1], 1) * 1,
    "without autograd's knowledge": lambda x: aten._unsafe_view(x, [-1]).add_(1) + 1,
    "elements overlap": lambda x: x.expand(2, -1, -1)[0].add_(1) + x,
    "windows of `unfold`": lambda x: x.unfold(1, 3, 3).zero_() + 1,
    "resizes a tensor's storage": free_then_add,
    "`as_strided` of a view": lambda x: (x + 1).t().as_strided([2, 2], [2, 1]).zero_() + 1,
}


@pytest.mark.parametrize("reason", IN_PYTORCH)
def test_what_cannot_be_functionalized_runs_in_pytorch(reason):
    with pytest.warns(FallbackWarning, match=f"whole graph.*{reason}.*test_programs.py"):
        assert_like_eager(IN_PYTORCH[reason], ramp(5, 4)[1:], fallback=True, may_refuse=True)
    torch.compiler.reset()
    with pytest.raises(FallbackError, match=reason):
        Compiled(IN_PYTORCH[reason])(ramp(5, 4)[1:])


@pytest.mark.parametrize(
    ("columns", "write"),
    [
        (slice(None), lambda x: x[0].detach().mul_(2)),
        (slice(None, None, 2), lambda x: x.flatten()[1:].mul_(2)),
        (slice(None), lambda x: x.mul_(2).chunk(2)[1]),
    ],
    ids=["detached", "with gaps", "a piece"],
)
def test_a_write_to_an_input_with_a_history(columns, write):
    def outcome(run):
        base = (leaf := ramp(3, 4).requires_grad_()) * 1
        result = run(base[:, columns])
        is_view = result.untyped_storage() is base.untyped_storage()
        return base, is_view, torch.autograd.grad(base.sum() + result.sum(), leaf)

    torch.testing.assert_close(outcome(Compiled(write, fallback=True, may_refuse=True)), outcome(write))


def test_an_input_in_onednns_layout():
    with pytest.warns(FallbackWarning, match="oneDNN"):
        result = torch.compile(lambda x: (x * 2).to_dense() + 1, backend="fxlower")(ramp(2, 3).to_mkldnn())
    torch.testing.assert_close(result, ramp(2, 3) * 2 + 1)


@pytest.mark.parametrize("starts", [(6, 2, 1, 6), (2, 6, 1)], ids=["apart at first", "overlapping at first"])
def test_only_calls_with_overlapping_inputs_run_in_pytorch(starts, executor):
    def fn(a, b):
        return a.add_(1) * b

    compiled, whole = Compiled(fn, executor, fallback=True, may_refuse=True), ramp(10)
    for start in starts:
        assert_like_eager(fn, whole[:4], whole[start : start + 4], compiled=compiled)
    assert compiled.runs == starts.count(6)
    assert len(compiled.graphs) == len(compiled.refusals) == 1


def test_overlap_is_seen_between_storages():
    array = ramp(6).numpy()
    compiled = Compiled(lambda a, b: a.add_(1) * b, fallback=True, may_refuse=True)
    assert compiled(torch.from_numpy(array[:4]), torch.from_numpy(array[2:])).tolist() == [8, 15, 20, 30]


@pytest.mark.parametrize("training", [False, True])
def test_unused_ops_still_draw_and_raise(training, executor):
    def fn(x, index):
        torch.rand(3)
        x[index] + 1
        return x * torch.rand(4)

    compiled, x = Compiled(fn, executor, fallback=True), ramp(4).requires_grad_(training)
    assert_like_eager(fn, x, torch.tensor([1]), compiled=compiled)
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([4]))
    if training:
        y, state = compiled(x, torch.tensor([1])), torch.get_rng_state()
        y.sum().backward()
        assert torch.equal(state, torch.get_rng_state())
