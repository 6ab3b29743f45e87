"""An artifact is plain data, and runs in a process that has neither torch, sympy nor the generator."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from fxlower.adapter.compiled import compile_graph
from fxlower.adapter.frozen import Frozen
from fxlower.frontend import lower_typed, source_of
from fxlower.options import Options
from fxlower.runtime import formulas
from tests.support import EXECUTORS

LOADER = """
import pickle, sys
import numpy as np
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.function import LoadedFunction

artifact, calls, weights = pickle.load(sys.stdin.buffer)
function, outcomes = LoadedFunction(artifact, Arrays(threads=3)), []
for ids in calls:
    try:
        outcomes.append(function([ids, *weights]))
    except Exception as error:
        outcomes.append(f"{type(error).__name__}: {error}")
unwanted = ("torch", "sympy", "fxlower.ir", "fxlower.executors.native.codegen")
sys.stdout.buffer.write(pickle.dumps((outcomes, [name for name in unwanted if name in sys.modules])))
"""


class EveryKindOfStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(50, 64), nn.Linear(64, 256)

    def forward(self, ids):
        x = self.linear(self.table(ids)).sin()
        x = torch.cond(ids.sum() > 100, lambda x: x.exp(), lambda x: x.abs().log1p(), (x,))
        return x.topk(3).indices, x[ids > 20], x[: ids.min().item() % 2].sum()


@pytest.mark.skipif("native" not in EXECUTORS, reason="only the native executor's code is plain data")
@torch.no_grad()
def test_a_whole_plan_runs_on_arrays_without_the_compiler():
    model = EveryKindOfStep()
    exported = torch.export.export(model, (torch.arange(9),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    source = source_of(exported)
    compiled = compile_graph(lambda: lower_typed(source, ()), Options("native", fallback=False))
    artifact, foreign = compiled.plan(compiled.settings(Frozen()))
    assert not foreign
    calls = [np.arange(1, 5), np.arange(300) % 50, np.array([3, 50]), np.zeros(4, np.float32)]
    weights = [each.detach().numpy() for each in source.tensors]
    finished = subprocess.run(
        [sys.executable, "-c", LOADER],
        input=pickle.dumps((artifact, calls, weights)),
        stdout=subprocess.PIPE,
        check=True,
    )
    (*results, bad_index, bad_type), imported = pickle.loads(finished.stdout)
    assert not imported
    for result, ids in zip(results, calls, strict=False):
        torch.testing.assert_close([torch.from_numpy(each) for each in result], list(model(torch.from_numpy(ids))))
    assert bad_index.startswith("IndexError")
    assert bad_type.startswith("ShapeError: input 'ids' must be i64[")


def test_a_symbols_name_is_never_code():
    name = "n']) or exit(1"
    assert formulas.evaluator((("floordiv", ("add", name, 1, 2), 2),))({name: 4}) == (3,)
