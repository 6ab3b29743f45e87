"""A fault is planted in each stage, and must be found there."""

import inspect

import numpy as np
import pytest
import torch
from torch import nn

import fxlower
from fxlower import ops, passes
from fxlower.executors.choice import executor_named
from fxlower.frontend.lowering import LOWERINGS
from fxlower.passes.rule import rule
from tests.support import Compiled, assert_like_eager, aten_graph


class Head(nn.Module):
    def forward(self, x):
        return x.exp().sin()


def model():
    return nn.Sequential(nn.Linear(4, 4), Head(), nn.Linear(4, 2)).requires_grad_(False)


def assert_blames(stage, executor):
    line = inspect.getsourcelines(Head.forward)[1] + 1
    with pytest.raises(fxlower.VerificationError) as caught:
        torch.compile(model(), backend="fxlower", options={"executor": executor, "verify": True})(torch.randn(3, 4))
    error = caught.value
    assert (error.stage, error.origin.op, error.origin.module) == (stage, "aten.sin.default", "1")
    assert f"test_verify.py:{line} differs from eager by up to {error.error:.3g}" in str(error)


def plant_in_executor(monkeypatch, executor, is_triggered):
    kind = type(executor_named(executor))
    compile = kind.compile

    def faulty(self, graph, *rest):
        for node in graph.nodes:
            if node.op == ops.Elementwise("sin") and is_triggered(node, graph):
                node.op = ops.Elementwise("cos")
        return compile(self, graph, *rest)

    monkeypatch.setattr(kind, "compile", faulty)


def test_a_fault_in_a_lowering(monkeypatch, executor):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, lambda ctx, x: x.map("sin") * 1.01)
    assert_blames("the lowering", executor)


def test_a_fault_in_a_rewrite(monkeypatch, executor):
    @rule(ops.Elementwise)
    def small_angles(op, x, *others):
        return x if op.function == "sin" else None

    monkeypatch.setattr(passes, "SIMPLIFY", [*passes.SIMPLIFY, small_angles])
    assert_blames("the rewrite 'small_angles'", executor)


@pytest.mark.parametrize("only_when_fused", [False, True])
def test_a_fault_in_an_executor(monkeypatch, only_when_fused):
    plant_in_executor(
        monkeypatch, "onnx", lambda node, graph: not (only_when_fused and node.inputs[0] in graph.outputs)
    )
    assert_blames("the onnx executor", "onnx")


def test_a_fault_in_a_mutation_is_found(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, lambda ctx, x: x)
    with pytest.raises(fxlower.VerificationError, match=r"aten\.sin"):
        Compiled(lambda x: x.sin_() is None, verify=True)(torch.randn(3))


def test_a_program_verifies_too(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, lambda ctx, x: x)
    program = fxlower.lower(aten_graph(model(), torch.ones(3, 4)), "f32[n,4]", executor="numpy", verify=True)
    with pytest.raises(fxlower.VerificationError, match=r"aten\.sin"):
        program(torch.ones(5, 4))


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
def test_mutations_and_random_draws_happen_once(executor):
    def fn(x):
        x.add_(torch.rand(3))
        return x * 2, x[1:]

    compiled = Compiled(fn, executor, verify=True, fallback=True)
    assert_like_eager(lambda x: (fn(x), torch.rand(2)), torch.ones(3), compiled=lambda x: (compiled(x), torch.rand(2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_rounding_is_no_fault(executor, dtype):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True).to(dtype)

    def fn(x):
        y = layer(x)
        cancelled = (y - y.mean(-1, keepdim=True)).sum(-1)
        return y.square().sum(), cancelled, y.argmax(-1), cancelled > 0

    compiled = Compiled(fn, executor, verify=True)
    compiled(torch.randn(4, 16, 32, dtype=dtype))[0].backward()
    assert compiled.runs == 2


def test_ties_are_no_fault(executor):
    def fn(x):
        x = x.relu()
        return x.topk(30).indices, x.sort(0).indices, x.kthvalue(3, 1).indices, x.mode().indices

    Compiled(fn, executor, verify=True)(torch.randn(6, 40))


@pytest.mark.parametrize(
    "fn", [lambda x: (x.relu().topk(30).indices, x.sin()), lambda x: x.sin().masked_fill(x > 1, -1e9)]
)
def test_neither_a_tie_nor_a_mask_hides_a_fault(monkeypatch, fn):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, lambda ctx, x: x.map("cos"))
    with pytest.raises(fxlower.VerificationError, match=r"aten\.sin"):
        Compiled(fn, verify=True)(torch.randn(6, 40))


@torch.no_grad()
def test_a_write_that_freeze_misses_is_blamed_on_it():
    model = nn.Linear(100, 100)
    compiled = Compiled(model, freeze=True, verify=True)
    pointer = np.from_dlpack(model.weight.detach())
    compiled(torch.ones(100))
    pointer[3, 7] += 1
    with pytest.raises(fxlower.VerificationError, match="the frozen weights"):
        compiled(torch.ones(100))


def test_it_says_once_what_it_checked(capsys):
    compiled = torch.compile(torch.tanh, backend="fxlower", options={"verify": True})
    for _ in range(2):
        compiled(torch.randn(3, 4))
    assert capsys.readouterr().err.count("verified that 1 result(s) and 0 updated input(s)") == 1
