"""`run_together`: many requests in one call, each with its own sizes and session."""

import numpy as np
import pytest
import torch
from torch import nn

import fxlower
from fxlower.executors.native.loader.teams import Launcher
from tests.programs.models import Decoder, reloaded
from tests.support import EXECUTORS

needs_native = pytest.mark.skipif("native" not in EXECUTORS, reason="it needs the native executor")
RANDOM = np.random.default_rng(0)


def decoder(**options):
    tokens = torch.arange(5)
    return fxlower.lower(Decoder(capacity=90), examples=[(tokens[:3], 0), (tokens[3:], 3)], **options)


def assert_as_alone(program, rounds, tolerance=1e-5):
    """Each round has a request for each session."""
    together, alone = ([program.new_session() for _ in rounds[0]] for _ in range(2))
    for requests in rounds:
        results = program.run_together(zip(together, requests, strict=True))
        for result, session, args in zip(results, alone, requests, strict=True):
            torch.testing.assert_close(result, session.run(*args), rtol=tolerance, atol=tolerance)


def shared_products(program):
    """For each product with packed weights, whether it runs once for all requests."""
    (artifact,) = (
        step.code for step, *_ in program._module.functions["forward"]._batched.plan.steps if hasattr(step, "code")
    )
    return [call.is_shared for call in artifact.calls if any("Strips" in each.symbol for each in call.code.callees)]


def conversations(*lengths):
    """For each round, how many tokens each session is given."""
    positions = np.cumsum([[0] * len(lengths[0]), *lengths], 0)
    return [
        [(RANDOM.integers(9, size=count), int(at)) for count, at in zip(counts, starts, strict=True)]
        for counts, starts in zip(lengths, positions, strict=False)
    ]


@pytest.mark.parametrize("is_saved", [False, True])
def test_prompts_and_single_tokens_mix(is_saved, executor, tmp_path):
    program = reloaded(decoder(), tmp_path, executor=executor, threads=2) if is_saved else decoder(executor=executor)
    assert_as_alone(program, conversations([3, 70, 2, 2, 9], [1, 1, 1, 1, 1], [1, 2, 60, 1, 1]))
    assert program.run_together([]) == []


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_lower_precisions(precision, tmp_path):
    assert_as_alone(reloaded(decoder(precision=precision), tmp_path), conversations([3, 20], [1, 1]), tolerance=0.02)


@needs_native
def test_it_is_one_native_call_in_which_each_product_runs_once(tmp_path, monkeypatch):
    program, launched, launch = reloaded(decoder(freeze=True), tmp_path), [], Launcher.__call__
    requests = [(program.new_session(), args) for args in conversations([3, 2, 4])[0]]
    program.run_together(requests)
    monkeypatch.setattr(Launcher, "__call__", lambda *args: launched.append(launch(*args)))
    program.run_together(requests)
    assert len(launched) == 1
    assert shared_products(program) == [True] * 3


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_request_that_fails_harms_neither_the_others_nor_its_state(is_saved, executor, tmp_path):
    program = reloaded(decoder(), tmp_path, executor=executor) if is_saved else decoder(executor=executor)
    (reference := program.new_session()).run([1, 2, 3], 0)
    sessions = [reference.copy() for _ in range(5)]
    arguments = [([5, 99], 1), ([4], 3), ([0] * 200, 0), ([1.5], 0), {"tokens": [4]}]
    results = program.run_together(zip(sessions, arguments, strict=True))
    kinds = IndexError, np.ndarray, RuntimeError, RuntimeError, TypeError
    assert all(map(isinstance, results, kinds)), results
    wanted = reference.run([4], 3)
    for result in [results[1], *program.run_together((each, ([4], 3)) for each in sessions)]:
        np.testing.assert_allclose(result, wanted, atol=1e-5)


def test_misuse():
    program = decoder()
    with pytest.raises(ValueError, match="only one request"):
        program.run_together([(program, ([1], 0))] * 2)
    with pytest.raises(TypeError, match="a session of this program"):
        program.run_together([(decoder(), ([1], 0))])


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm, self.head = nn.Conv1d(8, 8, 1), nn.LSTM(8, 16), nn.Linear(16, 4)
        self.register_buffer("state", torch.zeros(2, 1, 16))

    def forward(self, x):
        y, state = self.lstm(self.conv(x.T).T, tuple(self.state))
        self.state.copy_(torch.stack(state))
        return self.head(y).softmax(1), self.head(y)[y[:, 0] > 0]


@pytest.mark.parametrize(
    ("make", "width"), [(Streaming, 8), (lambda: nn.TransformerEncoderLayer(32, 4, 64, 0.0, norm_first=True), 32)]
)
def test_other_kinds_of_model(make, width, tmp_path):
    program = reloaded(fxlower.lower(make().eval(), examples=[(torch.randn(n, width),) for n in (3, 5)]), tmp_path)
    assert_as_alone(program, [[(torch.randn(n, width),) for n in lengths] for lengths in ([7, 1, 30], [2, 2, 1])])


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.weight = nn.Linear(64, 6), nn.Parameter(torch.randn(6, 256, 64) / 8)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(1).topk(2)
        return ((self.weight[chosen] @ x[:, None, :, None])[..., 0].relu() * shares[..., None]).sum(1)


@pytest.mark.parametrize("precision", ["exact", "bfloat16", "int8", "int4"])
def test_experts_run_once_for_all_requests(precision, executor, tmp_path):
    examples = [(torch.randn(n, 64),) for n in (3, 5)]
    program = fxlower.lower(Experts(), examples=examples, precision=precision, freeze=True)
    program = reloaded(program, tmp_path, executor=executor)
    assert_as_alone(program, [[(torch.randn(n, 64),) for n in lengths] for lengths in ([7, 1, 90], [1, 1, 1])])
    if executor == "native":
        assert shared_products(program) == [True] * 2  # The router, and the experts.
