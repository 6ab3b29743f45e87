"""Keeps deep recursion from mapping and unmapping memory."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SLOTS = 1 << 15
"""A frame of so many words gets a chunk of twice that, whose second half holds about a thousand usual frames."""


def on_a_long_stack(work: Callable[[], T]) -> T:
    """Calls `work` with room for all its frames.

    CPython holds frames in chunks of 16 KiB, and unmaps a chunk as soon as it is empty. Tracing crosses their edges
    tens of thousands of times, each for two system calls and a page fault.
    """
    return work()


on_a_long_stack.__code__ = on_a_long_stack.__code__.replace(co_stacksize=_SLOTS)
