"""The native loop that runs a graph's kernels, one after another, inside a single parallel region.

A call fills a *table* of 64-bit words: the header below, then sizes and addresses. The *program* is fixed: for each
step its code's address, its flags, the number of its arguments, and their slots in the table. A zero ends it.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxlower.executors.native.codegen.function import Function, Pointer, Value, Variable
from fxlower.executors.native.codegen.routine import Routine
from fxlower.host import openmp

# The barrier's counter has a cache line to itself, wherever the table starts.
ARRIVALS, FAILED_STEP, PROGRAM, THREADS, SCRATCH, SCRATCH_PITCH, HEADER_WORDS = 0, 8, 9, 10, 11, 12, 13
_WAITS, _SERIAL = 1, 2
_SPINS_BEFORE_YIELDING = 1 << 10


def usable_threads(wanted: int) -> int:
    """OpenMP's threads do not survive a fork, and a parallel region would wait for them for ever."""
    return wanted if openmp.runtime() else 1


@dataclass(frozen=True)
class Call:
    address: int
    is_serial: bool
    sizes: Sequence[int]
    written: Sequence[int]
    read: Sequence[int]


def encode(calls: Sequence[Call]) -> list[int]:
    """The program. Threads meet before a step only if another may still be using memory in a way that conflicts."""
    words: list[int] = []
    unfinished: list[Call] = []
    for call in calls:
        waits = any(_conflict(call, earlier) for earlier in unfinished)
        unfinished = [call] if waits or len(unfinished) > 64 else [*unfinished, call]
        waits = len(unfinished) == 1 and bool(words)
        slots = [*call.sizes, *call.written, *call.read]
        words += [call.address, _WAITS * waits | _SERIAL * call.is_serial, len(slots), *slots]
    return [*words, 0]


def _conflict(a: Call, b: Call) -> bool:
    if a.is_serial and b.is_serial:
        return False
    return any(
        slot in second.read or slot in second.written for first, second in ((a, b), (b, a)) for slot in first.written
    )


def launch(driver: int, table: int, threads: int) -> None:
    """Run on PyTorch's own threads. ctypes releases the GIL."""
    if threads == 1:
        _DIRECT_CALL(driver)(table)
    else:
        _parallel_call()(driver, table, threads, 0)


_DIRECT_CALL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def _parallel_call() -> Any:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    library = openmp.runtime()
    assert library is not None
    return signature(("GOMP_parallel", library))


@dataclass(frozen=True)
class Driver(Routine):
    def emit(self, fn: Function) -> None:
        table = fn.pointer_parameter("i64")
        number, count = Variable(fn.integer(0)), Variable(fn.integer(1))
        with fn.when((table + THREADS).load() > 1):  # OpenMP may grant fewer than were asked for.
            number.set(fn.call("omp_get_thread_num", "i32", []).convert("sext", "i64"))
            count.set(fn.call("omp_get_num_threads", "i32", []).convert("sext", "i64"))
        scratch = _pointer_at(table + SCRATCH, "i8") + number.get() * (table + SCRATCH_PITCH).load()
        program, failed = _pointer_at(table + PROGRAM, "i64"), fn.allocate("i64", 1)
        failed.store(fn.integer(0))
        arrivals, cursor = Variable(fn.integer(0)), Variable(fn.integer(0))

        with fn.advance(0, 2**62) as step_number:
            step = program + cursor.get()
            code, flags, arguments = _pointer_at(step, "i8"), (step + 1).load(), (step + 2).load()
            with fn.when((flags & _WAITS).ne(0) & (count.get() > 1)):
                arrivals.set(arrivals.get() + count.get())
                _meet(table + ARRIVALS, arrivals.get())
            # Checks and writes to inputs are serial, so only the first thread need stop. The others do no harm.
            is_serial = (flags & _SERIAL).ne(0)
            with fn.when((~is_serial | number.get().eq(0)) & failed.load().eq(0)):
                sharers = fn.select(is_serial, 1, count.get())
                fn.call(code.address.name, "void", [table, step + 3, number.get(), sharers, scratch, failed])
                with fn.when(failed.load().ne(0)):
                    (table + FAILED_STEP).store(step_number.get())
            cursor.set(cursor.get() + 3 + arguments)
            step_number.set(fn.select((program + cursor.get()).load().eq(0), 2**62, step_number.get() + 1))


def _pointer_at(word: Pointer, element: str) -> Pointer:
    return Pointer(word.to("ptr").load(), element)


def _meet(counter: Pointer, everyone: Value) -> None:
    """A barrier. It spins, as the wait is usually short, but gives the core up in case the others have none."""
    fn = everyone.fn
    fn.define(f"atomicrmw add {counter.address}, i64 1 release", "i64")
    spins = Variable(fn.integer(0))
    with fn.advance(0, everyone) as arrived:
        fn.call("llvm.x86.sse2.pause", "void", [])
        spins.set(spins.get() + 1)
        with fn.when(spins.get() > _SPINS_BEFORE_YIELDING):
            fn.call("sched_yield", "i32", [])
        arrived.set(fn.define(f"load atomic i64, {counter.address} acquire, align 8", "i64"))
