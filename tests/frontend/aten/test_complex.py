"""Complex tensors: their arithmetic, and how they enter and leave a graph."""

import copy

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch.testing import assert_close

import fxlower
from tests.entries import ENTRIES, Calls, exported, through
from tests.frontend.aten.checks import INF, assert_each_like_eager
from tests.support import Compiled, assert_like_eager, aten_graph


def noise(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


class Rotary(nn.Module):
    """With a complex buffer, a lazily conjugated one and a complex literal."""

    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(9, 4), torch.randn(9, 4)))
        self.back = noise(4).conj()

    def forward(self, x):
        z = torch.view_as_complex(x.reshape(x.shape[0], 4, 2)) * self.turns[: x.shape[0]].to(torch.complex64)
        return torch.view_as_real(z * self.back + torch.tensor([1j, 2, 3, 4 - 1j])).flatten(1)


@torch.no_grad()
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_models_complex_tensors(entry):
    model = Rotary()
    run = through(entry, model, torch.randn(3, 8))
    for x in (torch.randn(3, 8), torch.randn(7, 8)):
        assert_close(run(x), model(x))


class Oscillator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", noise(3))

    def forward(self, x):
        self.state.mul_(0.6 + 0.8j).add_(x)
        return self.state.imag * 2


@torch.no_grad()
@pytest.mark.parametrize("entry", ENTRIES)
def test_complex_state(entry):
    model, x = Oscillator(), torch.randn(3)
    twin, run = copy.deepcopy(model), through(entry, model, x)
    for _ in range(3):
        assert_close(run(x), twin(x))


def test_arithmetic_and_movement_with_dynamic_sizes(executor):
    def fn(z, w, x, rows):
        joined = torch.cat([z[1:, None].expand(-1, 2, -1).flatten(0, 1), x, w[rows]])
        mixed = torch.where(x > 0, z.conj() / w, 2j) - torch.complex(x, w.real).exp() * 0.5
        return joined.t(), mixed @ w.mH, (z + 1j).abs() + z.angle() + z.conj().imag, (z * x).sum(0).sqrt()

    calls = [(noise(n, m), noise(n, m), torch.randn(n, m), torch.tensor([1, -1])) for n, m in ((3, 4), (5, 7))]
    assert len(assert_each_like_eager(fn, calls, executor, dynamic=True).graphs) == 1


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (noise(3), torch.randn(3, dtype=torch.float64)),
        (noise(3), noise(dtype=torch.complex128)),
        (torch.arange(1, 4), noise(dtype=torch.complex128)),
        (torch.randn(3, dtype=torch.bfloat16), noise(3)),
        (torch.tensor([True, False]), 2j),
    ],
)
def test_promotion(left, right):
    assert_like_eager(lambda a, b: (a * b, a + b, a / b, a == b), left, right)


def test_a_factor_that_varies():
    assert_each_like_eager(lambda z, k: z * k / z.shape[0], [(noise(3), 1.5), (noise(4), 2.5)], "numpy", dynamic=True)


def test_parts_whose_squares_do_not_fit(executor):
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, -4 + 0j, complex(-4, -0.0), 0j])
    assert_like_eager(
        lambda z: (z.abs(), z.sqrt(), z.sgn(), z[:4] / z[:4]), z, executor=executor, rtol=1e-6, atol=1e-36
    )
    assert_like_eager(
        lambda z: (z.abs(), z.exp()), torch.tensor([complex(INF, 0), complex(-INF, 1)]), executor=executor
    )


@pytest.mark.parametrize("z", [noise(3, 4), noise(4, 3).t(), noise(3, 9)[:, 1::2], noise(3, 4).conj()])
def test_layouts_views_and_writes(z):
    def fn(z):
        product = z * 2j
        z[0] += 1j
        return product, product.imag, product.conj()[1], product.angle(), z.real

    assert_like_eager(fn, z)


def test_complex_tensors_pass_through_what_stays_in_pytorch():
    compiled = assert_like_eager(lambda z: (z.t() * 2).cumprod(0).conj() + 1, noise(3, 4), dynamic=True, fallback=True)
    assert compiled.fallbacks == ["aten.cumprod.default"]


def branching(z):
    return torch.cond(z.real.sum() > 0, lambda w: w * 1j, lambda w: w.exp(), (z + 1,)) * 2


def test_branches_and_loops(executor):
    def fn(z):
        last, states = scan(lambda state, x: (state * 0.5j + x, state * x), z[0].clone(), branching(z))
        _, turned = torch.while_loop(lambda i, w: i < 3, lambda i, w: (i + 1, w * 1j), (torch.tensor(0), last))
        return states, turned

    z = noise(4, 3) + 3
    assert_each_like_eager(fn, [(z,), (-z,)], executor)


def test_complex_branches_without_metadata_stay_in_pytorch():
    z = noise(3)
    graph = aten_graph(lambda x: branching(torch.view_as_complex(x)).abs(), torch.view_as_real(z))
    with pytest.warns(fxlower.FallbackWarning, match="lacks the metadata"):
        program = fxlower.lower(graph, "f32[3,2]")
    assert_close(program.run(torch.view_as_real(z)), branching(z).abs())


def test_gradients():
    def fn(z, x):
        w = torch.polar(x.exp(), x) * torch.complex(x, x * x).conj() / z
        return w + 1, (w @ z.mT).abs().sum() + w.angle().sum()

    compiled = Compiled(fn, dynamic=True)
    inputs = noise(3, 4, dtype=torch.complex128).requires_grad_(), torch.randn(3, 4).double().requires_grad_()

    def gradients(function):
        w, loss = function(*inputs)
        return torch.autograd.grad(w.mul_(2).conj().imag.sum() + loss, inputs)

    assert_close(gradients(compiled), gradients(fn))
    assert len(compiled.graphs) == 2


def test_a_program_takes_and_gives_complex_tensors_until_it_is_saved(tmp_path):
    model = Calls(lambda z: z[1:] * 1j)
    program, z = fxlower.lower(exported(model, noise(3)), fallback=False), noise(5)
    assert_close(program.run(z), model(z))
    with pytest.raises(ValueError, match="view_as_real"):
        program.save(tmp_path / "complex.fxl")
