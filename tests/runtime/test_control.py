import itertools

import pytest
import torch
from torch._higher_order_ops import while_loop

from tests.entries import ENTRIES, through
from tests.support import EXECUTORS, Compiled, assert_like_eager


def compare(fn, calls, executor, **how):
    """Eager's cond is itself compiled, so the reference is written in plain Python."""
    compiled = Compiled(lambda *args: fn(torch.cond, while_loop, *args), executor, **how)

    def cond(predicate, then, otherwise, operands):
        return (then if predicate else otherwise)(*operands)

    def loop(condition, body, carried):
        while condition(*carried):
            carried = body(*carried)
        return carried

    for args in calls:
        assert_like_eager(lambda *args: fn(cond, loop, *args), *args, compiled=compiled)
    return compiled


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond_on_data(executor, dynamic):
    def fn(cond, loop, x, y):
        return cond(x.sum() > 0, lambda x: (x @ y).sin(), lambda x: x.cos() + x.shape[0], (x,)) * 2

    compiled = compare(
        fn, [(torch.rand(2, 3) * sign, torch.randn(3, 3)) for sign in (1, -1)], executor, dynamic=dynamic
    )
    assert compiled.op_names.count("cond") == 1


def test_cond_on_a_size_with_branches_of_different_sizes(executor):
    def fn(cond, loop, x):
        return cond(x.shape[0] > 3, lambda x: x[:2] + 1, lambda x: torch.cat([x, x]), (x,)).exp()

    compare(fn, [(torch.randn(n),) for n in (5, 3)], executor, dynamic=True)


def test_only_the_branch_taken_can_fail(executor):
    def fn(cond, loop, x, index):
        return cond(index.max() < x.shape[0], lambda x, i: x[i], lambda x, i: i.float(), (x, index))

    compare(fn, [(torch.randn(3), torch.tensor([0, last])) for last in (2, 7)], executor)


@pytest.mark.parametrize("dynamic", [False, True])
def test_while_loop(executor, dynamic):
    def fn(cond, loop, x, limit):
        def body(count, x):
            return count + 1, cond(count % 2 == 0, lambda x: x * 2, lambda x: x - 1, (x,))

        return loop(lambda count, x: count < limit, body, (torch.tensor(0), x + 1))

    compiled = compare(fn, [(torch.randn(2, 3), torch.tensor(n)) for n in (3, 0)], executor, dynamic=dynamic)
    assert "loop" in compiled.op_names


def test_while_loop_carries_python_integers(executor):
    def fn(cond, loop, x):
        return loop(lambda count, x: count < x.shape[0], lambda count, x: (count + 1, x + count), (0, x))

    compare(fn, [(torch.randn(4),)], executor)


def test_gradients_flow_through_cond(executor):
    x = torch.rand(3, requires_grad=True)
    Compiled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), executor)(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_nested_compile_region_is_inlined(executor, dynamic):
    @torch.compiler.nested_compile_region
    def layer(x):
        return x.sin() * x.shape[0]

    compiled = assert_like_eager(lambda x: layer(layer(x)), torch.randn(3, 4), executor=executor, dynamic=dynamic)
    assert compiled.op_names.count("sin") == 2


class Tally(torch.nn.Module):
    """Its branches write a whole buffer, a part of another, a view that is an operand, an input and a temporary."""

    def __init__(self, cond):
        super().__init__()
        self.cond = cond
        for name in ("total", "scale", "log"):
            self.register_buffer(name, torch.ones(2, 3))

    def forward(self, x):
        row, half = self.log[1], x / 2

        def positive(x):
            self.total.add_(x.sum(0))
            row[0] += 1
            return x * self.total[0]

        def shrink(x):
            self.scale[:, 1:].mul_(0.5)
            x.neg_()
            return x + 1

        def negative(x):
            half.zero_()
            return self.cond(x.min() < -1.5, shrink, lambda x: x - self.scale[0], (x,))

        return self.cond(x.sum() > 0, positive, negative, (x,)) + self.scale[1] + half, self.total + self.log


@pytest.mark.parametrize(("entry", "executor"), list(zip(ENTRIES, itertools.cycle(EXECUTORS))))
@torch.no_grad()
def test_a_branch_writes_buffers_and_inputs(executor, entry):
    eager = Tally(lambda predicate, then, otherwise, operands: (then if predicate else otherwise)(*operands))
    compiled = through(entry, Tally(torch.cond), torch.ones(4, 3), executor=executor)
    for rows, value in [(4, 1.0), (5, -2.0), (2, -1.0), (4, 3.0), (6, -4.0)]:
        x, same = (torch.full((rows, 3), value) for _ in range(2))
        torch.testing.assert_close((compiled(x), x), (eager(same), same))
