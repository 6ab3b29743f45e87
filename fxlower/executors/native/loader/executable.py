"""A loaded artifact, and the little Python that a call needs."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fxlower.executors.native.loader import table as layout
from fxlower.executors.native.loader.arenas import Arena, ArenaPool, centring
from fxlower.executors.native.loader.artifact import NativeArtifact
from fxlower.executors.native.loader.launches import Launches
from fxlower.executors.native.loader.linker import link
from fxlower.executors.native.loader.teams import Launcher
from fxlower.runtime import formulas
from fxlower.runtime.formulas import Bindings, SymbolValues

NO_FAILURE = -1, 0
"""How a section starts."""
SECTION = layout.HEADER_WORDS
"""Where a lone request's section starts."""
MOST_SCRATCH_BYTES = 4 << 30
"""For all threads but the first, together."""


def useful_threads(offered: int, spare_work: int, scratch: Sequence[int]) -> int:
    """A run that sorts or transforms a huge row gets fewer, since each has room for one."""
    return min(offered, 1 + MOST_SCRATCH_BYTES // max(sum(scratch), 1)) if spare_work > 0 else 1


class _Arrangement(NamedTuple):
    """What follows from a call's sizes and threads."""

    sizes: Bindings
    offered_threads: int
    threads: int
    magnitudes: Sequence[int]
    lengths: list[int]
    """The bytes of the slots, of the shared memory and of each thread's scratch buffers."""
    starts: list[int]
    """Where those start in the arena, and then its end."""


class NativeExecutable:
    def __init__(self, artifact: NativeArtifact, arenas: ArenaPool | None = None) -> None:
        self._artifact, self._arenas = artifact, arenas or ArenaPool.shared()
        self._launch, self._code = Launcher(artifact.entries), [link(call.code) for call in artifact.calls]
        self._launches = Launches(artifact.calls, [each.address for each in self._code], [SECTION], SECTION)
        self._constants = [np.ascontiguousarray(each) for each in artifact.constants]
        self._constant_addresses = [each.ctypes.data for each in self._constants]
        self._evaluate = formulas.evaluator_of_each(
            [artifact.sizes, artifact.slot_bytes, artifact.scratch_bytes, (artifact.shared_bytes, artifact.spare_work)]
        )
        self._part_bytes = formulas.evaluator(tuple(each for _, each in artifact.parts))
        self._arrangement: _Arrangement | None = None
        self._last_table: tuple[_Arrangement, int, array[int], array[int]] | None = None

    def __call__(self, sizes: SymbolValues, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        if not self._code:
            return
        arrangement, arena, table = self._set_up(sizes, [*inputs, *outputs], threads)
        self._launch(table.buffer_info()[0], arrangement.threads)
        self._arenas.give_back(arena)
        if failure := self._launches.failure(table, SECTION):
            raise failure

    def _set_up(self, sizes: Bindings, given: list[int], threads: int) -> tuple[_Arrangement, Arena, array[int]]:
        """Borrows an arena, and fills a table. `given` are the addresses of the inputs and outputs."""
        arrangement = self._arrangement
        if arrangement is None or arrangement.sizes != sizes or arrangement.offered_threads != threads:
            arrangement = self._arrangement = self._arrange(sizes, threads)
        arena = self._arenas.borrow(arrangement.starts[-1])
        known = self._last_table
        if known is None or known[0] is not arrangement or known[1] != arena.address:
            addresses = [arena.address + start for start in arrangement.starts]
            known = self._last_table = arrangement, arena.address, *self._table_ends(arrangement, addresses, len(given))
        return arrangement, arena, known[2] + array("q", given) + known[3]

    def _arrange(self, sizes: Bindings, offered: int) -> _Arrangement:
        magnitudes, slots, scratch, (shared, spare_work) = self._evaluate(sizes)
        threads = useful_threads(offered, spare_work, scratch)
        lengths = [*slots, shared * threads, *scratch * threads]
        return _Arrangement(dict(sizes), offered, threads, magnitudes, lengths, self._arenas.place(lengths))

    def _table_ends(
        self, arrangement: _Arrangement, addresses: Sequence[int], given: int
    ) -> tuple[array[int], array[int]]:
        """What comes before the addresses of so many inputs and outputs, and what comes after."""
        slots = len(self._artifact.slot_bytes)
        head, tail = self._frame(self._launches, arrangement.threads, addresses[slots:])
        parts = zip(self._artifact.parts, self._part_bytes(arrangement.sizes), strict=True)
        middles = (addresses[slot] + centring(length, arrangement.lengths[slot]) for (slot, _), length in parts)
        head.extend([*NO_FAILURE, *arrangement.magnitudes, *addresses[:slots], *middles, *self._constant_addresses])
        head[layout.THREAD_PARTS] = len(head) + given
        return head, tail

    def _frame(self, launches: Launches, threads: int, addresses: Sequence[int]) -> tuple[array[int], array[int]]:
        """A table's header and its threads' parts. The addresses are the shared memory's, and the scratch buffers'."""
        buffers, head, tail = len(self._artifact.scratch_bytes), array("q", [0] * layout.HEADER_WORDS), array("q")
        head[layout.FLOAT_MODE], head[layout.PROGRAM] = -1, launches.words.buffer_info()[0]
        head[layout.THREADS], head[layout.SHARED] = threads, addresses[0]
        head[layout.THREAD_WORDS] = layout.SCRATCH + buffers
        for first in (1 + thread * buffers for thread in range(threads)):
            tail.extend([*[0] * layout.SCRATCH, *addresses[first : first + buffers]])
        return head, tail
