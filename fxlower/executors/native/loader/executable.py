"""A loaded artifact, and the little Python that a call needs."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fxlower.executors.native.loader import table as layout
from fxlower.executors.native.loader.arenas import ArenaPool
from fxlower.executors.native.loader.artifact import NativeArtifact
from fxlower.executors.native.loader.linker import link
from fxlower.executors.native.loader.teams import Launcher
from fxlower.runtime import formulas
from fxlower.runtime.formulas import Bindings


class _Arrangement(NamedTuple):
    """What follows from a call's sizes and threads."""

    sizes: Bindings
    offered_threads: int
    threads: int
    magnitudes: Sequence[int]
    starts: list[int]
    """In the arena: of the slots, the shared memory and each thread's scratch buffers, and then the end."""


class NativeExecutable:
    def __init__(self, artifact: NativeArtifact, arenas: ArenaPool | None = None) -> None:
        self._artifact, self._arenas = artifact, arenas or ArenaPool.shared()
        self._launch, self._code = Launcher(artifact.entries), [link(call.code) for call in artifact.calls]
        self._program = array("q")
        starts = list(
            itertools.accumulate((layout.ARGUMENTS + len(each.arguments) for each in artifact.calls), initial=0)
        )
        self._failures = {
            start: call.failure for start, call in zip(starts, artifact.calls, strict=False) if call.failure
        }
        for call, code, following in zip(artifact.calls, self._code, starts[1:], strict=True):
            flags = layout.WAITS * call.waits | layout.IS_CHECK * bool(call.failure)
            flags |= layout.UPDATES_INPUT * call.updates_input
            self._program.extend(
                [code.address, flags, following, 0 if call.other_end is None else starts[call.other_end + 1]]
            )
            self._program.extend(layout.HEADER_WORDS + at for at in call.arguments)
        self._program.append(0)
        self._constants = [np.ascontiguousarray(each) for each in artifact.constants]
        self._constant_addresses = [each.ctypes.data for each in self._constants]
        self._evaluate = formulas.evaluator_of_each(
            [artifact.sizes, artifact.slot_bytes, artifact.scratch_bytes, (artifact.shared_bytes, artifact.spare_work)]
        )
        self._arrangement: _Arrangement | None = None
        self._last_table: tuple[_Arrangement, int, array[int], array[int]] | None = None

    def __call__(self, sizes: Bindings, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        if not self._code:
            return
        arrangement = self._arrangement
        if arrangement is None or arrangement.sizes != sizes or arrangement.offered_threads != threads:
            arrangement = self._arrangement = self._arrange(sizes, threads)
        arena = self._arenas.borrow(arrangement.starts[-1])
        known = self._last_table
        if known is None or known[0] is not arrangement or known[1] != arena.address:
            known = self._last_table = arrangement, arena.address, *self._table_ends(arrangement, arena.address)
        table = known[2] + array("q", [*inputs, *outputs])
        table[layout.THREAD_PARTS] = len(table)
        table += known[3]
        self._launch(table.buffer_info()[0], arrangement.threads)
        self._arenas.give_back(arena)
        if table[layout.FAILED_TIME] >= 0:
            raise self._failures[table[layout.FAILED_LAUNCH]].exception()

    def _arrange(self, sizes: Bindings, offered: int) -> _Arrangement:
        magnitudes, slots, scratch, (shared, spare_work) = self._evaluate(sizes)
        threads = offered if spare_work > 0 else 1
        starts = self._arenas.place([*slots, shared * threads, *scratch * threads])
        return _Arrangement(dict(sizes), offered, threads, magnitudes, starts)

    def _table_ends(self, arrangement: _Arrangement, base: int) -> tuple[array[int], array[int]]:
        """What comes before the addresses of the inputs and outputs, and what comes after."""
        slots, buffers = len(self._artifact.slot_bytes), len(self._artifact.scratch_bytes)
        addresses = [base + start for start in arrangement.starts]
        head = array(
            "q", [*[0] * layout.HEADER_WORDS, *arrangement.magnitudes, *addresses[:slots], *self._constant_addresses]
        )
        head[layout.FAILED_TIME] = head[layout.FLOAT_MODE] = -1
        head[layout.PROGRAM] = self._program.buffer_info()[0]
        head[layout.THREADS], head[layout.SHARED] = arrangement.threads, addresses[slots]
        head[layout.THREAD_WORDS] = layout.SCRATCH + buffers
        tail = array("q")
        for thread in range(arrangement.threads):
            first = slots + 1 + thread * buffers
            tail.extend([*[0] * layout.SCRATCH, *addresses[first : first + buffers]])
        return head, tail
