"""Autograd's less usual ways of calling a compiled graph."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

from fxlower import FallbackWarning
from tests.support import Compiled


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_a_saved_tensor_may_come_back_narrower(executor):
    x = leaf(64)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t):
        y = Compiled(lambda x: x.sin().sum(), executor)(x)
    torch.testing.assert_close(torch.autograd.grad(y, x)[0], x.bfloat16().float().cos())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_saved_tensor_may_not_come_back_smaller(executor, dynamic):
    x = leaf(64)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t[:3].clone(), lambda t: t):
        y = Compiled(lambda x: x.sin() * 2, executor, dynamic=dynamic)(x)
    with pytest.raises(RuntimeError, match=r"must be f32.*but is f32\[3\]"):
        y.sum().backward()


def test_a_saved_tensor_may_come_back_with_other_strides(executor):
    x, w = leaf(5, 4), leaf(3, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.clone().contiguous().mT, lambda t: t):
        y = Compiled(F.linear, executor)(x, w)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), (x, w)) for each in (y, F.linear(x, w))))


def test_forward_mode_keeps_its_tangent():
    compiled, x = Compiled(lambda x: x * 2, fallback=True, may_refuse=True), torch.randn(3)
    compiled(x)
    with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="forward-mode"):
        tangent = forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent
    torch.testing.assert_close(tangent, x * 2)


def test_a_float32_block_under_autocast_has_float32_gradients(executor):
    def fn(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    w = torch.ones(8, 2, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.float16):
        y = Compiled(fn, executor)(torch.full((4, 8), 301.0), w)
    assert torch.autograd.grad(y.sum() * 100, w)[0].unique().tolist() == [120400]


def test_a_vectorised_jacobian():
    def fn(x):
        return x.sin() * x

    x, jacobian = leaf(3), partial(torch.autograd.functional.jacobian, vectorize=True)
    with pytest.warns(FallbackWarning, match="backward pass"):
        torch.testing.assert_close(jacobian(Compiled(fn, fallback=True), x), jacobian(fn, x))


def test_compiled_autograd(executor):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ELU(), nn.Linear(4, 1)), torch.randn(2, 4)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = Compiled(lambda x: model(x).sum().backward(), executor, fullgraph=False)
        compiled(x)
    assert compiled.runs >= 2
    torch.testing.assert_close(model[0].weight.grad, expected)


def test_the_graph_can_be_retained_after_a_plain_backward():
    compiled, x = Compiled(lambda x: x.sin().exp().sin().sum()), leaf(3)
    (first,) = torch.autograd.grad(compiled(x), x)
    y = compiled(x)
    torch.testing.assert_close([torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2)], [first] * 2)


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
@pytest.mark.parametrize("budget", [0, 0.3])
def test_a_memory_budget_saves_less_and_keeps_dropouts_mask(budget):
    def fn(x, w):
        for _ in range(4):
            x = F.dropout((x @ w).tanh(), 0.3)
        return x.sum()

    def step(run):
        torch.manual_seed(1)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
            y = run(x, w)
        return sum(saved), [*torch.autograd.grad(y, (x, w)), torch.rand(2)]

    x, w = leaf(512, 32), (leaf(32, 32) / 4).detach().requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        (ours, got), (eagers, want) = step(Compiled(fn, fallback=True)), step(fn)
    assert ours < 0.5 * eagers
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
def test_ops_with_effects_in_both_passes():
    """Each checks for errors, in an order that AOTAutograd keeps with a token."""

    def spectrum(x):
        values, vectors = torch.linalg.eig(torch.linalg.inv(x))
        return values.abs().sum() + vectors.abs().sum()

    x = torch.randn(3, 3, requires_grad=True)
    ours, eagers = (torch.autograd.grad(each(x), x) for each in (Compiled(spectrum, fallback=True), spectrum))
    torch.testing.assert_close(ours, eagers)
