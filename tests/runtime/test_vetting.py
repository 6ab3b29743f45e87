"""Nothing reaches a kernel that is not what its memory holds."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import fxlower
from tests.support import Compiled


def program_of(model, *args, **options):
    return fxlower.lower(torch.export.export(model, args), **options)


@pytest.mark.parametrize("route", ["compile", "freeze", "lower"])
@pytest.mark.parametrize("left", [0, 100])
@torch.no_grad()
def test_a_weight_whose_storage_was_freed(executor, route, left):
    model, x = nn.Linear(64, 64), torch.ones(2, 64)
    model.weight.data = torch.randn(65, 64)[1:]
    run = (
        program_of(model, x, executor=executor)
        if route == "lower"
        else Compiled(model, executor, freeze=route == "freeze")
    )
    run(x)
    model.weight.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=f"storage's {left} bytes"):
        run(x)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, ::2], lambda x: x.t()], ids=["dense", "gaps", "permuted"])
def test_an_input_whose_storage_was_freed(executor, view):
    compiled, x = Compiled(torch.sin, executor), view(torch.ones(64, 64))
    compiled(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        compiled(x)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_program_reads_lazily_negated_tensors(executor, freeze):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    program = program_of(model, x, executor=executor, freeze=freeze)
    program(x)
    model.weight.data = model.weight.data._neg_view()
    for _ in range(2):
        torch.testing.assert_close(program(x._neg_view()), (model(-x),))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "wrap", [lambda x: TwoTensor(x, x + 1), lambda x: x.as_subclass(Tagged), torch.Tensor.to_sparse]
)
def test_a_program_refuses_other_kinds_of_tensor(wrap):
    x = torch.randn(2, 3)
    with pytest.raises(TypeError, match="'input_1' must be a plain dense tensor"):
        program_of(nn.Linear(3, 3), x)(wrap(x))


TRACERS = [make_fx, torch.vmap, *[lambda fn: lambda x: torch.jit.trace(fn, x)] * hasattr(torch.jit, "trace")]


@pytest.mark.parametrize("transform", TRACERS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_program_refuses_to_be_traced(transform):
    program = program_of(nn.Linear(3, 3), torch.randn(3))
    with pytest.raises(RuntimeError, match="cannot be traced"):
        transform(lambda x: program(x)[0])(torch.randn(3))


def test_a_program_refuses_a_tangent():
    x = torch.randn(3)
    with forward_ad.dual_level(), pytest.raises(TypeError, match="tangent"):
        program_of(nn.Linear(3, 3), x)(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
def test_a_program_keeps_the_default_dtype_of_its_trace():
    class Floats(nn.Module):
        def forward(self, x):
            return x / 2, x.lgamma(), torch.rand(50).bernoulli()

    x = torch.arange(1, 4)
    program = program_of(Floats(), x)
    torch.manual_seed(0)
    want = Floats()(x)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        got = program(x)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(got, want)
