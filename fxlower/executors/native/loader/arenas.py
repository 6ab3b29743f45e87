"""The memory that a call borrows for its intermediate results and its threads' scratch buffers."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence

import numpy as np

from fxlower.host import HOST

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64
_STAGGER = 5 * _ALIGNMENT
"""The gap between buffers, so that those whose sizes are powers of two do not all start in the same cache sets."""


def padded(length: int) -> int:
    """The distance from a buffer's start to the next one's."""
    return length // _ALIGNMENT * _ALIGNMENT + _STAGGER


def centring(length: int, room: int) -> int:
    """The offset of a value in the middle of its slot.

    Threads share out each value in order. So the first half of them stays in the first half of the slot, whatever lies
    there, and need not take cache lines from the others, which may be on another chip.
    """
    return (room - length) // 2 // _ALIGNMENT * _ALIGNMENT


class Arena:
    """Memory that goes back to the system with this object."""

    def __init__(self, size: int) -> None:
        self.size = -(-size // _HUGE_PAGE) * _HUGE_PAGE
        try:
            self._pages = HOST.new_pages(self.size + _HUGE_PAGE, are_huge=True)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size} bytes for intermediate results") from error
        start = np.frombuffer(self._pages, np.uint8).ctypes.data
        self.address = start + -start % _HUGE_PAGE


class ArenaPool:
    """One arena for each call in progress. All compiled graphs share them, since a thread runs one at a time."""

    _shared: weakref.ref[ArenaPool] | None = None

    def __init__(self) -> None:
        self._idle: list[Arena] = []

    @classmethod
    def shared(cls) -> ArenaPool:
        """The pool lives only as long as some executable holds it."""
        pool = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(pool)
        return pool

    def place(self, lengths: Sequence[int]) -> list[int]:
        """Where each of these buffers starts in an arena, and then the arena's size."""
        return list(itertools.accumulate(map(padded, lengths), initial=0))

    def borrow(self, size: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Arena(size)
        if arena.size >= size:
            return arena
        del arena  # Both may not fit.
        try:
            return Arena(size + size // 4)  # So that a cache that grows by a token does not map memory at each call.
        except MemoryError:
            return Arena(size)

    def give_back(self, arena: Arena) -> None:
        self._idle.append(arena)
