"""Runs an artifact for many requests in one call.

Each slot of the arena has room for all requests. A joined value's rows lie end to end in it, so a shared launch takes
the first request's address and the total of their rows.
"""

from __future__ import annotations

import functools
import operator
from array import array
from collections.abc import Sequence

from fxlower.executors.native.loader import table as layout
from fxlower.executors.native.loader.arenas import ArenaPool, padded
from fxlower.executors.native.loader.artifact import NativeArtifact
from fxlower.executors.native.loader.executable import NO_FAILURE, NativeExecutable, useful_threads
from fxlower.executors.native.loader.launches import Launches
from fxlower.runtime import formulas
from fxlower.runtime.artifact import Request
from fxlower.runtime.formulas import Bindings, SymbolValues


class BatchExecutable(NativeExecutable):
    def __init__(self, artifact: NativeArtifact, arenas: ArenaPool | None = None) -> None:
        super().__init__(artifact, arenas)
        self._totals, rows = zip(*artifact.totals, strict=True)
        self._joined_slots, joined_bytes = zip(*artifact.parts, strict=True)
        self._rows, self._joined_bytes = formulas.evaluator(rows), formulas.evaluator(joined_bytes)
        codes = [each.address for each in self._code]
        self._launches_for = functools.lru_cache(64)(functools.partial(Launches, artifact.calls, codes))

    def __call__(self, sizes: SymbolValues, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        if failure := self.together([Request(sizes, inputs, outputs)], threads)[0]:
            raise failure

    def together(self, requests: Sequence[Request], threads: int) -> list[Exception | None]:
        rows = [self._rows(each.sizes) for each in requests]
        own = [self._bound(each.sizes, counts) for each, counts in zip(requests, rows, strict=True)]
        whole = self._bound(requests[0].sizes, list(map(sum, zip(*rows, strict=True))))
        magnitudes, slots, scratch, needs = zip(*map(self._evaluate, [*own, whole]), strict=True)
        slots = tuple(list(map(padded, each)) for each in slots[:-1])
        shared, spare_work = map(max, zip(*needs, strict=True))
        rooms, buffers = map(sum, zip(*slots, strict=True)), list(map(max, zip(*scratch, strict=True)))
        threads = useful_threads(threads, spare_work, buffers)
        starts = self._arenas.place([*rooms, shared * threads, *buffers * threads])
        arena = self._arenas.borrow(starts[-1])

        addresses, count = [arena.address + each for each in starts], len(slots[0])
        places, sections = [*addresses[:count], *(addresses[at] for at in self._joined_slots)], []
        for request, sizes, own_magnitudes, own_slots in zip(requests, own, magnitudes, slots, strict=False):
            given = *self._constant_addresses, *request.inputs, *request.outputs
            sections.append(array("q", [*NO_FAILURE, *own_magnitudes, *places, *given]))
            places = list(map(operator.add, places, [*own_slots, *self._joined_bytes(sizes)]))
        sections.append(array("q", [*NO_FAILURE, *magnitudes[-1]]) + sections[0][layout.SIZES + len(magnitudes[0]) :])

        offsets = range(layout.HEADER_WORDS, layout.HEADER_WORDS + len(sections) * len(sections[0]), len(sections[0]))
        launches = self._launches_for(offsets[:-1], offsets[-1])
        table, tail = self._frame(launches, threads, addresses[count:])
        table[layout.THREAD_PARTS] = offsets.stop
        for part in (*sections, tail):
            table += part
        self._launch(table.buffer_info()[0], threads)
        self._arenas.give_back(arena)
        return [launches.failure(table, each) for each in offsets[:-1]]

    def _bound(self, sizes: Bindings, rows: Sequence[int]) -> Bindings:
        return {**sizes, **dict(zip(self._totals, rows, strict=True))}
