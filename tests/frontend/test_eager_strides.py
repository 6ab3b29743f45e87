"""Ops whose fake tensors have other strides than eager's results."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_like_eager

BINARY = [
    torch.copysign, torch.floor_divide, torch.heaviside, torch.ldexp, torch.logaddexp, torch.logaddexp2,
    torch.logical_and, torch.logical_or, torch.logical_xor, torch.special.xlog1py, torch.xlogy,
    partial(torch.div, rounding_mode="floor"),
]  # fmt: skip


def channels_last(*shape):
    return (torch.rand(shape) + 0.5).movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shapes", [((5, 1, 4), (3, 4)), ((3, 4), (5, 3, 4)), ((5, 3, 1), (5, 3, 4))], ids=str)
def test_permuted_operands_that_broadcast(shapes, dynamic):
    def fn(a, b):
        return [op(*pair) for op in BINARY for pair in ((a, b), (b, a), (a.contiguous(), b))]

    a, b = (torch.rand(shape[::-1]).add(0.5).permute(*reversed(range(len(shape)))) for shape in shapes)
    assert_like_eager(fn, a, b, dynamic=dynamic)


def test_a_size_that_data_decides():
    def fn(x):
        places = x.nonzero().t()
        return torch.logical_and(places, places[:1].flip(1)), 2.0**places

    assert_like_eager(fn, torch.eye(3))


def test_gradients_pass_through_a_rewrite():
    a, b = (channels_last(*shape).requires_grad_() for shape in ((2, 3, 4), (2, 3, 1)))
    compiled = assert_like_eager(torch.logaddexp, a, b)
    got, want = (torch.autograd.grad(fn(a, b).sum(), (a, b)) for fn in (compiled, torch.logaddexp))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 4, 5, 6)], ids=str)
def test_padding_of_three_axes_keeps_channels_last(shape):
    assert_like_eager(lambda x: [F.pad(x, [1] * 6, mode) for mode in ("reflect", "replicate")], channels_last(*shape))


def test_results_that_are_always_contiguous():
    def fn(x, labels):
        return 2**x, F.nll_loss(x, labels.transpose(1, 2), reduction="none")

    assert_like_eager(fn, channels_last(2, 3, 4, 5), torch.randint(3, (2, 5, 4)))
