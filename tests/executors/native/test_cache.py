"""The disk cache, and the life of compiled code."""

import dataclasses
import errno
import gc
import os
import sys
import tempfile
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from fxlower.executors.native import isa
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.compile import objects
from fxlower.executors.native.compile.dispatcher import Dispatch, HelpTeam, LeadTeam
from fxlower.executors.native.compile.llvm import Compiler, compile_all
from fxlower.executors.native.isa import x86
from fxlower.executors.native.loader import linker, processor
from fxlower.executors.native.loader.arenas import ArenaPool
from fxlower.ops import constant
from fxlower.runtime import cache
from tests.executors.native.harness import call, compiled, random

X = random(23)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FXLOWER_CACHE_DIR", str(tmp_path))


@pytest.fixture
def compilations(monkeypatch):
    """The names of the loop kernels that LLVM is asked for."""
    names, generate = [], Routine.build

    def spy(routine, machine):
        names.extend([routine.symbol] * routine.symbol.startswith("Loop"))
        return generate(routine, machine)

    monkeypatch.setattr(Routine, "build", spy)
    return names


def run(factor=325, machine=None):
    """Compile, check the answer, and let go of the code."""
    (result,) = call(*compiled(lambda x: x * factor, X, machine=machine), [X])
    np.testing.assert_array_equal(result, X * np.float32(factor))


def entries():
    return sorted(cache.directory().iterdir())


def test_a_second_compilation_comes_from_disk(compilations):
    run()
    run()
    assert len(compilations) == 1
    cache.clear()
    assert cache.size() == 0
    run()
    assert len(compilations) == 2


def test_the_key_covers_the_code_the_processor_and_the_generator(compilations, monkeypatch):
    run()
    run(factor=35)
    run(machine=x86.HASWELL)
    monkeypatch.setattr(cache, "_source_digest", lambda: "another")
    run()
    assert len(compilations) == 4


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:200] + b"?!" + path.read_bytes()[202:]),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_entry_is_compiled_again(damage, compilations):
    run()
    for path in entries():
        DAMAGE[damage](path)
    run()
    run()
    assert len(compilations) == 2


def test_an_entry_of_another_key_or_user_is_not_loaded(monkeypatch):
    cache.store("a", b"code")
    assert cache.load("a") == b"code"
    (cache.directory() / "a.kernel").rename(cache.directory() / "b.kernel")
    assert cache.load("b") is None
    cache.store("c", b"code")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cache.load("c") is None


def test_the_cache_is_private_and_holds_no_tensor():
    secret = random(64)
    compiled(lambda x: x.unsqueeze(1) * constant(x.builder, secret) + float(secret[0]), X)
    assert entries()
    assert not any(path.stat().st_mode & 0o077 for path in [cache.directory(), *entries()])
    assert not any(secret[0].tobytes() in path.read_bytes() for path in entries())


def test_a_cache_that_others_may_write_says_so_once(caplog, monkeypatch):
    monkeypatch.setattr(cache, "_refused", set())
    for _ in range(3):
        run()
        for path in entries():
            path.chmod(0o660)  # As Kubernetes leaves a volume's files.
        gc.collect()
    assert [("FXLOWER_CACHE_DIR" in each.message) for each in caplog.records] == [True]


@pytest.mark.parametrize("python", [sys.executable, "/no/such/python"])
def test_helper_processes_compile_the_same_code(python, monkeypatch):
    machine, compiled_here = isa.of_host(), []
    texts = [each.build(machine).module() for each in (Dispatch(), HelpTeam(), LeadTeam())]
    alone, compile_one = compile_all(texts, objects.target_of(machine), 1), Compiler.compile
    monkeypatch.setattr("fxlower.executors.native.compile.llvm._LEAST_TEXT_FOR_A_HELPER", 1)
    monkeypatch.setattr(Compiler, "compile", lambda self, text: compiled_here.append(text) or compile_one(self, text))
    monkeypatch.setattr(sys, "executable", python)
    assert compile_all(texts, objects.target_of(machine), 3) == alone
    assert len(compiled_here) == (1 if os.path.exists(python) else 3)


def test_an_unusable_directory_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FXLOWER_CACHE_DIR", str(tmp_path / "file"))
    run()
    assert cache.size() == 0


@pytest.mark.parametrize(("module", "name"), [(tempfile, "mkstemp"), (os, "replace")])
def test_a_full_disk_leaves_nothing_behind(module, name, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(module, name, refuse)
    run()
    assert entries() == []


def test_the_least_recently_used_entries_go_first(monkeypatch):
    for age, key in enumerate("abc"):
        cache.store(key, bytes(1000))
        os.utime(cache.directory() / f"{key}.kernel", (age, age))
    cache.load("a")
    monkeypatch.setattr(cache, "LIMIT_BYTES", 2500)
    cache.trim()
    assert [path.stem for path in entries()] == ["a", "c"]


def test_the_cache_stays_near_its_limit_and_is_seldom_listed(monkeypatch):
    sizes, trim = [], cache.trim
    monkeypatch.setattr(cache, "LIMIT_BYTES", 128_000)
    monkeypatch.setattr(cache, "trim", lambda: (sizes.append(cache.size()), trim()))
    for key in range(1500):
        cache.store(str(key), bytes(200))
    assert cache.LIMIT_BYTES < max(*sizes, cache.size()) < 1.2 * cache.LIMIT_BYTES
    assert len(sizes) < 200


def test_a_reader_never_sees_half_an_entry():
    versions = [bytes([n]) * 100_000 for n in range(4)]
    cache.store("key", versions[0])

    def write_and_read(n):
        cache.store("key", versions[n % 4])
        return cache.load("key")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(100))) <= set(versions)


def test_code_and_arenas_go_with_the_last_executable(monkeypatch):
    monkeypatch.setattr(ArenaPool, "_shared", None)
    first, second = (compiled(lambda x: x * 775, X) for _ in range(2))
    code, pool = weakref.ref(first[0]._code[0]), weakref.ref(ArenaPool.shared())
    del first
    gc.collect()
    np.testing.assert_array_equal(call(*second, [X])[0], X * np.float32(775))
    assert code() is second[0]._code[0]
    del second
    assert (code(), pool()) == (None, None)


def test_the_key_covers_the_generator_when_it_is_imported_from_a_zip(tmp_path, monkeypatch):
    def version(source):
        with zipfile.ZipFile(archive := tmp_path / f"{len(source)}.zip", "w") as file:
            file.writestr("fxlower/executors/native/generator.py", source)
        monkeypatch.setattr(cache.resources, "files", lambda package: zipfile.Path(archive, f"{package}/"))
        return cache._source_digest.__wrapped__()

    assert version("x = 1") != version("x = 22")


def test_features_that_the_host_does_not_report_are_switched_off(monkeypatch):
    reported = dict(llvm.get_host_cpu_features()) | {"avx512vl": False, "gfni": False}
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: reported)
    monkeypatch.setattr(processor, "of_host", processor.of_host.__wrapped__)
    host = isa.of_host.__wrapped__()
    assert {"gfni", "avx512vl"} <= set(host.absent)
    assert host.lanes == 8


def test_a_linker_goes_with_the_last_of_its_code():
    code = objects.object_code(Dispatch(), isa.of_host())
    copies = (
        dataclasses.replace(code, key=f"copy {number}") for number in range(3 * linker._LIBRARIES_FOR_EACH_LINKER)
    )
    linkers = [weakref.ref(linker.link(each).linker) for each in copies]
    assert linkers[len(linkers) // 2]() is None
    assert linkers[-1]() is not None
