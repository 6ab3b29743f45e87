"""Ways to hold a small program against eager."""

import pytest
import torch

from tests.support import Compiled, assert_like_eager

NAN, INF = float("nan"), float("inf")
EXACT = {"rtol": 0, "atol": 0}


def ramp(*shape, dtype=torch.float32):
    """Distinct values, of both signs, in no order."""
    count = torch.Size(shape).numel()
    return (torch.randperm(count, generator=torch.Generator().manual_seed(count)) - count // 3).reshape(shape).to(dtype)


def assert_each_like_eager(fn, calls, executor, rtol=None, atol=None, **how):
    """One compiled function serves all the calls."""
    compiled = Compiled(fn, executor, **how)
    for args in calls:
        assert_like_eager(fn, *args, compiled=compiled, rtol=rtol, atol=atol)
    return compiled


def assert_raises_like_eager(fn, good, bad, executor, **how):
    """The bad call raises eager's type of error, and the good call works before and after it."""
    compiled = assert_like_eager(fn, *good, executor=executor, **how)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        fn(*bad)
    with pytest.raises(eager.type):
        compiled(*bad)
    assert_like_eager(fn, *good, compiled=compiled)
    assert len(compiled.graphs) == 1, "the error came from tracing again, not from the compiled graph"
