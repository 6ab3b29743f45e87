"""Kernels that are one nest of loops around an expression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Evaluator, RowMemory, Span
from fxlower.executors.native.codegen.function import Register
from fxlower.executors.native.expr.elements import CachedRow, Expr, Fold, Load, contiguity
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Var, number, product, total
from fxlower.executors.native.expr.terms import Term, find, walk
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Worker


@dataclass(frozen=True)
class Loop(Kernel):
    """out = value, at every point of the axes."""

    axes: tuple[Var, ...]
    out: Load
    value: Expr
    is_wide: bool = False
    """A vector is several registers."""

    @property
    def work(self) -> Index:
        return loop_work(self._points, self.value)

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return [row.bytes for row in find(CachedRow, [self.value])]

    @property
    def _points(self) -> Index:
        return product(axis.extent for axis in self.axes)

    @property
    def is_vectorised(self) -> bool:
        """Whether the lanes run along the innermost axis. Otherwise reductions are vectorised along their own."""
        inner = self.axes[-1]
        if self.out.offset.stride(inner) != ONE or any(inner in row.variables for row in find(CachedRow, [self.value])):
            return False
        folds = [fold for fold in find(Fold, [self.value]) if inner in fold.variables]
        return all(contiguity(fold, inner) >= min(contiguity(fold.body, fold.axes[-1]), 0) for fold in folds)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        buffers = zip(find(CachedRow, [self.value]), worker.scratch, strict=True)
        memory: dict[Term, Register] = {RowMemory(row): buffer.address for row, buffer in buffers}
        with (
            worker.ranges(ev.index(self._points), ev.index(self._task_points)) as own,
            ev.bind(memory),
            ev.streaming(self.axes[0]),
            ev.nest(self.axes, own.start, own.stop, [self.out.offset, self.value]) as span,
            ev.vectors(span, wide=self.is_wide) if self.is_vectorised else ev.steps(span),
        ):
            ev.store(self.out, ev(self.value))

    @property
    def _task_points(self) -> Index:
        """A row is not cut if each of its parts would reduce it all again."""
        inner = self.axes[-1]
        if any(inner not in fold.variables for fold in find(Fold, [self.value])):
            return inner.extent
        return number(tuning.LOOP_TASK_ELEMENTS) if self.is_vectorised else ONE


@dataclass(frozen=True)
class InterleavingLoop(Kernel):
    """For innermost axes too short to fill a vector: they are unrolled, and the lanes run along the one before."""

    axes: tuple[Var, ...]
    out: Load
    values: tuple[Expr, ...]

    @property
    def work(self) -> Index:
        return loop_work(product(axis.extent for axis in self.axes) * len(self.values), self.values[0])

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        points = ev.index(product(axis.extent for axis in self.axes))
        with (
            worker.ranges(points, tuning.LOOP_TASK_ELEMENTS) as own,
            ev.streaming(self.axes[0]),
            ev.nest(self.axes, own.start, own.stop, [self.out.offset, *self.values]) as span,
            ev.vectors(span),
        ):
            ev.store_woven(self.out, [ev(value) for value in self.values])


class Segment(NamedTuple):
    start: Index
    stop: Index
    value: Expr


@dataclass(frozen=True)
class SegmentedLoop(Kernel):
    """A loop for rows that are pieced together, as padded or concatenated ones are.

    Each piece has a loop without a test.
    """

    outer: tuple[Var, ...]
    inner: Var
    out: Load
    segments: tuple[Segment, ...]

    @property
    def work(self) -> Index:
        return loop_work(product(axis.extent for axis in (*self.outer, self.inner)), self.segments[0].value)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        terms, width = [self.out.offset, *(each.value for each in self.segments)], ev.index(self.inner.extent)
        with (
            worker.tasks(ev.index(product(axis.extent for axis in self.outer))) as own,
            ev.nest(self.outer, own.start, own.stop, terms) as rows,
            ev.steps(rows, terms),
        ):
            for start, stop, value in self.segments:
                span = Span(self.inner, ev.index(start).max(0), ev.index(stop).min(width), ev.fn.integer(0))
                if (stop - start).constant in range(tuning.SHORTEST_VECTOR_SEGMENT):
                    with ev.steps(span):
                        ev.store(self.out, ev(value))
                    continue
                is_uncut = None not in (start.constant, stop.constant, self.inner.extent.constant)
                is_whole = is_uncut and ((stop - start).constant or 0) % ev.fn.isa.lanes == 0
                with ev.streaming(self.outer[0]), ev.vectors(span, aligned=False, whole=is_whole):
                    ev.store(self.out, ev(value))


@dataclass(frozen=True)
class Verify(Kernel):
    """Stops the run unless the condition holds."""

    condition: Expr

    @property
    def work(self) -> Index:
        return ZERO

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        with ev.streaming(Var("check", ONE)), ev.fn.when(~ev(self.condition)):
            worker.fail()


def loop_work(points: Index, value: Term) -> Index:
    folds = [fold for fold in find(Fold, [value]) if len(fold.variables) == len(value.variables)]
    repeats = (product(axis.extent for axis in fold.axes) for fold in folds if not find(CachedRow, [value]))
    return points * total([ONE, *repeats]) * (tuning.ELEMENT_WORK * sum(isinstance(each, Expr) for each in walk(value)))
