"""A seeded slice of the sweep."""

import random

import pytest
import torch

from fxlower.frontend.lowering import LOWERINGS
from tests.conformance.harness import DTYPES, Mode, entries, run_entry
from tests.conformance.known_fallbacks import UNTRACEABLE, reason_for_fallback, surprise
from tests.support import EXECUTORS

COMPILED = [name for name in entries() if not reason_for_fallback(name) and name not in UNTRACEABLE]
COMPILED = [name for name in COMPILED if entries()[name].supports_dtype(torch.float32, "cpu")]


def _other_cases():
    """For each dtype and each mode, a few entries."""
    choose = random.Random(0).sample
    for dtype in DTYPES.keys() - {"float32"}:
        names = [name for name in COMPILED if entries()[name].supports_dtype(DTYPES[dtype], "cpu")]
        yield from ((name, dtype, Mode.FORWARD) for name in random.Random(dtype).sample(names, 20))
    for mode in list(Mode)[1:]:
        yield from ((name, "float32", mode) for name in choose(COMPILED, 25))


@pytest.mark.parametrize("name", [name for name in entries() if entries()[name].supports_dtype(torch.float32, "cpu")])
def test_float32(name):
    outcome = run_entry(name, "float32", Mode.FORWARD, EXECUTORS if name in COMPILED else ["numpy"], limit=1)
    assert not outcome.faults
    if name not in UNTRACEABLE and (not outcome.samples or (reason_for_fallback(name) and not outcome.fallbacks)):
        outcome = run_entry(name, "float32", Mode.FORWARD, ["numpy"], limit=40)
    assert surprise(name, outcome) is None


@pytest.mark.parametrize(("name", "dtype", "mode"), sorted(_other_cases()))
def test_other_dtypes_and_modes(name, dtype, mode):
    assert not run_entry(name, dtype, mode, EXECUTORS, limit=1).faults


def test_enough_entries_compile_whole():
    assert len(COMPILED) >= 470


def test_a_wrong_lowering_is_caught(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, LOWERINGS[torch.ops.aten.tanh.default])
    assert run_entry("sin", "float32", Mode.FORWARD, ["numpy"]).faults
