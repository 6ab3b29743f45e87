"""PyTorch's pool of OpenMP threads."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from fxlower.host import HOST

_SOFT_PAUSE = 1


def runtime() -> ctypes.CDLL | None:
    """The library that runs PyTorch's threads, if PyTorch is loaded and those threads exist in this process."""
    torch = sys.modules.get("torch")
    return None if torch is None or HOST.is_forked() else _runtime_of(str(torch.__file__))


@functools.cache
def _runtime_of(package: str) -> ctypes.CDLL | None:
    if sys.platform != "linux":
        return None
    # In the dynamic linker's order: a preloaded library, such as Intel's, wins over the one that PyTorch ships.
    libraries = ctypes.CDLL(None), ctypes.CDLL(str(Path(package).parent / "lib" / "libtorch_cpu.so"))
    return next((each for each in libraries if hasattr(each, "GOMP_parallel")), None)


def rest() -> None:
    """Idle threads spin for milliseconds after each eager op. OpenMP brings them back for the next one."""
    if pause := getattr(runtime(), "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


@contextlib.contextmanager
def unpinned() -> Iterator[None]:
    """Threads that start meanwhile may use all of OpenMP's cores, and not just the one to which it binds the caller."""
    if not (cores := _bound_cores()):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, own | cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _bound_cores() -> set[int]:
    torch = sys.modules.get("torch")
    library, cores = torch and _runtime_of(str(torch.__file__)), set[int]()
    if library and library.omp_get_proc_bind():
        for place in range(library.omp_get_num_places()):
            numbers = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, numbers)
            cores.update(numbers)
    return cores
