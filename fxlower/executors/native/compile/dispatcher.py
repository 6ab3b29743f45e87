"""The generated loops that every run shares: the one over its kernels, and those of a team of threads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Variable
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.tasks import DEEPEST_LOOPS, Barrier, State, wait_while
from fxlower.executors.native.loader import table as layout


@dataclass(frozen=True)
class Dispatch(Routine):
    """Runs the launches in order.

    Each thread of a run calls this, and is numbered as it arrives. Any one of them can do the whole run.
    """

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return (fn.pointer_parameter("i64"),)

    def emit(self, fn: FunctionBuilder, table: Pointer) -> None:
        state = State.at(fn.allocate("i64", len(State._fields) + DEEPEST_LOOPS))
        for word in state:
            word.store(fn.integer(0))
        state.last_yield.store(fn.isa.ticks(fn))
        state.table.to("ptr").store(table.address)
        state.number.store(number := (table + layout.JOINED).atomic_add(1))
        own_mode, callers_mode = fn.isa.float_mode(fn), (table + layout.FLOAT_MODE).load()
        with fn.when(callers_mode >= 0):
            fn.isa.set_float_mode(callers_mode)
        program, cursor, count = (
            (table + layout.PROGRAM).follow("i64"),
            Variable((table + layout.FIRST_LAUNCH).load()),
            Variable(fn.integer(0)),
        )
        with fn.when(number < state.threads), fn.repeat_while(lambda: (program + cursor.get()).load().ne(0)):
            launch = program + cursor.get()
            code, flags = launch.follow("i8"), (launch + layout.FLAGS).load()
            with fn.when((flags & layout.WAITS).ne(0)):
                Barrier().call(fn, state.table)
            # Every thread decides alike, since it has waited for the earlier checks and ignores the later ones.
            section = table + (launch + layout.SECTION).load()
            has_failed = (section + layout.FAILED_TIME).atomic_load().compare("ult", count.get())
            is_check, is_update = ((flags & flag).ne(0) for flag in (layout.IS_CHECK, layout.UPDATES_INPUT))
            with fn.when(fn.select(is_check, number.eq(0) & ~has_failed, ~(is_update & has_failed))):
                fn.call(code.address.name, "void", [state.table, launch + layout.ARGUMENTS])
                with fn.when(is_check & state.failed.load().ne(0)):
                    (section + layout.FAILED_TIME).store(count.get())
                    (section + layout.FAILED_LAUNCH).store(cursor.get())
                    state.failed.store(fn.integer(0))
            with fn.when(is_check):
                state.count_first_threads_tasks(1)
            cursor.set((launch + layout.NEXT + state.jumps.load()).load())
            state.jumps.store(fn.integer(0))
            count.set(count.get() + 1)
        state.report()
        with fn.when(callers_mode >= 0):
            fn.isa.set_float_mode(own_mode)


@dataclass(frozen=True)
class NoteFloatMode(Routine):
    """Records the caller's float mode, for all threads to take.

    Otherwise a result would depend on which one computed it.
    """

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return (fn.pointer_parameter("i64"),)

    def emit(self, fn: FunctionBuilder, table: Pointer) -> None:
        (table + layout.FLOAT_MODE).store(fn.isa.float_mode(fn))


@dataclass(frozen=True)
class LeadTeam(Routine):
    """Offers a run to the helpers, and takes part. It waits only for those that came in time."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return fn.pointer_parameter("i64"), fn.pointer_parameter("i64")

    def emit(self, fn: FunctionBuilder, mailbox: Pointer, table: Pointer) -> None:
        gate = mailbox + layout.GATE
        (mailbox + layout.TABLE).to("ptr").store(table.address)
        gate.atomic_add(-layout.CLOSED)
        (mailbox + layout.CALLS).atomic_add(1)
        Dispatch().call(fn, table)
        gate.atomic_add(layout.CLOSED)
        wait_while(fn, lambda: gate.atomic_load().ne(layout.CLOSED))


@dataclass(frozen=True)
class HelpTeam(Routine):
    """Takes part in each run that is offered, and returns when there has been none for a while."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return (fn.pointer_parameter("i64"),)

    def emit(self, fn: FunctionBuilder, mailbox: Pointer) -> None:
        gate, seen = mailbox + layout.GATE, Variable(fn.integer(-1))
        with fn.advance(0, tuning.SPINS_BEFORE_SLEEPING) as spins:
            fn.isa.pause(fn)
            spins.set(spins.get() + 1)
            with fn.when((spins.get() % tuning.SPINS_BEFORE_YIELDING).eq(0)):
                fn.call("yield_thread", "i32", [])
            calls = (mailbox + layout.CALLS).atomic_load()
            with fn.when(calls.ne(seen.get())):
                with fn.when(gate.atomic_add(1) >= 0):
                    Dispatch().call(fn, (mailbox + layout.TABLE).follow("i64"))
                gate.atomic_add(-1)
                seen.set(calls)
                spins.set(fn.integer(0))
