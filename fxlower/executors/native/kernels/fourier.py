"""`ops.Fourier`. A few signals at a time are evaluated into scratch memory, transformed there, and stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxlower.executors.native.codegen.arithmetic import MEMORY
from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Pointer, Register, Variable, woven
from fxlower.executors.native.expr.elements import Expr, Load, contiguity, split_axis
from fxlower.executors.native.expr.index import ONE, Index, Var, number, product
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.loops import loop_work
from fxlower.executors.native.kernels.tasks import Block, Worker
from fxlower.executors.native.micro.fourier import LONGEST_SHORT_ROW, FillTables, Plan, TransformRows
from fxlower.executors.native.micro.transpose import Squares, TransposeSquares
from fxlower.ops.fourier import FourierKind


@dataclass(frozen=True)
class Fourier(Kernel):
    """For each `outer` and `line`, `out` along `place` is the transform of the `parts` along `step`."""

    kind: FourierKind
    outer: tuple[Var, ...]
    line: Var
    step: Var
    place: Var
    out: Load
    """A result's first part. The other follows it."""
    parts: tuple[Expr, ...]
    lines_in_a_vector: Index

    @staticmethod
    def of(*fields: Any) -> Fourier:
        """The lines stay one axis, unless a vector has to run across the innermost ones."""
        whole = Fourier(*fields)
        (*outer, line), (out, *parts) = split_axis(whole.line, [whole.out, *whole.parts])
        split = replace(whole, outer=(*whole.outer, *outer), line=line, out=out, parts=tuple(parts))
        return split if split._is_across else whole

    @property
    def _length(self) -> Index:
        return (self.place if self.kind == "to_real" else self.step).extent

    @property
    def _result_parts(self) -> int:
        return 1 if self.kind == "to_real" else 2

    @property
    def _reads_across(self) -> bool:
        return contiguity(self.parts[0], self.line) > contiguity(self.parts[0], self.step)

    @property
    def _writes_across(self) -> bool:
        return self.place.extent != ONE and self.out.offset.stride(self.place) != number(self._result_parts)

    @property
    def _is_across(self) -> bool:
        return self._reads_across or self._writes_across

    @property
    def work(self) -> Index:
        points = product(axis.extent for axis in (*self.outer, self.line)) * self._length
        return loop_work(points, self.parts[0]) + points * tuning.FOURIER_WORK

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        long_rows = self.lines_in_a_vector if self._is_across else ONE
        return [Plan.most_words(self._length, long_rows) * self.out.dtype.itemsize]

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, element, lanes = ev.fn, MEMORY[self.out.dtype], ev.fn.isa.lanes
        length, lines = ev.index(self._length), ev.index(self.line.extent)
        together = fn.integer(lanes) if self._is_across else fn.select(length <= 2 * LONGEST_SHORT_ROW, lanes, 1)
        plan = Plan.of(self.kind, length, together.min(lines), worker.scratch[0].to(element))
        groups, has_tables = lines.ceil_div(together), Variable(fn.constant(0, "i1"))
        tasks = groups * ev.index(product(axis.extent for axis in self.outer))
        with worker.tasks(tasks) as own, fn.loop(own.start, own.stop) as task:
            with fn.when(~has_tables.get()):
                FillTables(element).call(fn, plan)
                has_tables.set(fn.constant(1, "i1"))
            first = task % groups * together
            group = Block(first, together.min(lines - first))
            with ev.bind(ev.point(self.outer, task // groups), [*self.parts, self.out.offset]):
                (self._read_across if self._reads_across else self._read_along)(ev, group, plan.rows, plan.pitch)
                TransformRows(element, self.kind).call(fn, plan, group.length)
                write = self._write_across if self._writes_across else self._write_along
                write(ev, group, plan.results(self.kind), plan.pitch)

    def _read_along(self, ev: Evaluator, group: Block, rows: Pointer, pitch: Register) -> None:
        with (
            ev.fn.loop(0, group.length) as row,
            ev.bind({self.line: group.start + row}),
            ev.streaming(self.line),
            ev.whole_nest([self.step], self.parts) as span,
            ev.vectors(span) as step,
        ):
            (rows + row * pitch + step * len(self.parts)).store(woven([ev(x).splat(ev.lanes) for x in self.parts]))

    def _write_along(self, ev: Evaluator, group: Block, rows: Pointer, pitch: Register) -> None:
        fn, words = ev.fn, ev.index(self.place.extent) * self._result_parts
        with (
            fn.loop(0, group.length) as row,
            ev.bind({self.line: group.start + row, self.place: fn.integer(0)}),
            fn.blocks(0, words, fn.isa.lanes) as (word, count),
        ):
            (ev.address(self.out) + word + words * group.length).prefetch(locality=2)
            (ev.address(self.out) + word).store((rows + row * pitch + word).load(fn.isa.lanes), fn.first_lanes(count))

    def _read_across(self, ev: Evaluator, group: Block, rows: Pointer, pitch: Register) -> None:
        fn, lanes, parts = ev.fn, ev.fn.isa.lanes, len(self.parts)
        square = fn.allocate(rows.element, lanes * lanes)
        with fn.blocks(0, ev.index(self.step.extent), lanes // parts) as (first, count):
            with (
                fn.loop(0, count) as step,
                ev.bind({self.step: first + step}),
                ev.vector(self.line, group.start, fn.first_lanes(group.length)),
            ):
                ev.prefetch_later(self.parts[0], self.line, lanes)
                for at, part in enumerate(self.parts):
                    (square + (step * parts + at) * lanes).store(ev(part).splat(lanes))
            _transpose(square)
            with fn.loop(0, group.length) as row:
                (rows + row * pitch + first * parts).store((square + row * lanes).load(lanes))

    def _write_across(self, ev: Evaluator, group: Block, rows: Pointer, pitch: Register) -> None:
        fn, lanes, parts = ev.fn, ev.fn.isa.lanes, self._result_parts
        square = fn.allocate(rows.element, lanes * lanes)
        with fn.blocks(0, ev.index(self.place.extent), lanes // parts) as (first, count):
            with fn.loop(0, group.length) as row:
                (square + row * lanes).store((rows + row * pitch + first * parts).load(lanes))
            _transpose(square)
            with (
                fn.loop(0, count) as place,
                ev.bind({self.place: first + place}),
                ev.vector(self.line, group.start, fn.first_lanes(group.length)),
            ):
                ev.prefetch_later(self.out, self.line, lanes)
                ev.store_woven(self.out, [(square + (place * parts + at) * lanes).load(lanes) for at in range(parts)])


def _transpose(square: Pointer) -> None:
    fn = square.address.fn
    TransposeSquares(square.element).call(fn, *[Squares(square, fn.isa.lanes, 0)] * 2, 1)
