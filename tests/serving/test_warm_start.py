"""What a later compilation can reuse of an earlier one, and what it must not."""

import functools
import io
import sys
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxlower
from fxlower.adapter import compiled as compilation
from fxlower.executors.native import executor as native
from fxlower.frontend.capture import aot
from fxlower.frontend.capture.eager_strides import BEFORE_CAPTURE
from fxlower.pipeline import progress
from tests.support import Compiled, assert_like_eager

needs_native = pytest.mark.skipif(not native.available(), reason="only native code is cached")
pytestmark = pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")


@pytest.fixture
def stages_run(monkeypatch, tmp_path):
    monkeypatch.setenv("FXLOWER_CACHE_DIR", str(tmp_path / "cache"))
    runs, run_stages = [], compilation.run_stages
    monkeypatch.setattr(compilation, "run_stages", lambda *args: runs.append(None) or run_stages(*args))
    return runs


def again(function, *args, **how):
    torch.compiler.reset()
    return Compiled(function, "native", **how)(*args)


@needs_native
@pytest.mark.parametrize("options", [{}, {"freeze": True}, {"precision": "int8"}, {"dynamic": True}], ids=str)
@torch.no_grad()
def test_a_graph_seen_before_passes_no_stage_and_runs_its_own_weights(options, stages_run):
    first, second, x = nn.Linear(64, 32), nn.Linear(64, 32), torch.randn(3, 64)
    again(first, x, **options)
    count = len(stages_run)
    assert_close(again(second, x, **options), second(x), rtol=0, atol=0.03 if "precision" in options else 1e-5)
    assert len(stages_run) == count > 0


@needs_native
def test_graphs_that_differ_in_little_share_no_code(stages_run):
    def function(x, scale, literal, row):
        y = x * scale + torch.tensor([1.0, literal])
        return y, y[row], torch.rand(2).lt(row)

    x = torch.randn(2, 2)
    for args in [(x, 2, 0.0, 0), (x, 3, 0.0, 0), (x * 0, 2, -0.0, 0), (x, 2, 0.0, 1), (x.t(), 2, 0.0, 0)] * 2:
        assert_close(again(function, *args, fallback=True), function(*args), rtol=0, atol=0)


@pytest.fixture
def captures(monkeypatch, tmp_path):
    """The graphs that reach AOTAutograd."""
    monkeypatch.setenv("FXLOWER_CACHE_DIR", str(tmp_path / "cache"))
    graphs, capture = [], aot.capture
    monkeypatch.setattr(aot, "capture", lambda module, *rest: graphs.append(module) or capture(module, *rest))
    return graphs


def restarted(function, **how):
    torch.compiler.reset()
    return Compiled(function, fallback=True, **how)


@torch.no_grad()
def test_a_graph_seen_before_is_not_traced_again(captures, executor):
    def function(x, counter):
        counter.add_(1)
        return torch.linalg.det(x @ x.T), x.sin()[1:]

    for rows in (3, 5):
        args = torch.randn(rows, 7), torch.zeros(())
        assert_like_eager(function, *args, compiled=restarted(function, executor=executor, dynamic=True))
    assert len(captures) == 1


@torch.no_grad()
def test_the_guards_that_tracing_added_come_back_with_it(captures, monkeypatch):
    """Here tracing alone branches on the size, as some of PyTorch's decompositions do."""
    monkeypatch.setitem(BEFORE_CAPTURE, torch.ops.aten.sin.default, lambda x: x + 1 if x.shape[0] > 5 else x - 1)
    for lengths, traced in (([9], 1), ([8, 3, 7], 2), ([4], 3), ([4, 9], 4)):
        compiled = restarted(torch.sin, dynamic=True)
        assert [compiled(torch.zeros(n))[0].item() for n in lengths] == [1 if n > 5 else -1 for n in lengths]
        assert len(captures) <= traced
    assert len(captures) < 6


@torch.no_grad()
def test_what_a_trace_depends_on_is_in_its_key(captures):
    x = torch.arange(4).view(2, 2)
    assert restarted(lambda x: x / 3)(x).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert restarted(lambda x: x / 3)(x).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    for is_on in (False, True):
        with torch.autocast("cpu", enabled=is_on):
            assert (restarted(torch.mm)(x * 1.0, x * 1.0).dtype is torch.bfloat16) == is_on
    for factor in (2, 3):
        scaled = torch.compiler.allow_in_graph(
            functools.wraps(torch.nn.functional.relu)(eval(f"lambda x: x * {factor}"))
        )
        assert restarted(lambda x, scaled=scaled: scaled(x))(x)[0, 1] == factor


def written_and_viewed(x, counter, weight):
    counter.add_(1)
    y = nn.functional.linear(x, weight).relu()
    return y, y.t()[1:], x[0], torch.linalg.det(weight)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_function_is_compiled_ahead_saved_and_loaded(executor, dynamic, tmp_path):
    def arguments(rows):
        return torch.arange(rows * 4.0).reshape(rows, 4), torch.zeros(()), torch.eye(4) - 0.1

    how = {"backend": "fxlower", "fullgraph": True, "dynamic": dynamic, "options": {"executor": executor}}
    compiled = torch.compile(written_and_viewed, **how).aot_compile((arguments(3), {}))
    compiled.save_compiled_function(tmp_path / "function")
    torch.compiler.reset()
    with (tmp_path / "function").open("rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    for function, rows in ((compiled, 3), (loaded, 5 if dynamic else 3)):
        args = arguments(rows)
        with torch.profiler.profile() as profile:
            results = function(*args)
        assert f"fxlower::{executor}" in {event.name for event in profile.events()}
        assert_close(results, written_and_viewed(*arguments(rows)))
        assert (args[1], results[2].data_ptr()) == (1, args[0].data_ptr())


def test_training_is_not_compiled_ahead():
    compiled = torch.compile(lambda x: x.sin(), backend="fxlower", fullgraph=True)
    with pytest.raises(ValueError, match="aot_compile is for inference"):
        compiled.aot_compile(((torch.ones(2, requires_grad=True),), {}))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_is_shown_on_a_terminal_only(is_terminal, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    def slowly(*args):
        while is_terminal and "interpret" not in screen.getvalue():
            time.sleep(0.01)
        return lower_typed(*args)

    exported, lower_typed = (
        torch.export.export(nn.ReLU(), (torch.ones(2),)),
        sys.modules[fxlower.lower.__module__].lower_typed,
    )
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr("fxlower.programs.lowering.lower_typed", slowly)
    fxlower.lower(exported)
    assert ("fxlower is compiling" in screen.getvalue()) == screen.getvalue().endswith("\r\x1b[K") == is_terminal
