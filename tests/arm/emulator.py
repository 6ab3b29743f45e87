"""Calls functions in an arm64 Python under qemu. Code can be generated here, where that is quick, and run there."""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

from fxlower.executors.native import isa

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".arm"
CORE = os.environ.get("ARM_CORE")
"""qemu's name for the core that `make test-arm` is testing."""


def command(*arguments):
    system = FOLDER / "arm64"
    qemu = FOLDER / "amd64/usr/bin/qemu-aarch64-static"
    paths = f"PYTHONPATH={FOLDER / 'site'}:{ROOT}"
    return [qemu, "-cpu", CORE, "-L", system, "-E", paths, system / "usr/bin/python3", *arguments]


@functools.cache
def _worker():
    return subprocess.Popen(command("-m", __name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run(function, *arguments):
    worker = _worker()
    pickle.dump((function, arguments), worker.stdin)
    worker.stdin.flush()
    if not worker.stdout.peek():
        _worker.cache_clear()
        raise AssertionError(f"the emulated process died with status {worker.wait()}")
    result, error = pickle.load(worker.stdout)
    if error:
        raise error
    return result


def _own_isa():
    return isa.of_host()


@functools.cache
def instruction_set():
    """As the emulated process finds it."""
    return run(_own_isa)


if __name__ == "__main__":
    while sys.stdin.buffer.peek():
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            outcome = function(*arguments), None
        except Exception as error:
            outcome = None, error
        pickle.dump(outcome, sys.stdout.buffer)
        sys.stdout.buffer.flush()
