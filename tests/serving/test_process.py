"""What only a new process shows: its state after the first compilation, forking, and exiting."""

import os
import subprocess
import sys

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
