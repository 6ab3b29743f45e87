"""The threads of a loaded program, in a process without PyTorch."""

import math
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from fxlower.host import HOST, posix, threads
from tests.programs.models import lowered
from tests.support import EXECUTORS

pytestmark = pytest.mark.skipif(sys.platform != "linux" or "native" not in EXECUTORS, reason="it asks Linux")

PRELUDE = """
import ctypes, gc, os, signal, time, numpy as np, fxlower
signal.alarm(120)
x = np.ones((512, 512), np.float32)
before = set(os.listdir("/proc/self/task"))

def helpers():
    return len(set(os.listdir("/proc/self/task")) - before)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    model, folder = nn.Linear(512, 512, bias=False), tmp_path_factory.mktemp("program")
    nn.init.eye_(model.weight)
    lowered(model, torch.ones(512, 512)).save(folder / "model.fxl")

    def run(script, first="", **variables):
        command = [sys.executable, "-c", first + PRELUDE + script]
        settings = os.environ | {"PYTHONPATH": os.getcwd()} | variables
        return subprocess.run(
            command, cwd=folder, env=settings, check=True, stdout=subprocess.PIPE, text=True
        ).stdout.split()

    return run


def test_helpers_follow_the_variable_and_end_with_their_program(run):
    script = """
program = fxlower.load("model.fxl")
program.run(x)
print(helpers())
del program
gc.collect()
while helpers():
    time.sleep(0.01)
"""
    assert run(script, OMP_NUM_THREADS="3") == ["2"]


def test_many_callers_share_a_bounded_number_of_helpers(run):
    script = """
from concurrent.futures import ThreadPoolExecutor
program = fxlower.load("model.fxl", threads=4)
with ThreadPoolExecutor(12) as pool:
    print(all((y == 1).all() for y in pool.map(program.run, [x] * 100)))
time.sleep(0.2)
print(helpers() <= max(3, os.cpu_count() - 1))
"""
    assert run(script) == ["True", "True"]


def test_helpers_are_real_threads_when_the_usual_ones_are_patched(run):
    """As gevent patches them."""
    script = """
program = fxlower.load("model.fxl", threads=2)
print((program.run(x) == 1).all(), helpers())
"""
    assert run(script, "import _thread, threading; _thread.start_new_thread = threading.Thread = None") == ["True", "1"]


@pytest.mark.parametrize("team", ["PyTorch's", "own"])
def test_helpers_take_the_callers_denormal_mode(team, run):
    script = f"""
import torch
from fxlower.host import openmp
{"openmp.runtime = lambda: None" * (team == "own")}
program, tiny = fxlower.load("model.fxl", threads=2), x * 1e-40
for flushes in (False, True, False):
    torch.set_flush_denormal(flushes)
    print(*{{int(np.count_nonzero(program.run(tiny).view(np.int32))) for _ in range(5)}})
"""
    assert run(script) == ["262144", "0", "262144"]


def test_the_default_is_not_one_core_where_openmp_has_bound_the_caller(run):
    script = """
import torch
from fxlower.host import threads
print(threads.default_count())
"""
    assert run(script, OMP_NUM_THREADS="", OMP_PROC_BIND="close") == run(script, OMP_NUM_THREADS="")


@pytest.mark.parametrize(
    ("own", "files", "quota"),
    [
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "max 100000"}, 1.5),
        (
            "3:cpu,cpuacct:/elsewhere",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_the_default_keeps_to_physical_cores_and_the_quota(own, files, quota, tmp_path, monkeypatch):
    siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    for name, text in (files | siblings | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name, path in {"_PROCESSORS": tmp_path, "_CONTROL_GROUPS": tmp_path, "_OWN_GROUPS": tmp_path / "own"}.items():
        monkeypatch.setattr(posix, name, path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert HOST.cpu_quota() == quota
    assert threads.default_count() == math.ceil(min(quota, 8))
