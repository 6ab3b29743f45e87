"""Where intermediates live: slots of one arena, planned once for all sizes, and the arenas that calls borrow."""

from __future__ import annotations

import contextlib
import mmap
import weakref
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from fxlower.executors.native.kernels.loops import Copy
from fxlower.executors.native.schedule.fusion import Step
from fxlower.ir import Dim, Value, dims

_TYPICAL_SIZE = 64
"""Stands for every symbol when slots are matched to values. Any other value only wastes some memory."""
_HUGE_PAGE = 2 << 20


@dataclass(frozen=True)
class ArenaPlan:
    slot_of: dict[Value, int]
    slot_bytes: list[tuple[Dim, ...]]
    """A slot must hold the largest of its entries."""


def plan_arena(steps: Sequence[Step], placed: Collection[Value]) -> ArenaPlan:
    """Give each value that is not yet `placed` a slot, which is free again after its last reader."""
    last_use = {value: step for step in steps for value in step.buffers}
    slot_of: dict[Value, int] = {}
    needs: list[set[Dim]] = []
    capacities: list[int] = []
    free: list[int] = []
    for step in steps:
        if isinstance(step.kernel, Copy):
            copy, source = step.buffers
            if copy not in placed and source in slot_of and last_use[source] is step:
                slot_of[copy] = slot_of[source]  # So a chain of scatters copies nothing.
                continue
        for value in step.buffers:
            if value in placed or value in slot_of:
                continue
            need = dims.normal(value.type.numel * value.type.dtype.itemsize)
            typical = _typical(need)
            # Among equal fits the slot that was freed last wins, since it is likeliest to be in cache.
            slot = min(reversed(free), key=lambda slot: _misfit(capacities[slot], typical), default=len(needs))
            if slot == len(needs):
                needs.append(set())
                capacities.append(0)
            else:
                free.remove(slot)
            slot_of[value], capacities[slot] = slot, max(capacities[slot], typical)
            needs[slot].add(need)
        free += [slot_of[value] for value in step.buffers if value in slot_of and last_use[value] is step]
    return ArenaPlan(slot_of, [without_dominated(each) for each in needs])


def without_dominated(sizes: Collection[Dim]) -> tuple[Dim, ...]:
    """Fewer sizes with the same maximum."""
    largest = max((size for size in sizes if isinstance(size, int)), default=0)
    return (largest, *(size for size in sizes if not isinstance(size, int)))


def _typical(size: Dim) -> int:
    try:
        return dims.evaluate(size, defaultdict(lambda: _TYPICAL_SIZE))
    except ZeroDivisionError:  # The made-up sizes need not satisfy the graph's checks.
        return 0


def _misfit(capacity: int, need: int) -> tuple[bool, int]:
    return capacity < need, abs(capacity - need)


class Arena:
    """Memory that goes back to the system with this object."""

    def __init__(self, size: int) -> None:
        self.size = -(-size // _HUGE_PAGE) * _HUGE_PAGE
        try:
            self._pages = mmap.mmap(-1, self.size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {size} bytes for intermediate results") from error
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            self._pages.madvise(mmap.MADV_HUGEPAGE)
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

    def borrow(self, size: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Arena(size)
        # Room to spare keeps a cache that grows by a token from mapping new memory at each call.
        return arena if arena.size >= size else Arena(size + size // 4)

    def give_back(self, arena: Arena) -> None:
        self._idle.append(arena)
