"""A loaded program and its file: hashed once, watched in each call, and named by pickles."""

import copy
import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxlower
from fxlower.saved import container, opened
from tests.programs.models import Running, lowered, reloaded

X = np.ones((2, 4), np.float32)


@pytest.fixture
def path(tmp_path):
    for name in ("model.fxl", "other.fxl"):
        lowered(nn.Linear(4, 300), torch.tensor(X)).save(tmp_path / name)
    return tmp_path / "model.fxl"


@pytest.fixture
def hashings(monkeypatch):
    seen, verify = [], container.Contents.verify_tensors
    monkeypatch.setattr(container.Contents, "verify_tensors", lambda self: seen.append(None) or verify(self))
    return seen


def damage(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")


def test_a_file_is_hashed_once_and_again_when_it_has_changed(path, hashings, monkeypatch):
    fxlower.load(path), fxlower.load(path)
    assert len(hashings) == 2, "a new file could change again within its time stamp"
    monkeypatch.setattr(opened, "_SETTLING_NS", -1)
    fxlower.load(path), fxlower.load(path).run(X)
    assert len(hashings) == 3
    damage(path)
    with pytest.raises(fxlower.ProgramFileError, match="weights were altered"):
        fxlower.load(path)


@pytest.mark.parametrize(
    "overwrite",
    [lambda path: shutil.copy2(path.with_name("other.fxl"), path), lambda path: path.write_bytes(b""), damage],
    ids=["another program", "truncated", "one weight"],
)
def test_an_overwritten_file_is_an_error(path, overwrite, tmp_path):
    program = fxlower.load(path)
    overwrite(path)
    for use in (lambda: program.run(X), program.new_session, lambda: program.save(tmp_path / "copy.fxl")):
        with pytest.raises(fxlower.ProgramFileError, match="was overwritten while in use"):
            use()


def test_a_file_may_be_replaced_deleted_or_touched(path, hashings):
    programs = [fxlower.load(path, verify_weights=False) for _ in range(2)]
    answer = programs[0].run(X)
    os.utime(path, (1, 1))
    assert_close([programs[0].run(X), programs[0].run(X)], [answer] * 2)
    path.with_name("other.fxl").replace(path)
    assert_close(programs[0].run(X), answer)
    assert len(hashings) == 1


def test_a_pool_takes_a_program(path):
    program = fxlower.load(path, threads=1)
    assert len(pickle.dumps(program)) < 1000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_close(list(pool.map(program.run, [X, X * 2])), [program.run(X), program.run(X * 2)])


def test_a_pickle_refuses_another_file(path):
    pickled = pickle.dumps(fxlower.load(path))
    path.with_name("other.fxl").replace(path)
    with pytest.raises(fxlower.ProgramFileError, match="no longer the file"):
        pickle.loads(pickled)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_session_goes_on_by_itself(duplicate, tmp_path):
    session = reloaded(lowered(Running(), torch.tensor(X)), tmp_path)
    session.run(X)
    twin = duplicate(session)
    assert_close([twin.run(X), twin.run(X)], [session.run(X), session.run(X)])


def test_a_lowered_program_is_copied_but_not_pickled():
    program = lowered(Running(), torch.tensor(X))
    program.run(X)
    assert_close(copy.deepcopy(program).run(X), program.run(X))
    with pytest.raises(TypeError, match="save it, and pickle what"):
        pickle.dumps(program)
