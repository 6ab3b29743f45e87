"""The next call sees every change to the weights, frozen or not."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn

import fxlower
from tests.support import Compiled


def new_model():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 4)
    return nn.Sequential(*layers).eval().to(memory_format=torch.channels_last)


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


def replace_data(model):
    model[3].weight.data = torch.randn(4, 12)


def write_through_numpy(model):
    model[0].weight.detach().numpy()[...] *= 2


CHANGES = {
    "in place": lambda model: model[3].weight.mul_(2),
    "one element": lambda model: model[3].weight[2, 7].add_(5),
    "through data": lambda model: model[3].bias.data.add_(1),
    "new data": replace_data,
    "a buffer": lambda model: model[1].running_mean.data.add_(1),
    "state dict": lambda model: model.load_state_dict(new_model().state_dict()),
    "assigned state dict": lambda model: model.load_state_dict(new_model().state_dict(), assign=True),
    "fused optimizer": fused_step,
    "numpy": write_through_numpy,
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changes_are_seen(executor, freeze, mode):
    model, x = new_model(), torch.randn(2, 2, 4, 4)
    compiled = Compiled(model, executor, freeze=freeze)
    with mode():
        before = compiled(x)
    for name, change in CHANGES.items():
        with torch.no_grad():
            change(model)
        with mode():
            after = compiled(x)
            torch.testing.assert_close(after, model(x), msg=lambda text, name=name: f"{name}: {text}")
        assert not torch.allclose(after, before), name
        before = after


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_made_in_inference_mode(executor, freeze):
    with torch.inference_mode():
        model, x = new_model(), torch.randn(2, 2, 4, 4)
        compiled = Compiled(model, executor, freeze=freeze)
        compiled(x)
        model[3].weight.mul_(2)
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_instances_share_a_graph_but_no_weights(executor, freeze):
    compiled, x = Compiled(lambda model, x: model(x), executor, freeze=freeze), torch.randn(2, 2, 4, 4)
    for model in [new_model(), new_model()] * 2:
        torch.testing.assert_close(compiled(model, x), model(x))
    assert len(compiled.graphs) == 1


@pytest.fixture
def copies(monkeypatch):
    """Weak references to the copies that freezing makes."""
    made, to_array = [], fxlower.pipeline.stages.to_array

    def watched(tensor):
        array = to_array(tensor).copy()
        made.append(weakref.ref(array))
        return array

    monkeypatch.setattr(fxlower.pipeline.stages, "to_array", watched)
    return made


@pytest.mark.parametrize("ending", ["the model goes", "reset"])
@torch.no_grad()
def test_weights_are_frozen_once_and_let_go(copies, ending):
    compiled = torch.compile(
        lambda model, x: model(x), backend="fxlower", options={"executor": "numpy", "freeze": True}
    )
    model = nn.Linear(100, 100)
    for _ in range(3):
        compiled(model, torch.ones(2, 100))
    assert len(copies) == 2
    assert any(copy() is not None for copy in copies)
    if ending == "reset":
        torch.compiler.reset()
    else:
        del model
    gc.collect()
    assert all(copy() is None for copy in copies)


@pytest.mark.parametrize(("freeze", "grad"), [(False, torch.no_grad), (True, contextlib.nullcontext)])
def test_nothing_is_copied_by_default_or_in_training(copies, freeze, grad):
    with grad():
        Compiled(new_model(), freeze=freeze)(torch.randn(2, 2, 4, 4))
    assert not copies


def test_a_fused_step_on_a_few_rows_is_seen():
    table, ids = nn.Embedding(1000, 4), torch.tensor([123])
    compiled = Compiled(table, freeze=True)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(compiled(ids), table(ids))
        table(ids).sum().backward()
        torch.optim.Adam(table.parameters(), lr=0.1, fused=True).step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_buffer_that_changes_stops_being_frozen(copies, mode):
    with mode():
        model = nn.Linear(2, 2, bias=False)
        model.register_buffer("cache", torch.zeros(1000, 2))
        compiled = Compiled(lambda model: model(model.cache).sum(), freeze=True)
        for row in range(1, 6):
            model.cache[row] = 1
            torch.testing.assert_close(compiled(model), model(model.cache).sum())
    assert len(copies) <= 3


def test_a_frozen_program_sees_new_strides():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    program = fxlower.lower(torch.export.export(model, (x,)), executor="numpy", freeze=True)
    program(x)
    model.weight.data = model.weight.data.t()
    torch.testing.assert_close(program(x), (model(x),))
