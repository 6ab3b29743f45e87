"""Runs a product's kernel on each group of rows, where only data says how long the groups are.

The number of tasks must not depend on data, since a late thread could find that overwritten. So the groups are laid end
to end by their costs, and that line is cut into equal tasks. A task does its fraction of each group that it touches.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Integer, Register, Variable
from fxlower.executors.native.expr.elements import Expr, substitute
from fxlower.executors.native.expr.index import ZERO, Index, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Block, Worker


@dataclass(frozen=True)
class Groups(ABC):
    """A way to find them, and the variables in which the product's kernel knows the rows of one."""

    start: Var
    length: Var
    tasks_for_each_thread: ClassVar[int]

    @property
    @abstractmethod
    def most(self) -> Index:
        """How many there are, for an estimate of the work."""

    @abstractmethod
    def _each(self, ev: Evaluator) -> AbstractContextManager[Block]:
        """A loop, which gives the rows of each group. Some have none."""

    @contextmanager
    def each_with_rows(self, ev: Evaluator) -> Iterator[Register]:
        """Binds the variables, and gives the group's cost."""
        with (
            self._each(ev) as rows,
            ev.fn.when(rows.length > 0),
            ev.bind({self.start: rows.start, self.length: rows.length}),
        ):
            yield rows.length + tuning.STREAMING_WORK


@dataclass(frozen=True)
class ByEnds(Groups):
    number: Var
    end: Expr
    """The group's end, as `ops.groups` has it."""
    tasks_for_each_thread = tuning.GROUP_TASKS_FOR_EACH_THREAD

    @property
    def most(self) -> Index:
        return self.number.extent

    @contextmanager
    def _each(self, ev: Evaluator) -> Iterator[Block]:
        fn, rows, count = ev.fn, ev.index(self.start.extent), ev.index(self.number.extent)
        passed = Variable(fn.integer(0))
        with fn.loop(0, count) as number, ev.bind({self.number: number}):
            start = passed.get()
            passed.set(fn.select(number < count - 1, ev(self.end).max(start).min(rows), rows))
            yield Block(start, passed.get() - start)


@dataclass(frozen=True)
class ByRows(Groups):
    """Each run of rows that name the same group."""

    number: Var
    row: Var
    group: Expr
    """The one that the row names."""
    tasks_for_each_thread = tuning.GROUP_TASKS_FOR_EACH_THREAD

    @property
    def most(self) -> Index:
        return self.number.extent

    @contextmanager
    def _each(self, ev: Evaluator) -> Iterator[Block]:
        fn, rows = ev.fn, ev.index(self.row.extent)

        def group_of(row: Register) -> Register:
            with ev.bind({self.row: row.min(rows - 1)}):
                return ev(self.group)

        with fn.advance(0, rows) as position:
            number = group_of(start := position.get())
            with fn.repeat_while(lambda: (position.get() < rows) & group_of(position.get()).eq(number)):
                position.set(position.get() + 1)
            with ev.bind({self.number: number}):
                yield Block(start, position.get() - start)


@dataclass(frozen=True)
class NonzeroRows(Groups):
    """The rows whose scale is not 0. A group spans short gaps, since each one costs a pass over the weights."""

    row: Var
    scale: Expr
    tasks_for_each_thread = 1

    @property
    def most(self) -> Index:
        return ZERO

    @contextmanager
    def _each(self, ev: Evaluator) -> Iterator[Block]:
        fn, rows = ev.fn, ev.index(self.row.extent)
        with fn.advance(0, rows) as position:
            start, stop = Variable(rows), Variable(fn.integer(0))
            gap = tuning.STREAMING_WORK
            with fn.repeat_while(lambda: position.get() < rows.min(stop.get().max(start.get()) + gap)):
                with ev.bind({self.row: (row := position.get())}), fn.when(ev(self.scale).ne(0)):
                    start.set(start.get().min(row))
                    stop.set(row + 1)
                position.set(row + 1)
            yield Block(start.get(), stop.get() - start.get())


@dataclass(frozen=True)
class _Fraction(Worker):
    """Stands for a lone thread, which does only some of the tasks of a kernel that has one phase."""

    part: Block
    whole: Register

    @property
    def threads(self) -> Register:
        return self.whole.fn.integer(1)

    @contextmanager
    def tasks(self, count: Register, *, step: Integer = 1, work: Register | None = None) -> Iterator[Block]:
        own = _scaled(self.part, count, self.whole)
        with count.fn.when(own.length > 0):
            yield own


def _scaled(part: Block, new: Register, old: Register) -> Block:
    start, stop = (each * new // old for each in (part.start, part.stop))
    return Block(start, stop - start)


@dataclass(frozen=True)
class EachGroup(Kernel):
    groups: Groups
    product: Kernel

    @property
    def work(self) -> Index:
        streaming = substitute(self.product.work, self.groups.length, ZERO)
        return self._with_all_rows(self.product.work) + streaming * self.groups.most

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return [self._with_all_rows(each) for each in self.product.scratch_bytes]

    def _with_all_rows(self, amount: Index) -> Index:
        return substitute(amount, self.groups.length, self.groups.start.extent)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, count = ev.fn, worker.threads * self.groups.tasks_for_each_thread
        with worker.tasks(count) as chunk:
            total, passed = Variable(fn.integer(0)), Variable(fn.integer(0))
            with self.groups.each_with_rows(ev) as cost:
                total.set(total.get() + cost)
            own = _scaled(chunk, total.get(), count)
            with self.groups.each_with_rows(ev) as cost:
                part = Block(own.start - passed.get(), own.length).within(Block(fn.integer(0), cost))
                passed.set(passed.get() + cost)
                with fn.when(part.length > 0):
                    self.product.emit_body(ev, _Fraction(**vars(worker), part=part, whole=cost))
