"""What a caller can see beyond values: strides, aliasing, mutation and Python numbers."""

import math

import pytest
import torch

from tests.support import Compiled, assert_like_eager


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def write_then_view(x, y):
    x.t()[1].add_(y[:, 0])
    return x[1:], x * 2


PROGRAMS = {
    "permuted result": lambda x, y: x.t() + 1,
    "views of one result": lambda x, y: (z := x + y, z.view(-1), z.t()[1:], *z.split(2, 1)),
    "one view with gaps": lambda x, y: (x + y)[:, 1],
    "a stretched result": lambda x, y: (x[0] + 1).expand(2, -1),
    "views of an input": lambda x, y: (x[x.shape[0] // 2 :], x.t(), x),
    "equal results stay apart": lambda x, y: (x + y, x + y, x.clone(), x * 1),
    "constants stay apart": lambda x, y: (torch.ones(2), torch.ones(2), x + 1),
    "scatter keeps its base's layout": lambda x, y: torch.slice_scatter((x + 1).t(), y.t()[:1], 0, 0, 1),
    "as_strided": lambda x, y: (x + y).t().as_strided((2, 2), (1, 2), 1) * 2,
    "swap": swap,
    "write then view": write_then_view,
    "numbers": lambda x, y: (x + 1, x.shape[0] * 2, x.shape[1] / 3, x.shape[0] > 2, x.sum().item(), None),
    "float arithmetic on sizes": lambda x, y: x[: math.floor(x.shape[0] * 0.7)] / math.sqrt(x.shape[1]),
}
LAYOUTS = {
    "dense": lambda: torch.randn(3, 4),
    "permuted": lambda: torch.randn(4, 3).t(),
    "gaps and offset": lambda: torch.randn(5, 9)[2:, 1::2],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, dynamic, executor):
    assert_like_eager(PROGRAMS[name], torch.randn(3, 4), torch.randn(3, 4), executor=executor, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", ["permuted", "gaps and offset"])
@pytest.mark.parametrize("name", ["permuted result", "views of an input", "swap", "write then view"])
def test_strided_inputs(name, layout, dynamic):
    assert_like_eager(PROGRAMS[name], LAYOUTS[layout](), LAYOUTS[layout](), dynamic=dynamic)


def test_a_new_storage_offset_is_read_at_run_time(executor):
    def fn(x):
        return x[1:], x + 1

    compiled, base = Compiled(fn, executor), torch.randn(10)
    for start in (0, 3):
        assert_like_eager(fn, base[start : start + 4], compiled=compiled)


def test_python_numbers_may_vary(executor):
    def fn(x, count, scale):
        return x[:count] * scale + count

    compiled = Compiled(fn, executor)
    for count, scale in [(2, 0.5), (3, 1.5), (4, -2.0), (5, 1e-3)]:
        assert_like_eager(fn, torch.randn(6), count, scale, compiled=compiled)
    assert len(compiled.graphs) == 2


def update(cache, position, row):
    cache.index_copy_(0, position, row)
    return cache.sum(0)


def test_a_failed_update_leaves_the_cache_alone(executor):
    cache = torch.zeros(5, 3)
    with pytest.raises(IndexError):
        Compiled(update, executor)(cache, torch.tensor([5]), torch.ones(1, 3))
    assert not cache.any()


def test_the_old_value_of_an_updated_cache_can_still_be_read(executor):
    def fn(cache, position, row):
        old = cache.clone()
        return update(cache, position, row) + old

    assert_like_eager(fn, torch.randn(5, 3), torch.tensor([2]), torch.randn(1, 3), executor=executor)


@pytest.mark.parametrize(
    "loss", [lambda y: y.sgn().sum(), lambda y: torch.complex(y.detach(), y).conj().imag.sum(), lambda y: y.sum()]
)
def test_gradients_without_plain_memory(loss, executor):
    """Autograd's gradient may be a zero without storage, negated lazily, or one stretched element."""
    x = torch.randn(3, requires_grad=True)
    got, want = (torch.autograd.grad(loss(fn(x)), x) for fn in (Compiled(torch.sin, executor), torch.sin))
    torch.testing.assert_close(got, want)


def test_a_lazily_negated_gradient(executor):
    x = torch.randn(1, requires_grad=True)
    minus_two = torch.tensor([2j]).conj().imag
    torch.testing.assert_close(torch.autograd.grad(Compiled(torch.sin, executor)(x), x, minus_two)[0], -2 * x.cos())


def test_a_weight_may_change_its_strides(executor):
    model, x = torch.nn.Linear(3, 3).requires_grad_(False), torch.randn(2, 3)
    compiled = Compiled(model, executor)
    for weight in (torch.randn(3, 3), torch.randn(3, 3).t(), torch.randn(3, 6)[:, ::2], torch.randn(3).expand(3, 3)):
        model.weight.data = weight
        assert_like_eager(model, x, compiled=compiled)
