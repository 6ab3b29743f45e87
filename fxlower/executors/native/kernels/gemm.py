"""Matrix products and direct convolutions.

for each block of columns, and for each run of its rows that is this thread's:
    for each block of the depth:
        pack the block, unless it has been, after which it stays in L2
        for each chunk of rows:
            multiply, streaming the broadcast operand from where it lies
            after the last block of the depth, run the epilogue on the chunk while it is in L1
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Pointer, Register
from fxlower.executors.native.codegen.isa import MOST_LANES, Isa
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.expr.elements import Expr, Load
from fxlower.executors.native.expr.index import Index, Var, number
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.gemv import Gemv
from fxlower.executors.native.kernels.kernel import Choice, Kernel
from fxlower.executors.native.kernels.packing import Epilogue, Matrix, Packer, Panels, Staged
from fxlower.executors.native.kernels.tasks import Block, Blocks, BlockTask, Worker, equal_part, packed_blocks
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.gemv import MOST_COLUMNS, RemainderColumns
from fxlower.executors.native.micro.operands import Columns, Sums, Unit
from fxlower.executors.native.micro.table import microkernels, widening
from fxlower.ir import CompilerBug


@dataclass(frozen=True)
class Factors:
    """For each batch: the sum over the depth of broadcast[row, depth] * packed[depth, column]."""

    batch: Var
    row: Var
    column: Var
    depth: Var
    broadcast: Expr
    """Read in place if it is a load once the schedule is finished."""
    packed: Expr
    transposed: bool = False
    """The result is consecutive in memory along the rows."""

    @property
    def matrix(self) -> Matrix | Staged:
        if isinstance(self.broadcast, Load):
            return Matrix.of(self.broadcast, self.row, self.depth)
        return Staged(Packer.of(self.broadcast, self.depth, self.row, along_depth=True))

    @property
    def work(self) -> Index:
        return self.batch.extent * self.row.extent * self.depth.extent * (self.column.extent + tuning.STREAMING_WORK)


@dataclass(frozen=True)
class Forms:
    """One product, arranged for GEMM and for GEMV. Either may be missing where the sizes rule it out."""

    general: Factors | None
    few_columns: Factors | None
    is_looped: bool = False
    """Whether it is in a loop, so that a small operand is still cached from the last round."""


def product_kernel(isa: Isa, forms: Forms, out: Load, value: Expr) -> Kernel:
    general, few = forms.general, forms.few_columns
    most = 0 if few is None else _most_streamed_columns(isa, few)
    if few is None or not most or (few.column.extent.constant or 0) > most:
        factors = general or few
        assert factors is not None
        return Gemm.of(isa, factors, out, value)
    micro, matrix, packer = _microkernel(isa, few, Packer.of(few.packed, few.depth, few.column, along_depth=True))
    epilogue = Epilogue.of(out, value, few.row, few.column, transposed=True)
    extents = few.row.extent, few.column.extent, few.depth.extent
    elements = (few.batch.extent * few.row.extent * few.depth.extent).constant
    is_cached = forms.is_looped and elements is not None and elements * matrix.dtype.itemsize <= isa.l2_bytes
    gemv = Gemv(few.batch, *extents, matrix, packer, epilogue, micro, few.work, most, is_cached)
    if general is None or few.column.extent.constant is not None:
        return gemv
    return Choice(few.column.extent, most, gemv, Gemm.of(isa, general, out, value))


def _most_streamed_columns(isa: Isa, factors: Factors) -> int:
    """The most columns with which `Gemv` can take the product, and is the quicker."""
    matrix, depth = factors.matrix, factors.depth.extent.constant
    if matrix.unit is Unit.NEITHER:
        return 0
    if matrix.unit is not Unit.DEPTH or not depth:
        return MOST_COLUMNS
    return max(MOST_COLUMNS, tuning.most_dotted_columns(isa, depth * factors.packed.dtype.itemsize))


def _microkernel(isa: Isa, factors: Factors, packer: Packer) -> tuple[Microkernel, Matrix | Staged, Packer]:
    """The fastest whose words the operands can be read in."""
    matrix = factors.matrix
    lengths = [factors.depth.extent, *([matrix.row_stride] if isinstance(matrix, Matrix) else [])]
    for micro in microkernels(isa, matrix.dtype):
        is_whole = all(each.exact_quotient(number(micro.depth)) is not None for each in lengths)
        if (micro.depth == 1 or (is_whole and matrix.unit is Unit.DEPTH)) and (fitted := packer.in_words(micro)):
            if isinstance(matrix, Staged) and micro.depth == 1:  # It may as well be widened on the way.
                micro, matrix = widening(isa), Staged(replace(matrix.packer, value=matrix.packer.value.widened()))
            return micro, matrix, fitted
    raise CompilerBug(f"{isa.name} has no microkernel for {matrix.dtype}")


class _Shape(NamedTuple):
    """How a call is cut. Depths count words."""

    depth: Register
    step: Register
    """The length of a block along the depth."""
    vectors: Register
    """The vectors of columns in one batch, without the remainder."""
    remainder: Register
    """Columns past the last whole vector that are taken one by one."""
    blocks: Register
    """The blocks in one batch."""


@dataclass(frozen=True)
class Gemm(Kernel):
    """`Factors`, multiplied and stored through an epilogue."""

    batch: Var
    rows: Index
    columns: Index
    depth: Index
    matrix: Matrix | Staged
    packer: Packer
    epilogue: Epilogue
    micro: Microkernel
    estimate: Index

    @staticmethod
    def of(isa: Isa, factors: Factors, out: Load, value: Expr) -> Gemm:
        row, column, depth = factors.row, factors.column, factors.depth
        micro, matrix, packer = _microkernel(isa, factors, Packer.of(factors.packed, depth, column))
        epilogue = Epilogue.of(out, value, row, column, transposed=factors.transposed)
        extents = row.extent, column.extent, depth.extent
        return Gemm(factors.batch, *extents, matrix, packer, epilogue, micro, factors.work)

    @property
    def work(self) -> Index:
        return self.estimate

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        sums = (tuning.MOST_PENDING_ROWS + MOST_LANES) * (tuning.MOST_BLOCK_COLUMNS + MOST_LANES)
        staged = [number(4 * tuning.CHUNK_ROWS * tuning.DEEPEST_STAGED_BLOCK)] * isinstance(self.matrix, Staged)
        return self.shared_bytes, number(4 * sums), *staged

    @property
    def shared_bytes(self) -> Index:
        """A packed block. Its remainder may begin another panel, and lies as rows too."""
        depth = tuning.MOST_KEPT_DEPTH if self.depth.constant is None else self.depth.constant // self.micro.depth
        depth = min(depth, tuning.MOST_KEPT_DEPTH) + self.packer.depth_granule
        return number(4 * depth * (tuning.MOST_BLOCK_COLUMNS + self.micro.columns + MOST_LANES))

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, rows, shape = ev.fn, ev.fn.isa.lanes, ev.index(self.rows), self._shape(ev)
        units = rows.ceil_div(tuning.TASK_ROWS)
        wanted = worker.threads.ceil_div(
            (ev.index(self.batch.extent) * units).max(1)
        )  # So that each thread has a task.
        shape = shape._replace(blocks=shape.blocks.max(wanted.min(shape.vectors)))
        piece = math.ceil(tuning.PACKING_TASK_DEPTH / self.packer.depth_granule) * self.packer.depth_granule
        blocks = Blocks(
            length=ev.index(self.batch.extent) * shape.blocks,
            pieces=shape.depth.ceil_div(piece).max(1),
            units=units,
            most_units=fn.select(shape.depth > shape.step, tuning.MOST_PENDING_ROWS // tuning.TASK_ROWS, 2**31),
            step=tuning.CHUNK_ROWS // tuning.TASK_ROWS,
            words=ev.index(self.shared_bytes) >> 2,
            can_be_kept=shape.depth <= tuning.MOST_KEPT_DEPTH,
        )
        panels, *memory = worker.scratch
        with packed_blocks(worker, blocks, panels) as task, ev.bind({self.batch: task.number // shape.blocks}):
            vectors = equal_part(shape.vectors, task.number % shape.blocks, shape.blocks)
            is_last = vectors.stop.eq(shape.vectors)
            start = vectors.start * lanes
            columns = Block(start, fn.select(is_last, ev.index(self.columns) - start, vectors.length * lanes))
            task = task._replace(
                to_pack=task.to_pack.scaled(piece, shape.depth),
                to_compute=task.to_compute.scaled(tuning.TASK_ROWS, rows),
            )
            self._emit_block(
                ev, task, columns, shape._replace(remainder=fn.select(is_last, shape.remainder, 0)), *memory
            )

    def _shape(self, ev: Evaluator) -> _Shape:
        fn, isa, micro = ev.fn, ev.fn.isa, self.micro
        depth, columns = ev.index(self.depth) // micro.depth, ev.index(self.columns)

        # A block is as wide as it may be, since each reads all of the broadcast operand again.
        room = fn.integer(tuning.panel_words(isa))
        deepest = room // columns.max(1).round_up(isa.lanes).min(tuning.MOST_BLOCK_COLUMNS)
        if self.packer.reads_rows:  # Few rows give little time to fetch the next block, so it had better be small.
            deepest = deepest.min(ev.index(self.rows).max(tuning.SHALLOWEST_BLOCK))
        limit = tuning.DEEPEST_STAGED_BLOCK if isinstance(self.matrix, Staged) else tuning.MOST_KEPT_DEPTH
        step = depth.ceil_div(depth.ceil_div(deepest.min(limit)).max(1)).max(1)
        step = step.round_up(self.packer.depth_granule)
        widest = ((room // (step * micro.columns)).max(1) * micro.columns).min(tuning.MOST_BLOCK_COLUMNS)

        spare = columns % isa.lanes
        pays = (columns > isa.lanes) & (spare <= tuning.most_remainder_columns(isa))
        remainder = fn.select(
            pays & (step >= tuning.SHALLOWEST_REMAINDER) & int(self._may_have_remainder(isa)), spare, 0
        )
        vectors = (columns - remainder).ceil_div(isa.lanes)
        return _Shape(depth, step, vectors, remainder, vectors.ceil_div(widest // isa.lanes))

    def _may_have_remainder(self, isa: Isa) -> bool:
        columns = self.columns.constant
        is_possible = columns is None or (
            columns > isa.lanes and 0 < columns % isa.lanes <= tuning.most_remainder_columns(isa)
        )
        return is_possible and self.matrix.unit is Unit.DEPTH

    def _emit_block(
        self, ev: Evaluator, task: BlockTask, columns: Block, shape: _Shape, sums: Pointer, *staging: Pointer
    ) -> None:
        fn, micro, rows = ev.fn, self.micro, task.to_compute
        pitch, tiled = columns.length.round_up(fn.isa.lanes), columns.length - shape.remainder
        packed_columns = pitch.round_up(pitch.min(micro.columns))
        with fn.loop(0, shape.depth.max(1), shape.step) as k:  # Even an empty sum has a result to store.
            depth, is_last = Block(k, (shape.depth - k).min(shape.step)), k + shape.step >= shape.depth
            memory = task.memory + fn.select(task.is_kept, k, 0) * (
                packed_columns + shape.remainder.round_up(MOST_LANES)
            )
            panels = Panels.of(micro, memory, columns.length, depth.length.round_up(self.packer.depth_granule))
            as_rows = Columns(memory + packed_columns * panels.depth, panels.depth, shape.remainder, depth.length)
            missing = depth.within(task.to_pack)
            with fn.when(missing.length > 0):
                self.packer.pack(ev, missing, columns, own := panels.after(missing.start - k))
                if self._may_have_remainder(fn.isa):
                    place = as_rows.start + (missing.start - k)
                    own.unpack(Block(tiled, shape.remainder), missing.length, place, as_rows.pitch)
            with fn.blocks(rows.start, rows.stop, tuning.CHUNK_ROWS) as (row, height):
                chunk, start = (
                    Block(row, height),
                    sums + fn.select(shape.depth > shape.step, row - rows.start, 0) * pitch,
                )
                out, ahead = Sums(start.to(micro.sum_word), pitch, k), Lookahead(fn)
                if isinstance(self.matrix, Staged):
                    left = self.matrix.stage(ev, micro, chunk, depth, *staging)
                    elements = depth.scaled(micro.depth, ev.index(self.depth))
                    self.matrix.packer.announce_columns(ev, ahead, elements, Block(chunk.stop, height))
                else:
                    left = self.matrix.rows(ev, micro, chunk, k)
                with fn.when(is_last):
                    self.epilogue.announce(ev, ahead, chunk, columns)
                with fn.when(missing.length > 0):
                    self._announce_next_block(ev, ahead, rows, chunk, columns, depth, is_last)
                block = panels.block(tiled.ceil_div(fn.isa.lanes), depth.length)
                MultiplyBlock(micro, self.matrix.unit).call(fn, left, block, out, ahead.wanted())
                if self._may_have_remainder(fn.isa):
                    right = as_rows._replace(start=as_rows.start.to(micro.packed_word))
                    RemainderColumns(micro).call(fn, left, right, out._replace(start=out.start + tiled))
                with fn.when(is_last):
                    self.epilogue.store(ev, chunk, columns, start, pitch)

    def _announce_next_block(
        self,
        ev: Evaluator,
        ahead: Lookahead,
        rows: Block,
        chunk: Block,
        columns: Block,
        depth: Block,
        is_last: Register,
    ) -> None:
        """The chunk's share of what will be packed next."""
        fn = ev.fn
        first, last = (depth.length * (row - rows.start) // rows.length for row in (chunk.start, chunk.stop))
        next_depth = Block(fn.select(is_last, 0, depth.stop) + first, last - first)
        self.packer.announce(
            ev, ahead, next_depth, Block(fn.select(is_last, columns.stop, columns.start), columns.length)
        )
