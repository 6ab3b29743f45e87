"""Where intermediates live: slots of one arena, planned once for all sizes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from fxlower.executors.native.schedule.launches import Schedule
from fxlower.ir import Dim, Value, dims


@dataclass(frozen=True)
class ArenaPlan:
    slot_of: dict[Value, int]
    slot_bytes: list[tuple[Dim, ...]]
    """A slot must hold the largest of its entries."""


def plan_arena(schedule: Schedule, placed: Collection[Value]) -> ArenaPlan:
    """Give each value that is not yet `placed` a slot, which is free again after its last reader."""
    released = _released_after(schedule)
    slot_of: dict[Value, int] = {}
    needs: list[set[Dim]] = []
    capacities: list[int] = []
    free: list[int] = []
    for at, launch in enumerate(schedule.launches):
        for value in launch.buffers:
            if value in placed or value in slot_of:
                continue
            need = dims.normal(value.type.numel * value.type.dtype.itemsize)
            typical = dims.typical(need)
            # Among equal fits the slot that was freed last wins, since it is likeliest to be in cache.
            slot = min(reversed(free), key=lambda slot: _misfit(capacities[slot], typical), default=len(needs))
            if slot == len(needs):
                needs.append(set())
                capacities.append(0)
            else:
                free.remove(slot)
            slot_of[value], capacities[slot] = slot, max(capacities[slot], typical)
            needs[slot].add(need)
        free += [slot_of[value] for value in released[at] if value in slot_of]
    return ArenaPlan(slot_of, [without_dominated(each) for each in needs])


def _released_after(schedule: Schedule) -> list[list[Value]]:
    """For each launch, the values that nothing later reads. Each round of a loop reads what was made before it."""
    uses = [(value, at) for at, launch in enumerate(schedule.launches) for value in launch.buffers]
    first, last = dict(reversed(uses)), dict(uses)
    for start, stop in schedule.loops():
        inside = (value for launch in schedule.launches[start:stop] for value in launch.buffers)
        last.update((value, max(last[value], stop)) for value in inside if first[value] < start)
    released: list[list[Value]] = [[] for _ in schedule.launches]
    for value, at in last.items():
        released[at].append(value)
    return released


def without_dominated(sizes: Collection[Dim]) -> tuple[Dim, ...]:
    """Fewer sizes with the same maximum."""
    largest = max((size for size in sizes if isinstance(size, int)), default=0)
    return (largest, *(size for size in sizes if not isinstance(size, int)))


def _misfit(capacity: int, need: int) -> tuple[bool, int]:
    return capacity < need, abs(capacity - need)
