"""Runs an artifact whose kernels find some of the sizes, by counting the true elements of masks.

Memory is arranged as if each count were as large as its *room*. A count that exceeds that stops the run. The buffers
that must grow then move, and the run goes on. Later calls with the same sizes start with the larger room.
"""

from __future__ import annotations

import ctypes
import operator
from array import array
from collections.abc import Sequence

from fxlower.executors.native.loader import table as layout
from fxlower.executors.native.loader.arenas import Arena, ArenaPool
from fxlower.executors.native.loader.artifact import Count, NativeArtifact
from fxlower.executors.native.loader.executable import SECTION, NativeExecutable
from fxlower.runtime.bulk import picker
from fxlower.runtime.formulas import Bindings, SymbolValues

_FIRST_ROOM = 64
_SIZES = SECTION + layout.SIZES


class CountingExecutable(NativeExecutable):
    def __init__(self, artifact: NativeArtifact, arenas: ArenaPool | None = None) -> None:
        super().__init__(artifact, arenas)
        self._symbols = [each.symbol for each in artifact.counts]
        self._counts = picker([_SIZES + each.place for each in artifact.counts])
        self._rooms = picker([_SIZES + each.room_place for each in artifact.counts])
        self._first = _with_room(artifact.counts, _FIRST_ROOM)
        self._last: tuple[Bindings, Bindings] = {}, self._first
        """The sizes of the last call that needed more room, and the room that it came to have."""

    def __call__(self, sizes: SymbolValues, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        (last_sizes, room), given = self._last, [*inputs, *outputs]
        room = room if last_sizes == sizes else self._first
        arrangement, arena, table = self._set_up({**sizes, **room}, given, threads)
        arenas, addresses = [arena], [arena.address + start for start in arrangement.starts]
        self._launch(table.buffer_info()[0], arrangement.threads)
        while not (failure := self._launches.failure(table, SECTION)) and (count := self._exceeding(table)):
            alike = [each for each in self._artifact.counts if each.kind == count.kind]
            room = {**room, **_with_room(alike, table[_SIZES + count.place] * 3 // 2)}
            self._last = dict(sizes), room
            lengths, arrangement = arrangement.lengths, self._arrange({**sizes, **room}, threads)
            arenas.append(self._move(addresses, lengths, arrangement.lengths))
            head, tail = self._table_ends(arrangement, addresses, len(given))
            sized = slice(_SIZES, _SIZES + len(arrangement.magnitudes))
            head[sized], head[layout.FIRST_LAUNCH] = table[sized], self._launches.starts[count.call]
            for each in alike:
                head[_SIZES + each.room_place] = room[each.room_symbol]
            table = head + array("q", given) + tail
            self._launch(table.buffer_info()[0], arrangement.threads)
        for arena in reversed(arenas):  # The first is the one that the next call wants.
            self._arenas.give_back(arena)
        if failure:
            raise failure
        sizes.update(zip(self._symbols, self._counts(table), strict=True))

    def _exceeding(self, table: array[int]) -> Count | None:
        """The count that stopped the run, if any did."""
        exceed = list(map(operator.gt, self._counts(table), self._rooms(table)))
        return self._artifact.counts[exceed.index(True)] if True in exceed else None

    def _move(self, addresses: list[int], old: Sequence[int], new: Sequence[int]) -> Arena:
        """Moves the buffers that have grown to another arena, and updates their addresses."""
        grown = [at for at, length in enumerate(new) if length > old[at]]
        *starts, end = self._arenas.place([new[at] for at in grown])
        arena = self._arenas.borrow(end)
        for at, start in zip(grown, starts, strict=True):
            ctypes.memmove(arena.address + start, addresses[at], old[at])
            addresses[at] = arena.address + start
        return arena


def _with_room(counts: Sequence[Count], room: int) -> Bindings:
    return {symbol: room for each in counts for symbol in (each.symbol, each.room_symbol)}
