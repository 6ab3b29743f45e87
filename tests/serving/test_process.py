"""What only a new process shows: its state after the first compilation, forking, and exiting."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import EXECUTORS

PRELUDE = f"""
import os, signal, sys, torch
signal.alarm(600)  # A hang must fail the test, and not block the suite.
torch.set_num_threads(2)
torch.set_grad_enabled(False)
model, x = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()), torch.randn(256, 256)
expected = model(x).numpy()
compiled = [
    torch.compile(model, backend="fxlower", fullgraph=True, options=dict(executor=name, freeze=freeze, fallback=False))
    for name in {EXECUTORS}
    for freeze in (False, True)
]

def answers():
    return all(abs(each(x).numpy() - expected).max() < 1e-4 for each in compiled)
"""


def run(script, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    return subprocess.run(
        [sys.executable, "-c", script], env=inherited | environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.split()


def test_state_is_left_as_found_and_a_forked_child_answers_and_exits():
    script = """
import numpy as np

def state():
    flushes_denormals = np.float32(1e-38) * np.float32(0.01) == 0
    return flushes_denormals, torch.get_num_threads(), torch.get_rng_state().tolist(), np.geterr()

torch.set_flush_denormal(True)
before = state()
print(answers(), state() == before, os.environ["ORT_DISABLE_TELEMETRY"], flush=True)

if not os.fork():
    signal.alarm(120)
    print(answers(), flush=True)
    torch.compiler.reset()
    del compiled
    sys.exit()
print(os.wait()[1], answers())
"""
    assert run(PRELUDE + script) == ["True", "True", "1", "True", "0", "True"]


@pytest.mark.skipif(sys.platform != "linux", reason="threads are rested only on Linux")
def test_torchs_idle_threads_make_way_for_onnx_runtimes():
    script = """
def threads():
    return set(os.listdir("/proc/self/task"))

on_onnx = torch.compile(model, backend="fxlower", options=dict(executor="onnx", fallback=False))
on_onnx(x)
model(x)
busy = threads()
on_onnx(x)
signal.alarm(60)
while threads() >= busy:  # They end in their own time.
    os.sched_yield()
print(abs(model(x).numpy() - expected).max() < 1e-4)
"""
    assert run(PRELUDE + script) == ["True"]


def test_the_users_choice_of_telemetry_stands():
    """With ONNX Runtime itself blocked, so that nothing can be sent."""
    script = """
import os, sys, types
sys.modules["fxlower"] = package = types.ModuleType("fxlower")  # Spares importing torch.
package.__path__ = [os.environ["PACKAGE"]]
sys.modules["onnxruntime"] = None
try:
    import fxlower.executors.onnx
except ModuleNotFoundError as error:
    print(error.name, os.environ["ORT_DISABLE_TELEMETRY"])
"""
    (package,) = sys.modules["fxlower"].__path__
    assert run(script, ORT_DISABLE_TELEMETRY="0", PACKAGE=package) == ["onnxruntime", "0"]


FIRST_CALL = """
import os, signal, sys, torch
signal.alarm(300)
torch.set_num_threads(2)

def first_call(**options):
    compiled = torch.compile(lambda x: x.sin() * 2, backend="fxlower", options=dict(fallback=False, **options))
    return abs(compiled(torch.ones(16384))[-1].item() - 1.682942) < 1e-5
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux about the process")


@linux_only
def test_a_child_that_is_forked_before_the_first_compilation():
    script = f"""
torch.zeros(1 << 20).add_(1)  # Starts OpenMP's threads.
if not os.fork():
    signal.alarm(120)
    print(*(first_call(executor=name) for name in {EXECUTORS}), flush=True)
    os._exit(0)
print(os.wait()[1])
"""
    assert run(FIRST_CALL + script) == ["True"] * len(EXECUTORS) + ["0"]


@linux_only
def test_auto_does_without_executable_memory():
    script = """
import ctypes
from fxlower.executors.choice import executor_named
is_denied = ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) == 0  # PR_SET_MDWE, for this process alone.
print(is_denied, first_call(), executor_named("auto").name)
"""
    is_denied, *outcome = run(FIRST_CALL + script)
    if is_denied != "True":
        pytest.skip("this kernel cannot deny executable memory")
    assert outcome == ["True", "onnx"]


@linux_only
def test_auto_does_without_forks_and_a_home_directory(tmp_path):
    script = f"""
import pwd, torch._dynamo, torch._inductor.compile_fx
os.chdir({str(tmp_path)!r})
for name in ("HOME", "XDG_CACHE_HOME", "FXLOWER_CACHE_DIR"):
    os.environ.pop(name, None)
pwd.getpwuid = {{}}.__getitem__
del os.register_at_fork
print(first_call(), os.listdir())
"""
    assert run(FIRST_CALL + script) == ["True", "[]"]


def test_a_first_call_after_the_main_thread_has_returned():
    script = f"""
import threading, torch._dynamo

def serve():
    threading.main_thread().join()
    print(*(first_call(executor=name) for name in {EXECUTORS}))

threading.Thread(target=serve).start()
"""
    assert run(FIRST_CALL + script) == ["True"] * len(EXECUTORS)


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it needs two cores on Linux")
def test_onnx_runtimes_threads_do_not_inherit_openmps_binding():
    script = """
import onnxruntime
first_call(executor="numpy")
before = set(os.listdir("/proc/self/task"))
first_call(executor="onnx")
new = set(os.listdir("/proc/self/task")) - before
print(len(os.sched_getaffinity(0)), max(len(os.sched_getaffinity(int(thread))) for thread in new) > 1)
"""
    assert run(FIRST_CALL + script, OMP_PROC_BIND="close", OMP_PLACES="threads", ORT_DISABLE_TELEMETRY="1") == [
        "1",
        "True",
    ]


@pytest.mark.skipif("native" not in EXECUTORS, reason="it needs the native executor")
def test_a_preloaded_openmp_runs_the_kernels(tmp_path):
    """As it runs PyTorch's. Another library would start a second pool, on the one core of a pinned caller."""
    from fxlower.host import openmp

    class Found(ctypes.Structure):
        _fields_ = [("file", ctypes.c_char_p), *((name, ctypes.c_void_p) for name in "abc")]

    ctypes.CDLL(None).dladdr(openmp.runtime().GOMP_parallel, ctypes.byref(found := Found()))
    other = tmp_path / "libother.so"
    other.write_bytes(Path(found.file.decode()).read_bytes().replace(b"libgomp", b"libothr"))
    script = """
torch.zeros(1 << 20).add_(1)
first_call(executor="numpy")
import llvmlite.binding, threading
before = set(os.listdir("/proc/self/task"))
torch.compile(lambda x: x.sin() * 2, backend="fxlower")(torch.ones(1 << 20))
print(set(os.listdir("/proc/self/task")) <= before | {str(each.native_id) for each in threading.enumerate()})
"""
    assert run(FIRST_CALL + script, LD_PRELOAD=str(other)) == ["True"]
