"""What is compiled goes away again, and weights may be larger than 2 GiB."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from fxlower.runtime import steps
from tests.support import Compiled


@pytest.fixture
def executables(monkeypatch):
    """Those that are alive. Each owns its code, its session and its frozen weights."""
    references, original = [], steps._Run.__init__

    def load(run, *args):
        original(run, *args)
        references.append(weakref.ref(run._executable))

    def alive():
        gc.collect()
        return sum(reference() is not None for reference in references)

    monkeypatch.setattr(steps._Run, "__init__", load)
    return alive


def warmed_up(model, **options):
    compiled = torch.compile(model, backend="fxlower", fullgraph=True, options=options)
    with torch.no_grad():
        compiled(torch.randn(4, 32))
    return compiled


@pytest.mark.parametrize("freeze", [False, True], ids=["in place", "frozen"])
def test_reset_releases_what_was_compiled(executor, executables, freeze):
    compiled = warmed_up(nn.Linear(32, 32), executor=executor, freeze=freeze)
    assert executables() == 1
    torch.compiler.reset()
    assert executables() == 0
    del compiled


def test_frozen_weights_go_with_their_model(executor, executables):
    first, second = (warmed_up(nn.Linear(32, 32), executor=executor, freeze=True) for _ in range(2))
    assert executables() == 2
    del first
    assert executables() == 1
    del second
    assert executables() == 0


def test_no_model_or_input_is_kept_alive(executor):
    model, x = nn.Linear(32, 32), torch.randn(4, 32)
    compiled = warmed_up(model, executor=executor)
    with torch.no_grad():
        references = [weakref.ref(each) for each in (model.weight, x, compiled(x))]
    del model, compiled, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


class Tied(nn.Module):
    """Its table has 2.1 GiB. Pages that are never written cost no memory."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.from_numpy(np.zeros((2**17 + 2**13, 4096), np.float32)))
        self.table[-2:].normal_()

    def forward(self, ids):
        return nn.functional.embedding(ids, self.table) @ self.table.T


def assert_reads_the_last_rows(executor, **options):
    model = Tied()
    result = Compiled(model, executor, **options)(torch.tensor([len(model.table) - 1]))
    torch.testing.assert_close(result[0, -3:], model.table[-3:] @ model.table[-1], rtol=1e-4, atol=1e-3)


def test_weights_over_two_gibibytes(executor):
    assert_reads_the_last_rows(executor)


def test_frozen_weights_are_not_limited_by_protobuf():
    assert_reads_the_last_rows("onnx", freeze=True)
