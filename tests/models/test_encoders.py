"""Text, vision and audio encoders compile as one graph, with no fallback, to eager's results."""

import dataclasses

import pytest
import torch

from benchmarks import workloads
from benchmarks.measure import relative_error
from fxlower.dynamo.compilation import compile_captured
from fxlower.executors.choice import executor_named
from fxlower.options import Options
from tests.models import zoo
from tests.models.tasks import work_and_tasks
from tests.support import EXECUTORS, Compiled

MANY_THREADS = "bert-1x128", "vit-base", "resnet50"
"""Each of their large kernels must have tasks for 64 threads."""


@torch.no_grad()
def assert_compiles_whole(workload, executor, **how):
    compiled = Compiled(workload.model, executor, **how)
    assert relative_error(compiled(*workload.args), workload.model(*workload.args)) < 1e-4
    assert len(compiled.graphs) == 1
    return compiled


@pytest.mark.parametrize("name", zoo.ENCODERS)
def test_architecture(name, executor):
    assert_compiles_whole(zoo.ENCODERS[name](), executor)


@pytest.mark.parametrize("name", workloads.MAIN)
@torch.no_grad()
def test_pretrained_workload(name, monkeypatch):
    """Tracing takes most of the time, so Dynamo's one graph goes to each executor in turn."""
    model, args = workloads.load(name)
    expected, runs = model(*args), []
    kernels = work_and_tasks(64, monkeypatch) if name in MANY_THREADS and "native" in EXECUTORS else None

    def on_each_executor(compiled):
        functions = [dataclasses.replace(compiled, executor=executor_named(each)).function() for each in EXECUTORS]
        return lambda operands: runs.extend(function(operands) for function in functions) or runs[-1]

    options = Options.parse({"fallback": False})
    torch.compile(model, backend=lambda *traced: compile_captured(*traced, options, on_each_executor), fullgraph=True)(
        *args
    )
    assert [relative_error(result, expected) < 1e-4 for (result,) in runs] == [True] * len(EXECUTORS)
    if kernels is not None:
        large = {each for each in kernels if each[1] >= 25e6}  # Multiply-adds: about a quarter of a millisecond.
        assert large
        assert not [each for each in large if each[2] < 64]


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_frozen(name, executor):
    assert_compiles_whole(zoo.ENCODERS[name](), executor, freeze=True)


@pytest.mark.parametrize("name", ["t5: relative position bias", "convnext: depthwise"])
def test_symbolic_sizes(name, executor):
    model, args = workload = zoo.ENCODERS[name]()
    compiled = assert_compiles_whole(workload, executor, dynamic=True)
    others = [torch.cat([arg, arg[:1]])[..., 3:].contiguous() for arg in args]
    with torch.no_grad():
        assert relative_error(compiled(*others), model(*others)) < 1e-4
    assert len(compiled.graphs) == 1
