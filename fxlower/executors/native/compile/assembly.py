"""Puts a schedule's kernels, sizes and memory plan together as an artifact."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import sympy

from fxlower import ops
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.compile.dispatcher import Dispatch, HelpTeam, LeadTeam, NoteFloatMode
from fxlower.executors.native.compile.objects import object_codes
from fxlower.executors.native.expr.index import Size
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.control import OpenLoop
from fxlower.executors.native.kernels.counts import ListNonzero, SetSize
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.loader.artifact import Count, Entries, KernelCall, NativeArtifact
from fxlower.executors.native.schedule.dependences import Access, barriers
from fxlower.executors.native.schedule.launches import Launch, Schedule
from fxlower.executors.native.schedule.memory import plan_arena
from fxlower.ir import Dim, Value, dims
from fxlower.runtime.errors import Failure
from fxlower.runtime.formulas import Formula, largest, total

_ANY_COUNT = sympy.Dummy()


def assemble(inputs: Sequence[Value], schedule: Schedule, isa: Isa) -> NativeArtifact:
    launches, given = schedule.launches, [*inputs, *schedule.outputs]
    buffers = dict.fromkeys(value for launch in launches for value in launch.buffers)
    constants = {value: array for value in buffers if (array := ops.constant_of(value)) is not None}
    arena = plan_arena(schedule, {*given, *constants})
    sizes = {dim: at for at, dim in enumerate(dict.fromkeys(dim for each in launches for dim in each.sizes.values()))}
    places = {value: len(sizes) + slot for value, slot in arena.slot_of.items()}
    joins = {each.written[0]: each.nodes[-1] for each in launches if each.joins}
    totals = {value.type.shape[0]: node.inputs[0].type.shape[0] for value, node in joins.items()}
    joined = {value for value in arena.slot_of if value.type.rank and value.type.shape[0] in totals}
    is_centred = not (joins or schedule.counts)
    part_of = {
        value: (slot, dims.formula(value.type.numel * value.type.dtype.itemsize))
        for value, slot in arena.slot_of.items()
        if is_centred or value in joined
    }
    parts = {each: at for at, each in enumerate(dict.fromkeys(part_of.values()), len(sizes) + len(arena.slot_bytes))}
    first_constant = len(sizes) + len(arena.slot_bytes) + len(parts)
    places |= {value: at for at, value in enumerate([*constants, *given], first_constant)}
    addresses = places | {value: parts[each] for value, each in part_of.items()}

    other_ends = {here: there for ends in schedule.loops() for here, there in (ends, ends[::-1])}
    counts = set(schedule.counts)
    set_sizes = {dim: at for dim, at in sizes.items() if not counts.isdisjoint(dims.symbols(dim))}
    accesses = [_access(each, places, set_sizes, ends_loop=at in other_ends) for at, each in enumerate(launches)]
    codes = object_codes(
        [*(each.kernel for each in launches), Dispatch(), LeadTeam(), HelpTeam(), NoteFloatMode()], isa
    )
    calls = [
        KernelCall(
            codes[at],
            (*(sizes[each.sizes[size]] for size in each.kernel.sizes), *(addresses[value] for value in each.buffers)),
            waits,
            each.updates_input,
            Failure.of(each.check.error, each.check.message) if each.check else None,
            other_ends.get(at),
            not each.joins and not joined.isdisjoint(each.written),
            bool(each.count),
        )
        for at, (each, waits) in enumerate(zip(launches, barriers(accesses), strict=True))
    ]
    needs = list(map(_needs_of, launches))
    works = [work for work, _, _ in needs]
    for start, stop in schedule.loops():
        opening = launches[start]
        assert isinstance(opening.kernel, OpenLoop)
        works[start:stop] = (
            ("mul", opening.kernel.count.as_formula(opening.sizes), each) for each in works[start:stop]
        )
    most_buffers = max((len(scratch) for _, _, scratch in needs), default=0)
    return NativeArtifact(
        Entries(*codes[len(launches) :]),
        tuple(calls),
        sizes=tuple(("abs", dims.formula(dim)) for dim in sizes),
        slot_bytes=tuple(largest(map(dims.formula, each)) for each in arena.slot_bytes),
        constants=tuple(constants.values()),
        scratch_bytes=tuple(largest(each[at] for _, _, each in needs if at < len(each)) for at in range(most_buffers)),
        shared_bytes=largest(shared for _, shared, _ in needs),
        spare_work=1 if counts else total([-tuning.LEAST_WORK_TO_WAKE, *works]),
        parts=tuple(parts),
        totals=tuple((dims.show(symbol), dims.formula(rows)) for symbol, rows in totals.items()),
        counts=tuple(_counts(schedule, sizes)),
    )


def _access(launch: Launch, places: Mapping[Value, int], set_sizes: Mapping[Dim, int], *, ends_loop: bool) -> Access:
    """`set_sizes` are the places of the sizes that kernels write. Every thread reads those, to count the tasks."""
    kernel = launch.kernel
    own = [set_sizes[launch.sizes[kernel.size]]] if isinstance(kernel, SetSize) else []
    awaited = [set_sizes[dim] for dim in launch.sizes.values() if dim in set_sizes and set_sizes[dim] not in own]
    return Access(
        [*(places[value] for value in launch.written), *own],
        [*(places[value] for value in launch.read), *awaited],
        bool(launch.check),
        launch.updates_input,
        ends_loop,
        kernel.is_unshared and not awaited,
    )


def _counts(schedule: Schedule, sizes: Mapping[Dim, int]) -> Iterator[Count]:
    """Counts are of one kind if they need the same memory for the same value, as those of a layer's experts do."""
    needs: dict[str, set[Dim]] = {symbol: set() for symbol in schedule.counts}
    for numel in {value.type.numel for launch in schedule.launches for value in launch.buffers} if needs else ():
        for symbol in dims.symbols(numel) & needs.keys():
            needs[symbol].add(dims.normal(sympy.sympify(numel).xreplace({dims.symbol(symbol): _ANY_COUNT})))
    kinds: dict[frozenset[Dim], int] = {}
    for at, launch in enumerate(schedule.launches):
        if isinstance(launch.kernel, ListNonzero):
            count, room = launch.sizes[launch.kernel.count], launch.sizes[launch.kernel.room]
            kind = kinds.setdefault(frozenset(needs[dims.show(count)]), len(kinds))
            yield Count(dims.show(count), dims.show(room), sizes[count], sizes[room], at, kind)


def _needs_of(launch: Launch) -> tuple[Formula, Formula, list[Formula]]:
    return _needs(launch.kernel, tuple(launch.sizes.items()))


@functools.lru_cache(256)
def _needs(kernel: Kernel, sizes: tuple[tuple[Size, Dim], ...]) -> tuple[Formula, Formula, list[Formula]]:
    """A kernel's work, its shared bytes and its scratch bytes."""
    indices = kernel.work, kernel.shared_bytes, *kernel.scratch_bytes
    work, shared, *scratch = (each.as_formula(dict(sizes)) for each in indices)
    return work, shared, scratch
