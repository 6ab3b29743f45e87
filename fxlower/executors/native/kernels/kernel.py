"""What all kernels share: how they get their arguments, and how they divide work among threads."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Emitter
from fxlower.executors.native.codegen.function import Function, Integer, Pointer, Value, Variable
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.expr.elements import Load
from fxlower.executors.native.expr.index import ZERO, Index, Size
from fxlower.executors.native.expr.terms import Term, find, terms_in


@dataclass(frozen=True)
class Worker:
    """One thread's view of a kernel call."""

    number: Value
    count: Value
    scratch: Pointer
    failed: Pointer
    """A check that fails stores 1 here."""

    def share(self, total: Value, granule: int = 1) -> tuple[Value, Value]:
        return equal_part(total, self.number, self.count, granule)

    def share_grid(
        self, vectors: Value, rows: Value, granule: Integer, column_cost: int, row_cost: int, stragglers: Integer = 0
    ) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
        """This thread's vectors of columns and its rows, in the grid of threads whose slowest one finishes first.

        Preparing a column costs as much as multiplying it with `column_cost` rows, and a row likewise.
        """
        fn = rows.fn
        best, least = Variable(fn.integer(1)), Variable(fn.integer(2**62))
        with fn.loop(1, self.count + 1) as parts:
            width = vectors.ceil_div(parts) * fn.target.lanes + stragglers * 2
            height = rows.ceil_div(self.count // parts).round_up(granule)
            cost = width * (height + column_cost) + height * row_cost
            with fn.when((self.count % parts).eq(0) & (cost < least.get())):
                best.set(parts)
                least.set(cost)
        parts = best.get()
        return equal_part(vectors, self.number % parts, parts), equal_part(
            rows, self.number // parts, self.count // parts, granule
        )


@contextmanager
def even_blocks(first: Value, last: Value, per_batch: Value, longest: Integer) -> Iterator[tuple[Value, Value, Value]]:
    """Cut a range of all batches' units into even blocks, each within a batch: (batch, first unit, units)."""
    with first.fn.advance(first, last) as position:
        unit = position.get() % per_batch
        remaining = (last - position.get()).min(per_batch - unit)
        taken = remaining.ceil_div(remaining.ceil_div(longest))
        yield position.get() // per_batch, unit, taken
        position.set(position.get() + taken)


def equal_part(total: Value, part: Value, parts: Value, granule: Integer = 1) -> tuple[Value, Value]:
    """The range of one of several equal parts, cut at multiples of `granule`."""
    granules = total.ceil_div(granule)
    return (granules * part // parts * granule).min(total), (granules * (part + 1) // parts * granule).min(total)


class Kernel(Routine):
    """One step of a run, called by every thread. Its arguments are its sizes, and then its buffers."""

    @abstractmethod
    def emit_body(self, em: Emitter, worker: Worker) -> None: ...

    @property
    @abstractmethod
    def is_serial(self) -> bool:
        """Whether one thread should run it alone, because it must or because it is small."""

    @property
    def scratch_bytes(self) -> Index:
        """For each thread."""
        return ZERO

    @functools.cached_property
    def sizes(self) -> list[Size]:
        return find(Size, terms_in(self))

    def emit(self, fn: Function) -> None:
        table, slots = fn.pointer_parameter("i64"), fn.pointer_parameter("i64")
        number, count = fn.integer_parameter(), fn.integer_parameter()
        worker = Worker(number, count, fn.pointer_parameter("float"), fn.pointer_parameter("i64"))

        def argument(position: int) -> Pointer:
            return table + (slots + position).load()

        sizes: dict[Term, Value] = {size: argument(n).load() for n, size in enumerate(self.sizes)}
        buffer_count = 1 + max((load.buffer for load in find(Load, terms_in(self))), default=-1)
        buffers = [Pointer(argument(len(sizes) + n).to("ptr").load(), "i8") for n in range(buffer_count)]
        self.emit_body(Emitter(fn, [*buffers, worker.scratch], sizes), worker)
