"""Keeps CPython's own housekeeping out of a compilation."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

_SLOTS = 1 << 15
"""A frame of so many words gets a chunk of twice that, whose second half holds about a thousand usual frames."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects that live until it ends, and each full pass walks the model and all of torch."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def unhindered(work: Callable[[], T]) -> T:
    """Calls `work` with the collector paused, and with room for all its frames.

    CPython holds frames in chunks of 16 KiB, and unmaps a chunk as soon as it is empty. Tracing crosses their edges
    tens of thousands of times, each for two system calls and a page fault.
    """
    with collector_paused():
        return work()


unhindered.__code__ = unhindered.__code__.replace(co_stacksize=_SLOTS)
