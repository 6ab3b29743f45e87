"""Products with a few columns, which stream the broadcast operand once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Variable
from fxlower.executors.native.codegen.isa import MOST_LANES
from fxlower.executors.native.expr.index import Index, Var, number
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.packing import Epilogue, Matrix, Packer, Staged
from fxlower.executors.native.kernels.tasks import Block, Worker, even_blocks
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.gemv import ROWS_AT_ONCE, CachedDotProducts, DotProducts, WeightedSums
from fxlower.executors.native.micro.operands import Columns, Sums, Unit

_PITCH = tuning.GEMV_ROWS + MOST_LANES


@dataclass(frozen=True)
class Gemv(Kernel):
    """A product with few columns.

    Each thread evaluates the columns for itself, since they are little beside the rows.
    """

    batch: Var
    rows: Index
    columns: Index
    depth: Index
    matrix: Matrix | Staged
    packer: Packer
    epilogue: Epilogue
    micro: Microkernel
    estimate: Index
    most_columns: int
    is_cached: bool

    @property
    def work(self) -> Index:
        return self.estimate

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        count = self.columns.constant or self.most_columns
        staged = [self.depth * (ROWS_AT_ONCE * self.matrix.dtype.itemsize)] * isinstance(self.matrix, Staged)
        return self.depth * (count * self.micro.packed.itemsize), number(4 * count * _PITCH), *staged

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, micro, (packed, sums, *staging) = ev.fn, self.micro, worker.scratch
        rows, depth = ev.index(self.rows), ev.index(self.depth) // micro.depth
        columns, units = Block(fn.integer(0), ev.index(self.columns)), rows.ceil_div(tuning.TASK_ROWS)
        by_rows = self.matrix.unit is Unit.DEPTH
        # Where the rows of the result lie side by side in the operand, narrow chunks would break up its streams.
        # Cached rows are in their owner's cache, so another thread would gain nothing by taking a few.
        step = 1 if by_rows and not self.is_cached else units.ceil_div(worker.threads).max(1)
        held = Variable(fn.integer(-1))
        with (
            worker.tasks(ev.index(self.batch.extent) * units, step=step) as chunk,
            even_blocks(chunk, units, tuning.GEMV_ROWS // tuning.TASK_ROWS) as (batch, own),
            ev.bind({self.batch: batch}),
        ):
            with fn.when(held.get().ne(batch)):
                self.packer.copy_columns(ev, Block(fn.integer(0), depth), columns, packed, depth)
                held.set(batch)
            own = own.scaled(tuning.TASK_ROWS, rows)
            right = Columns(packed.to(micro.packed_word), depth, columns.length, depth)
            out = Sums(sums.to(micro.sum_word), fn.integer(_PITCH), fn.integer(0))
            if isinstance(self.matrix, Staged):
                with fn.blocks(own.start, own.stop, ROWS_AT_ONCE) as (row, height):
                    left = self.matrix.stage(ev, micro, Block(row, height), Block(fn.integer(0), depth), *staging)
                    DotProducts(micro).call(fn, left, right, out._replace(start=out.start + (row - own.start)))
            else:
                multiply = (CachedDotProducts if self.is_cached else DotProducts) if by_rows else WeightedSums
                multiply(micro).call(fn, self.matrix.rows(ev, micro, own, 0), right, out)
            self.epilogue.store_lines(ev, columns, own, sums, _PITCH)
