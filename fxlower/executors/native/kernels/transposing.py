"""A loop whose operands are consecutive along another axis than its result."""

from __future__ import annotations

from dataclasses import dataclass

from fxlower.executors.native.codegen import arithmetic
from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Integer, Pointer, Register
from fxlower.executors.native.expr.elements import Expr, Load
from fxlower.executors.native.expr.index import Index, Var, product
from fxlower.executors.native.expr.terms import Term
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.loops import loop_work
from fxlower.executors.native.kernels.tasks import Block, Worker
from fxlower.executors.native.micro.transpose import transposed


@dataclass(frozen=True)
class TransposingLoop(Kernel):
    """A loop that works in squares. The `crossed` parts of the value are evaluated along `across`, and transposed."""

    outer: tuple[Var, ...]
    across: Var
    inner: Var
    out: Load
    value: Expr
    crossed: tuple[Expr, ...]

    @property
    def work(self) -> Index:
        return loop_work(product(axis.extent for axis in (*self.outer, self.across, self.inner)), self.value)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes = ev.fn, ev.fn.isa.lanes
        height, width = ev.index(self.across.extent), ev.index(self.inner.extent)
        bands, strips = height.ceil_div(tuning.PATCH_SIDE), width.ceil_div(tuning.PATCH_SIDE)
        patches = bands * strips * ev.index(product(axis.extent for axis in self.outer))
        with worker.tasks(patches) as own, fn.loop(own.start, own.stop) as patch:
            left, top = patch % strips * tuning.PATCH_SIDE, patch // strips % bands * tuning.PATCH_SIDE
            with (
                ev.bind(ev.point(self.outer, patch // strips // bands), [self.value]),
                fn.blocks(top, height.min(top + tuning.PATCH_SIDE), lanes) as rows,
                fn.blocks(left, width.min(left + tuning.PATCH_SIDE), lanes) as columns,
            ):
                self._emit_square(ev, Block(*rows), Block(*columns))

    def _emit_square(self, ev: Evaluator, rows: Block, columns: Block) -> None:
        fn, lanes = ev.fn, ev.fn.isa.lanes
        squares = [fn.allocate(arithmetic.MEMORY[each.dtype], lanes * lanes) for each in self.crossed]
        for each, square in zip(self.crossed, squares, strict=True):
            for n, line in enumerate(transposed(self._lines(ev, each, rows, columns, square))):
                (square + n * lanes).store(line)
        with fn.loop(0, rows.length) as row, ev.bind({self.across: rows.start + row}):
            loaded: dict[Term, Register] = {
                each: (square + row * lanes).load(lanes) for each, square in zip(self.crossed, squares, strict=True)
            }
            with ev.vector(self.inner, columns.start, _mask(self.inner, columns)), ev.bind(loaded):
                (ev.address(self.out) + tuning.SQUARES_AHEAD * lanes).prefetch(locality=2)
                ev.store(self.out, ev(self.value))

    def _lines(self, ev: Evaluator, crossed: Expr, rows: Block, columns: Block, memory: Pointer) -> list[Register]:
        """A vector for each column. A ragged square repeats its last."""
        lanes, mask = ev.fn.isa.lanes, _mask(self.across, rows)

        def line(n: Integer) -> Register:
            with (
                ev.bind({self.inner: columns.start + (columns.length - 1).min(n)}),
                ev.vector(self.across, rows.start, mask),
            ):
                if isinstance(crossed, Load):
                    (ev.address(crossed) + tuning.SQUARES_AHEAD * lanes).prefetch(locality=2)
                return ev(crossed).splat(lanes)

        if isinstance(crossed, Load):
            return [line(n) for n in range(lanes)]
        with ev.fn.loop(0, lanes) as column:
            (memory + column * lanes).store(line(column))
        return [(memory + n * lanes).load(lanes) for n in range(lanes)]


def _mask(axis: Var, steps: Block) -> Register | None:
    fn, extent = steps.length.fn, axis.extent.constant
    return None if extent and extent % fn.isa.lanes == 0 else fn.first_lanes(steps.length)
