"""A seeded slice of the sweep."""

import random

import pytest
import torch

from fxlower.frontend.capture.eager_kernels import EAGER_KERNELS
from fxlower.frontend.capture.eager_strides import BEFORE_CAPTURE
from fxlower.frontend.lowering import LOWERINGS
from tests.conformance.excuses import EXCUSES
from tests.conformance.harness import DTYPES, Mode, entries, run_entry
from tests.conformance.known_fallbacks import UNTRACEABLE, reason_for_fallback, surprise
from tests.support import EXECUTORS

COMPILED = [name for name in entries() if not reason_for_fallback(name) and name not in UNTRACEABLE]
COMPILED = [name for name in COMPILED if entries()[name].supports_dtype(torch.float32, "cpu")]


def _other_cases():
    """For each dtype and mode, disjoint lists of entries. Not every entry has a sample in every mode."""
    counts = {(dtype, Mode.FORWARD): 20 for dtype in DTYPES if dtype != "float32"}
    counts |= {("complex64", Mode.FORWARD): 8}
    counts |= {("float32", mode): 25 for mode in list(Mode)[1:]}
    # Tracing refuses nearly all of OpInfo's bad inputs, but lets through many a dtype that eager refuses.
    counts |= {("float32", Mode.ERRORS): 1, ("int64", Mode.ERRORS): 12, ("bool", Mode.ERRORS): 12}
    for (dtype, mode), count in counts.items():
        names = random.Random(f"{dtype} {mode}").sample(COMPILED, len(COMPILED))
        yield from (pytest.param(names[n::count], dtype, mode, id=f"{dtype}-{mode}-{n}") for n in range(count))


@pytest.mark.parametrize("name", [name for name in entries() if entries()[name].supports_dtype(torch.float32, "cpu")])
def test_float32(name):
    outcome = run_entry(name, "float32", Mode.FORWARD, EXECUTORS if name in COMPILED else ["numpy"], limit=1)
    assert not outcome.faults
    if name not in UNTRACEABLE and (not outcome.samples or (reason_for_fallback(name) and not outcome.fallbacks)):
        outcome = run_entry(name, "float32", Mode.FORWARD, ["numpy"], limit=40)
    assert surprise(name, outcome) is None


@pytest.mark.parametrize(("names", "dtype", "mode"), list(_other_cases()))
def test_other_dtypes_and_modes(names, dtype, mode):
    for name in names:
        if (outcome := run_entry(name, dtype, mode, EXECUTORS, limit=1)).samples:
            break
    assert outcome.samples, "none of these entries has a sample"
    assert not outcome.faults, name


@pytest.mark.parametrize(
    ("excuse", "name"),
    [
        pytest.param(each, name, id=f"{name}-{each.mode}")
        for each in EXCUSES
        for name in each.witnesses
        if each.executor in (None, *EXECUTORS)
    ],
)
def test_every_excuse_is_needed(excuse, name):
    outcome = run_entry(name, "float32", Mode(excuse.mode), EXECUTORS, only=excuse.witnesses[name])
    assert not outcome.faults
    assert outcome.excused or not excuse.holds_here(), "delete the excuse"


def test_enough_entries_compile_whole():
    assert len(COMPILED) >= 470


def test_a_wrong_lowering_is_caught(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, LOWERINGS[torch.ops.aten.tanh.default])
    assert run_entry("sin", "float32", Mode.FORWARD, ["numpy"]).faults


@pytest.mark.parametrize("mode", [Mode.FORWARD, Mode.DYNAMO])
@pytest.mark.parametrize("rewrite", [lambda x, *_: x + 1000, lambda *_: 1 / 0], ids=["wrong", "raising"])
@pytest.mark.parametrize("table", [BEFORE_CAPTURE, EAGER_KERNELS], ids=["rewrite", "kernel"])
def test_a_wrong_capture_is_caught(monkeypatch, table, rewrite, mode):
    monkeypatch.setitem(table, torch.ops.aten.roll.default, rewrite)
    assert run_entry("roll", "float32", mode, ["numpy"], limit=3).faults


def test_an_excuse_covers_only_its_own_difference(monkeypatch):
    monkeypatch.setitem(BEFORE_CAPTURE, torch.ops.aten.gelu.default, lambda x, **_: x.relu())
    assert run_entry("nn.functional.gelu", "float32", Mode.NONFINITE, ["numpy"], only=2).faults
