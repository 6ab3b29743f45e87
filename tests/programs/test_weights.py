"""Weights are narrowed and written one at a time, and packed once for all processes."""

import os
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fxlower
from fxlower.executors.native.executor import NativeExecutor
from fxlower.programs import packed
from fxlower.runtime.preparation import Preparer
from tests.support import EXECUTORS

pytestmark = pytest.mark.skipif("native" not in EXECUTORS, reason="it needs the native executor")
X = np.ones((2, 768), np.float32)


def layers():
    model = nn.Sequential(*(nn.Linear(768, 768, bias=False) for _ in range(3)))
    return fxlower.lower(torch.export.export(model, (torch.tensor(X),)), precision="int8")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FXLOWER_CACHE_DIR", str(tmp_path / "cache"))
    layers().save(tmp_path / "model.fxl")
    return tmp_path / "model.fxl"


@pytest.fixture
def preparations(monkeypatch):
    """For each one that is computed, how many results of the earlier ones were still in memory."""
    alive, made, compute = [], [], Preparer.__call__

    def counting(self, derivation):
        count, results = sum(each() is not None for each in made), compute(self, derivation)
        if results[0].flags.writeable:  # Or it is one of the file's tensors, as it lies there.
            alive.append(count)
            made.append(weakref.ref(results[0]))
        return results

    monkeypatch.setattr(Preparer, "__call__", counting)
    return alive


def test_saving_holds_one_narrowed_weight_and_compiles_no_product(tmp_path, preparations, monkeypatch):
    ops, compile = [], NativeExecutor.compile
    monkeypatch.setattr(
        NativeExecutor, "compile", lambda _, graph, *rest: ops.extend(graph.nodes) or compile(_, graph, *rest)
    )
    layers().save(tmp_path / "model.fxl")
    assert preparations == [0, 0, 0]
    assert {node.op.name for node in ops} == {"quantize"}


def test_packed_weights_come_from_the_cache_unless_it_is_damaged(file, preparations):
    wanted = fxlower.load(file).run(X)
    (entry,) = (file.parent / "cache" / "weights").iterdir()
    assert entry.stat().st_mode & 0o077 == 0
    assert len(preparations) == 3
    program = fxlower.load(file)
    np.testing.assert_array_equal([program.run(X), *program.run_together([(program, (X,))])], [wanted] * 2)
    assert len(preparations) == 3
    del program
    with entry.open("r+b") as damaged:
        damaged.seek(5000)
        damaged.write(b"\x55" * 64)
    np.testing.assert_array_equal(fxlower.load(file).run(X), wanted)
    assert len(preparations) == 6


def test_without_a_cache_to_write_to(file, monkeypatch, caplog):
    wanted = fxlower.load(file).run(X)
    monkeypatch.setenv("FXLOWER_CACHE_DIR", os.fspath(file / "below a file"))
    np.testing.assert_array_equal(fxlower.load(file).run(X), wanted)
    assert "cannot cache them" in caplog.text


def test_the_cache_keeps_to_its_limit(file, monkeypatch):
    monkeypatch.setattr(packed, "LIMIT_BYTES", 3 << 20)
    layers().save(other := file.with_name("other.fxl"))
    programs = [fxlower.load(each) for each in (file, other)]
    assert 0 < packed.size() <= 3 << 20
    assert all(np.isfinite(each.run(X)).all() for each in programs)


@pytest.mark.parametrize(
    ("precision", "share", "error"), [("bfloat16", 0.52, 0.01), ("int8", 0.28, 0.02), ("int4", 0.28, 0.02)]
)
@torch.no_grad()
def test_a_tied_embedding_is_narrowed_and_stored_once(precision, share, error, tmp_path):
    model, tokens = nn.Sequential(nn.Embedding(17000, 100), nn.Linear(100, 17000, bias=False)), torch.arange(5)
    model[1].weight = model[0].weight
    model[0].weight.data[:, 0] = model[0].weight.data[:, 0] / 100 + 3
    fxlower.lower(model, examples=[(tokens,)], precision=precision).save(path := tmp_path / "model.fxl")
    assert path.stat().st_size < share * model[0].weight.nbytes * (1 if precision == "bfloat16" else 1.28)
    assert (fxlower.load(path).run(tokens) - model(tokens)).norm() < error * model(tokens).norm()
