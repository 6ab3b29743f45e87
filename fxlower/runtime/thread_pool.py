"""Keeps PyTorch's idle threads off the cores while an executor runs on a pool of its own."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable

import torch

_SOFT_PAUSE = 1
_PROCESS = os.getpid()


def rest_torch_threads() -> None:
    """They spin for milliseconds after each eager op. OpenMP brings them back for the next one."""
    # A forked child would wait for threads that it does not have.
    if sys.platform == "linux" and os.getpid() == _PROCESS and (pause := _openmp_pause()):
        pause(_SOFT_PAUSE)


@functools.cache
def _openmp_pause() -> Callable[[int], int] | None:
    library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so"))
    return getattr(library, "omp_pause_resource_all", None)
