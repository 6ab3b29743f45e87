"""How many threads to use, and threads that are the system's own."""

import _thread
import importlib.util
import math
import os
from types import ModuleType

from fxlower.host import HOST, openmp


def default_count() -> int:
    """What `OMP_NUM_THREADS` says, or else the physical cores that this process may use, within its quota."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    with openmp.unpinned():
        return max(math.ceil(min(HOST.usable_cores(), HOST.cpu_quota())), 1)


def _unpatched(module: ModuleType) -> ModuleType:
    spec = importlib.util.find_spec(module.__name__)
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
    return fresh


system_threads = _unpatched(_thread)
"""A copy of `_thread`. In the usual one, gevent and eventlet replace threads by coroutines, which share a core."""
