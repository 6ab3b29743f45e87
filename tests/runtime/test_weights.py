"""The next call sees every change to the weights, frozen or not."""

import contextlib
import gc
import mmap
import tracemalloc
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import fxlower
from fxlower.pipeline import stages
from tests.support import Compiled, assert_like_eager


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
    "one element through data": lambda model: model[3].weight.data[1, 5].add_(3),
    "the storage": lambda model: model[3].bias.untyped_storage().copy_(torch.randn(4).untyped_storage()),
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
    made, prepare = [], stages.prepare

    def watched(*args):
        arrays = prepare(*args)
        made.extend(map(weakref.ref, arrays))
        return arrays

    monkeypatch.setattr(stages, "prepare", watched)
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


def test_a_constant_matrix_is_prepared_as_real_memory(executor):
    assert_like_eager(lambda x: nn.functional.linear(x, torch.ones(5, 18)), torch.randn(3, 18), executor=executor)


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


def mapped(weight, folder):
    safetensors.torch.save_file({"weight": weight}, folder / "weights")
    return safetensors.torch.load_file(folder / "weights")["weight"]


MEMORIES = {
    "torch's": lambda weight, folder: weight,
    "a mapped file": mapped,
    "shared": lambda weight, folder: weight.share_memory_(),
    "numpy's": lambda weight, folder: torch.from_numpy(weight.numpy().copy()),
    "part of a storage": lambda weight, folder: torch.cat([weight, weight])[len(weight) :],
}


@pytest.mark.parametrize("memory", MEMORIES)
@torch.no_grad()
def test_a_dense_write_is_seen_in_any_memory_by_every_graph_and_copied_once(memory, tmp_path, copies):
    model, x = nn.Linear(64, 64, bias=False), torch.randn(2, 64)
    model.weight.data = MEMORIES[memory](model.weight.data, tmp_path)
    first, second = Compiled(lambda x: model(x), freeze=True), Compiled(lambda x: model(x) + 0, freeze=True)
    for _ in range(3):
        torch.testing.assert_close([first(x), second(x), first(x)], [model(x)] * 3)
        model.weight.data += torch.randn(64, 2) @ torch.randn(2, 64) / 16  # As peft merges an adapter.
    assert len(set(map(id, copies))) == 3


@pytest.mark.parametrize("named", [lambda model: [model], lambda model: [model.weight], lambda model: []])
@torch.no_grad()
def test_a_sparse_write_that_torch_does_not_count_is_seen_after_refresh(named):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    compiled, array = Compiled(model, freeze=True), model.weight.detach().numpy()
    for row in range(3):
        torch.testing.assert_close(compiled(x), model(x))
        array[row, 7] += 1
        fxlower.refresh(*named(model))


@torch.no_grad()
def test_watching_leaves_a_weight_as_it_was(tmp_path):
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    on_disk = np.memmap(tmp_path / "weight", np.float32, "w+", shape=(64, 64))
    model.weight.data, address = torch.from_numpy(on_disk), model.bias.data_ptr()
    compiled = Compiled(model, freeze=True)
    compiled(x)
    model.weight.fill_(2)
    assert (on_disk == 2).all()
    assert model.bias.data_ptr() == address
    model.bias.untyped_storage().resize_(4096)
    torch.testing.assert_close(compiled(x), model(x))


@torch.no_grad()
def test_new_data_at_the_old_address():
    model, x = nn.Linear(512, 512, bias=False), torch.ones(1, 512)
    compiled = Compiled(model, freeze=True)
    for row in range(0, 12, 2):
        torch.testing.assert_close(compiled(x), model(x))
        for each in (row, row + 1):
            model.weight.data = model.weight.data.index_fill(0, torch.tensor([each]), 0)


@torch.no_grad()
def test_frozen_weights_can_be_swapped():
    model, x = nn.Linear(8, 8), torch.ones(1, 8)
    compiled = torch.compile(model, backend="fxlower", fullgraph=True, options={"freeze": True})
    compiled(x)
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.randn(8, 8)))
    torch.testing.assert_close(compiled(x), model(x))


@torch.no_grad()
def test_weights_at_odd_addresses_are_sampled_where_they_lie():
    """As those of an old safetensors file are. What lies between two weights may not be there to read."""
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), torch.randn(20, 32)
    memory = mmap.mmap(-1, 1 << 26)
    for layer, offset in zip(model, (1, 1 + (1 << 25)), strict=False):
        odd = torch.frombuffer(memory, dtype=torch.float32, count=32 * 32, offset=offset).view(32, 32)
        layer.weight = nn.Parameter(odd.copy_(layer.weight))
    compiled = torch.compile(model, backend="fxlower", options={"precision": "int8"})
    for layer in model:
        before = compiled(x)
        layer.weight.data.mul_(2)
        assert (compiled(x) - model(x)).norm() < 0.1 * (before - model(x)).norm()
    tracemalloc.start()
    compiled(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20
