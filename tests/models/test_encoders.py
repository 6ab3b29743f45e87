"""Text, vision and audio encoders compile as one graph, with no fallback, to eager's results."""

import pytest
import torch

from benchmarks import workloads
from benchmarks.measure import relative_error
from tests.models import zoo
from tests.models.tasks import work_and_tasks
from tests.support import EXECUTORS, Compiled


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
def test_pretrained_workload(name, executor):
    assert_compiles_whole(workloads.load(name), executor)


@pytest.mark.parametrize("executor", EXECUTORS[2:])
@pytest.mark.parametrize("name", ["bert-1x128", "vit-base", "resnet50"])
def test_large_kernels_have_tasks_for_many_threads(name, executor, monkeypatch):
    kernels = work_and_tasks(64, monkeypatch)
    assert_compiles_whole(workloads.load(name), executor)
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
