"""Kernels for sizes that depend on data. Such a size is a word of the call's table, which one of them writes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Variable
from fxlower.executors.native.expr.elements import Expr, Load
from fxlower.executors.native.expr.index import ZERO, Index, Size, Var, product
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.loops import loop_work
from fxlower.executors.native.kernels.tasks import Worker


@dataclass(frozen=True)
class SetSize(Kernel):
    """Gives a size its value, for the launches that follow. It is set once, so a late thread reads the same."""

    size: Size
    value: Expr

    @property
    def work(self) -> Index:
        return ZERO

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        with worker.tasks(ev.fn.integer(1)):
            worker.size_words[self.size].store(ev(self.value))


@dataclass(frozen=True)
class ListNonzero(Kernel):
    """Writes the coordinates of a mask's true elements. If they are more than there is room for, all threads stop."""

    count: Size
    room: Size
    axes: tuple[Var, ...]
    mask: Expr
    out: Load

    @property
    def work(self) -> Index:
        return loop_work(product(axis.extent for axis in self.axes), self.mask)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, count, rank = ev.fn, ev.index(self.count.index), len(self.axes)
        fits, found = count <= ev.index(self.room.index), Variable(fn.integer(0))
        worker.state.jumps.store(fn.select(fits, 0, 1))
        spare = fn.allocate("i64", rank)
        with (
            worker.tasks(fn.select(fits, count.min(1), 0)),
            ev.whole_nest(self.axes, [self.mask]) as line,
            fn.blocks(line.start, line.stop, fn.isa.lanes) as (first, length),
        ):
            with ev.vector(line.axis, first, present := fn.first_lanes(length)):
                is_any_true = (ev(self.mask) & present).any()
            with fn.when(is_any_true), ev.steps(replace(line, start=first, stop=first + length)):
                # Every element's coordinates are written, and kept if it is true, which takes no branch.
                row = fn.choose(found.get() < count, ev.address(self.out) + found.get() * rank, spare)
                for at, axis in enumerate(self.axes):
                    (row + at).store(ev.index(axis.index))
                found.set(found.get() + ev(self.mask).convert("zext", "i64"))
