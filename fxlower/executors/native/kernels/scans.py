"""Running totals and extremes."""

from __future__ import annotations

from dataclasses import dataclass

from fxlower.executors.native.codegen import arithmetic
from fxlower.executors.native.codegen.evaluator import COMBINERS, WIDE, Evaluator
from fxlower.executors.native.codegen.function import Register, Variable
from fxlower.executors.native.expr.elements import Expr, Load, literal
from fxlower.executors.native.expr.index import Index, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.loops import loop_work
from fxlower.executors.native.kernels.tasks import Worker
from fxlower.ir import DType
from fxlower.ops import identity
from fxlower.ops.reduction import Reducer

_ROWS = 4
"""Whose steps are interleaved, since each waits for the one before."""


@dataclass(frozen=True)
class Scan(Kernel):
    """out = the inclusive scan of value along `step`, at each `row` before it and each `column` after it."""

    kind: Reducer
    row: Var
    step: Var
    column: Var
    out: Load
    value: Expr

    @property
    def work(self) -> Index:
        return loop_work(self.row.extent * self.step.extent * self.column.extent, self.value)

    @property
    def _dtype(self) -> DType:
        return DType.F64 if self.value.dtype.is_float and self.kind in ("sum", "prod") else self.value.dtype

    def _combined(self, earlier: Register, later: Register) -> Register:
        return arithmetic.apply(COMBINERS[self.kind], self._dtype, self._dtype, earlier, later)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, columns, rows = ev.fn, self.column.extent.constant, ev.index(self.row.extent)
        lanes = fn.isa.lanes * (1 if columns in range(tuning.SHORTEST_WIDE_LOOP) else WIDE)
        strips, nothing = ev.index(self.column.extent).ceil_div(lanes), identity(self.kind, self._dtype)
        # In another order, a part could overflow where the whole does not.
        is_in_order = self._dtype is DType.F64 and (self.kind == "prod" or self.value.dtype is DType.F64)
        together = min(self.row.extent.constant or _ROWS, _ROWS) if columns == 1 and is_in_order else 1
        with (
            worker.tasks(rows.ceil_div(together) * strips) as own,
            fn.loop(own.start, own.stop) as task,
        ):
            start, first = ev(literal(nothing, self._dtype)), task % strips * lanes
            own_rows = [(task // strips * together + n).min(rows - 1) for n in range(together)]
            if columns != 1:
                mask = fn.first_lanes(ev.index(self.column.extent) - first, lanes)
                with ev.streaming(self.step), ev.vector(self.column, first, mask, lanes), ev.descending(self.step):
                    self._step_by_step(ev, start.splat(lanes), own_rows)
            elif is_in_order:
                self._step_by_step(ev, start, own_rows)
            else:
                with ev.streaming(self.step), ev.bind({self.row: own_rows[0]}):
                    self._by_vectors(ev, start)

    def _step_by_step(self, ev: Evaluator, start: Register, rows: list[Register]) -> None:
        totals = [Variable(start) for _ in rows]
        with ev.whole_nest([self.step], []) as span, ev.steps(span):
            for number, running in zip(rows, totals, strict=True):
                with ev.bind({self.row: number}):
                    running.set(self._combined(running.get(), ev(self.value.cast(self._dtype))))
                    ev.store(self.out, arithmetic.cast(running.get(), self._dtype, self.out.dtype))

    def _by_vectors(self, ev: Evaluator, start: Register) -> None:
        """Each vector is scanned by doubling, and then joined to all before it."""
        lanes = ev.fn.isa.lanes
        carried = Variable(nothing := start.splat(lanes))
        with ev.whole_nest([self.step], [self.out.offset]) as span, ev.vectors(span):
            scanned = ev(self.value.cast(self._dtype)).splat(lanes)
            for shift in (1 << level for level in range(lanes.bit_length() - 1)):
                scanned = self._combined(nothing.shuffle(range(lanes - shift, 2 * lanes - shift), scanned), scanned)
            ev.store(self.out, arithmetic.cast(self._combined(carried.get(), scanned), self._dtype, self.out.dtype))
            carried.set(self._combined(carried.get(), scanned.shuffle([lanes - 1] * lanes)))
