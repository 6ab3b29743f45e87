"""A file is somebody else's data. It is refused with one error, or it runs as its graph says."""

import contextlib
import copy
import functools
import json
import random
import traceback
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import fxlower
from fxlower import ProgramFileError
from fxlower.runtime.errors import ERRORS
from fxlower.saved import container, graph_reader
from fxlower.saved.opened import OpenedFile
from tests.support import EXECUTORS

FIXTURE = Path(__file__).parent / "fixtures" / "version1.fxl"
GOOD = FIXTURE.read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a saved program"),
        (b"PK\x03\x04" + bytes(99), "not a saved program"),
        (b"\xff" * 8 + b"{}", "not a saved program"),
        (safetensors.numpy.save({"x": np.ones(2)}), "a safetensors file of another kind"),
        (GOOD[:100], "truncated: it ends after 100 bytes"),
        (GOOD[:-1], "truncated: the tensor .* lacks 1 bytes"),
        (GOOD + b"x", "1 bytes follow its last tensor"),
        (GOOD.replace(b'"version":"1"', b'"version":"7"'), "format version 7, .* upgrade fxlower"),
        (GOOD.replace(b'"version":"1"', b'"version":"0"'), "states no format version"),
        (GOOD.replace(b'"op":"gelu"', b'"op":"take"'), "graph was altered"),
        (GOOD.replace(b'"shape":[9,64]', b'"shape":[64,9]', 1), "graph was altered"),
        (GOOD.replace(b'"shape":[9,64]', b'"shape":[9,65]', 1), "not where its header says"),
        ((10**5).to_bytes(8, "little") + b'{"a":'.ljust(10**5, b"["), "header is not JSON"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_file_is_refused(content, cause, tmp_path):
    (path := tmp_path / "model.fxl").write_bytes(content)
    with pytest.raises(ProgramFileError, match=f"cannot load .*model.fxl: .*{cause}"):
        fxlower.load(path)


def test_a_damaged_weight_is_refused_unless_the_check_is_declined(tmp_path):
    at = GOOD.index(OpenedFile(FIXTURE).contents.tensors["tensor0"].tobytes())
    (path := tmp_path / "model.fxl").write_bytes(GOOD[:at] + bytes(4) + GOOD[at + 4 :])
    fxlower.load(path, executor="numpy", verify_weights=False)
    for how in ({}, {"verify_weights": True}):
        with pytest.raises(ProgramFileError, match="weights were altered"):
            fxlower.load(path, **how)


def written(text, folder, tensors=None):
    """With a checksum that fits, as anyone can make one."""
    container.write(folder / "model.fxl", container.Draft.of(json.dumps(text).encode(), tensors or {}))
    return folder / "model.fxl"


def program_of(*nodes, outputs=(1,), checks=(), **changes):
    """Of x: f32[a] and n, an integer."""
    vector = {"dtype": "f32", "shape": ["a"]}
    nodes = [{"inputs": [0], "origin": 0} | each for each in nodes]
    return {
        "symbols": ["a", "n"],
        "arguments": [{"name": "x", "type": vector}, {"name": "n", "size": "n"}],
        "input_types": [vector],
        "state": [],
        "weights": [],
        "repack": False,
        "updates": [],
        "origins": [["", "", "", "", 0]],
        "parameters": [["x", None], ["n", None]],
        "positional": 2,
        "returns": None,
        "results": [{"tensor": 0}],
        "graph": {"checks": list(checks), "nodes": nodes, "outputs": list(outputs)},
    } | changes


def sliced(start, size, step=1):
    return {"op": "slice", "axis": 0, "start": start, "size": size, "step": step}


ZERO = {"op": "constant", "inputs": [], "array": {"dtype": "f32", "shape": [], "data": "AAAAAA=="}}
NEGATE = {"op": "elementwise", "function": "neg"}


@pytest.mark.parametrize(
    ("text", "n", "problem"),
    [
        (program_of({"op": "reshape", "shape": [1000000]}), 0, r"must be f32\[1000000\]"),
        (program_of(sliced("n", 2)), 3, "slice is out of range"),
        (program_of(sliced("n", 2)), -1, "slice is out of range"),
        (program_of(sliced(0, "n", 2)), 3, "slice is out of range"),
        (program_of(sliced(1, "n", -1)), 3, "slice is out of range"),
        (program_of(sliced(0, "n")), -1, "cannot be negative"),
        (program_of(ZERO, {"op": "pad", "inputs": [0, 1], "widths": [["n", 9]]}, outputs=[2]), -3, "be negative"),
        (program_of({"op": "broadcast", "shape": ["n", "n", "a"]}), 1 << 31, "a tensor may have"),
        (program_of({"op": "iota", "inputs": [], "size": "n"}), -1, "cannot be negative"),
        (program_of(sliced(0, 2), updates=[[0, 0]]), 0, r"must be f32\[2\]"),
    ],
)
def test_what_a_graph_needs_of_its_sizes_is_checked_in_each_call(text, n, problem, executor, tmp_path):
    program = fxlower.load(written(text, tmp_path), executor=executor)
    with pytest.raises(RuntimeError, match=problem):
        program.run(np.ones(4, np.float32), n)


def test_what_is_learned_of_a_late_symbol_is_checked_before_it_is_used(tmp_path):
    """k >= 9 and k == a prove the slice safe, but k is known only after the slice has been read."""
    check = {"error": "ShapeError", "message": "too short", "origin": 0}
    checks = [
        check | {"left": "k", "relation": ">=", "right": 9},
        check | {"left": "k", "relation": "==", "right": "a"},
    ]
    as_bool, nonzero = {"op": "cast", "dtype": "bool"}, {"op": "nonzero", "inputs": [1], "binds": ["k"]}
    text = program_of(as_bool, nonzero, sliced(0, 9), outputs=[3], checks=checks)
    with pytest.raises(RuntimeError, match="too short: needs a >= 9"):
        fxlower.load(written(text, tmp_path), executor="numpy").run(np.ones(4, np.float32), 0)


def nested(depth):
    graph = {"checks": [], "nodes": [], "outputs": [0]}
    for _ in range(depth):
        loop = {
            "op": "while",
            "binds": [],
            "condition": graph,
            "body": graph | {"nodes": []},
            "inputs": [0],
            "origin": 0,
        }
        graph = graph | {"nodes": [loop]}
    return graph


def repeated(kind, operand, count):
    return functools.reduce(lambda left, _: [kind, left, operand], range(count - 1), operand)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (program_of({"op": "torch_call"}), "node 0 .* no op 'torch_call'"),
        (program_of(NEGATE | {"inputs": [1]}), "node 0 .* number 1 of only 1"),
        (program_of(NEGATE | {"inputs": [0, 0]}), "wrong number of operands"),
        (program_of({"op": "softmax", "axis": 1}), "bad axis"),
        (program_of({"op": "check", "error": "SystemExit", "message": ""}), "'SystemExit' is not one of"),
        (program_of({"op": "reshape", "shape": ["__import__('os')"]}), "has no value here"),
        (program_of({"op": "reshape", "shape": [repeated("mul", "a", 9)]}), "degree 8"),
        (program_of({"op": "reshape", "shape": [repeated("add", "a", 300)]}), "256 operands"),
        (program_of({"op": "broadcast", "shape": [["add", ["add", "a", "n"], 1]] * 7 + ["a"]}), "256 terms"),
        (program_of({"op": "broadcast", "shape": [1] * 64 + ["a"]}), "64 axes"),
        (program_of({"op": "iota", "inputs": [], "size": 1 << 41}), "a tensor may have"),
        (program_of({"op": "dim_value", "inputs": [], "dim": ["mul", 1 << 62, 64]}), "fit 64 bits"),
        (program_of({"op": "broadcast", "shape": [0, 1 << 40, 1 << 40, "a"]}), "a tensor may have"),
        (program_of(NEGATE, checks=[{"left": "b", "right": 0}]), "a symbol that nothing binds"),
        (program_of(*[NEGATE] * 1001), "limit is 1000 nodes"),
        (program_of(graph=nested(17)), "nest 16 deep"),
        (program_of(NEGATE, symbols=["a", "n", "b"]), "no argument gives a symbol its value"),
        (program_of(NEGATE, weights=["absent"]), "lacks 'absent'"),
        (program_of({"op": "cast", "dtype": "i8"}, updates=[[0, 0]]), "dtype of what it overwrites"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_graph_is_refused(text, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_reader, "MOST_NODES", 1000)
    with pytest.raises(ProgramFileError, match=cause):
        fxlower.load(written(text, tmp_path))


def places_in(tree):
    for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if key not in ("origins", "origin", "message"):
            yield tree, key
            yield from places_in(each) if isinstance(each, dict | list) else ()


def mutated(text, rng):
    places = list(places_in(text := copy.deepcopy(text)))
    parent, key = rng.choice(places)
    alike = [owner[name] for owner, name in places if name == key or type(owner[name]) is type(parent[key])]
    strange = [
        None,
        True,
        -1,
        0,
        1 << 31,
        1 << 70,
        0.5,
        "",
        [],
        {},
        ["floordiv", 1, 0],
        ["mul", -1, text["symbols"][0]],
    ]
    if rng.random() < 0.1:
        del parent[key]
    elif type(parent[key]) is int and rng.random() < 0.5:
        parent[key] += rng.choice([-2, -1, 1, 2])
    else:
        parent[key] = copy.deepcopy(rng.choice(alike if rng.random() < 0.8 else strange))
    return text


def outcome(path, executor):
    """numpy would raise, or give other numbers, where generated code read out of bounds."""
    try:
        return fxlower.load(path, executor=executor)(np.array([7, 1, 5, 5, 0, 2, 3, 8]), np.ones((4, 1), np.float32))
    except (TypeError, *ERRORS.values()) as error:
        if not traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise"):
            raise  # It is an accident, and no check.
        return type(error)


def fuzz(seeds, folder):
    contents = OpenedFile(FIXTURE).contents
    text, outcomes = json.loads(contents.text), []
    for seed in seeds:
        changed = mutated(text, random.Random(seed))
        if may_loop_for_ever(changed, text):
            continue
        path = written(changed, folder, contents.tensors)
        outcomes.append(expected := outcome(path, "numpy"))
        if expected is not ProgramFileError:
            found = outcome(path, EXECUTORS[-1])
            assert isinstance(found, tuple) == isinstance(expected, tuple), seed
            for ours, theirs in zip(found, expected, strict=True) if isinstance(found, tuple) else ():
                if isinstance(ours, np.ndarray):
                    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=str(seed))
    return outcomes


def may_loop_for_ever(changed, text):
    """A valid program may do so."""
    (loop,) = (each for each in text["graph"]["nodes"] if each["op"] == "while")
    with contextlib.suppress(KeyError, TypeError):
        return any(each["op"] == "while" and each != loop for each in changed["graph"]["nodes"])
    return False


@pytest.mark.parametrize("first", [0, 100])
def test_a_mutated_graph_is_refused_or_runs_as_its_definition(first, tmp_path):
    outcomes = fuzz(range(first, first + 100), tmp_path)
    assert ProgramFileError in outcomes
    assert any(isinstance(each, tuple) for each in outcomes)


def test_mutated_bytes_are_refused_or_change_nothing(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "model.fxl", 0
    original = OpenedFile(FIXTURE).contents
    for _ in range(1000):
        content = bytearray(GOOD)
        content[rng.randrange(8 + int.from_bytes(GOOD[:8], "little"))] = rng.choice(b'0123456789-"[]{},:\x00\xff')
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        try:
            contents = OpenedFile(path).contents
        except ProgramFileError:
            refused += 1
        else:
            assert contents.text == original.text
            np.testing.assert_equal(contents.tensors, original.tensors)
    assert refused > 800
