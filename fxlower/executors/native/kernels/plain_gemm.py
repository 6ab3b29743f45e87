"""Matrix products of the dtypes that have no microkernel, such as f64 and the integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxlower.executors.native.codegen.arithmetic import MEMORY
from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Pointer, Variable
from fxlower.executors.native.codegen.isa import MOST_LANES, Isa
from fxlower.executors.native.expr.elements import Expr, Load, split_axis
from fxlower.executors.native.expr.index import Index
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.gemm import Factors
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.packing import Epilogue
from fxlower.executors.native.kernels.tasks import Block, Worker, even_blocks

_ROWS = 6
_MOST_VECTORS = 2


@dataclass(frozen=True)
class PlainGemm(Kernel):
    """A panel of columns is packed through its whole depth, and then meets the rows a tile at a time."""

    factors: Factors
    epilogue: Epilogue

    @staticmethod
    def of(isa: Isa, factors: Factors, out: Load, value: Expr) -> PlainGemm:
        return PlainGemm(factors, Epilogue.of(out, value, factors.row, factors.column, transposed=False))

    @property
    def work(self) -> Index:
        return self.factors.work * 2

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return (self.factors.depth.extent * (_MOST_VECTORS * MOST_LANES * self.factors.packed.dtype.itemsize),)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, factors = ev.fn, self.factors
        width = fn.isa.lanes * (_MOST_VECTORS if fn.isa.registers >= 32 else 1)  # A vector of f64 takes two.
        rows, columns = ev.index(factors.row.extent), ev.index(factors.column.extent)
        tiles, panels = rows.ceil_div(_ROWS), columns.ceil_div(width)
        panel, held = worker.scratch[0].to(MEMORY[factors.packed.dtype]), Variable(fn.integer(-1))
        with (
            worker.tasks(ev.index(factors.batch.extent) * panels * tiles) as chunk,
            even_blocks(chunk, tiles, tiles) as (number, own),
            ev.bind({factors.batch: number // panels}),
        ):
            first = number % panels * width
            own_columns = Block(first, (columns - first).min(width))
            with fn.when(held.get().ne(number)):
                self._pack(ev, own_columns, panel, width)
                held.set(number)
            with fn.blocks(own.start * _ROWS, rows.min(own.stop * _ROWS), _ROWS) as tile:
                self._multiply(ev, Block(*tile), own_columns, panel, width)

    def _pack(self, ev: Evaluator, columns: Block, panel: Pointer, width: int) -> None:
        fn, depth = ev.fn, self.factors.depth
        axes, (value,) = split_axis(self.factors.column, [self.factors.packed])
        with ev.whole_nest([depth], []) as steps, ev.steps(steps) as k:
            (panel + k * width).store(fn.constant(0, panel.element, width))
            with ev.nest(axes, columns.start, columns.stop, [value]) as span, ev.vectors(span, aligned=False) as column:
                ev.write(panel + k * width + (column - columns.start), ev(value))
                ev.prefetch_later(value, depth, tuning.ROWS_AHEAD)

    def _multiply(self, ev: Evaluator, rows: Block, columns: Block, panel: Pointer, width: int) -> None:
        fn, factors = ev.fn, self.factors
        totals = [Variable(fn.constant(0, panel.element, width)) for _ in range(_ROWS)]
        with ev.whole_nest([factors.depth], []) as depth, ev.steps(depth) as k:
            vector = (panel + k * width).load(width)
            for n, total in enumerate(totals):  # A short tile repeats its last row.
                with ev.bind({factors.row: rows.start + (rows.length - 1).min(n)}):
                    scalar = ev(factors.broadcast)
                total.set(vector.fma(scalar, total.get()) if vector.is_float else vector * scalar + total.get())
        sums = fn.allocate(panel.element, _ROWS * width + fn.isa.lanes)
        for n, total in enumerate(totals):
            (sums + n * width).store(total.get())
        self.epilogue.store_lines(ev, rows, columns, sums, width)
