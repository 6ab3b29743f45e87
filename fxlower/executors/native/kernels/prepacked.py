"""Products with weights that were packed beforehand. Rows of the other operand are broadcast from where they lie.

Nothing is packed or transposed at run time, and a task is some rows times one strip of columns.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Pointer, Register
from fxlower.executors.native.codegen.isa import MOST_LANES, Isa
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.expr.elements import Expr, Load
from fxlower.executors.native.expr.index import Index, Var, number
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Choice, Kernel
from fxlower.executors.native.kernels.packing import Epilogue, Matrix
from fxlower.executors.native.kernels.tasks import Block, Worker, equal_part, even_blocks
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.gemv import MOST_COLUMNS
from fxlower.executors.native.micro.operands import PackedBlock, Sums, Unit
from fxlower.executors.native.micro.strips import Compressed, DecodeStrips, Plain, Storage, StreamStrips, Strips
from fxlower.executors.native.micro.table import for_weights


@dataclass(frozen=True)
class PrepackedFactors:
    row: Var
    column: Var
    depth: Var
    left: Expr
    weights: Expr
    """Their first element. Both are loads once the schedule is finished."""
    is_compressed: bool


def prepacked_kernel(isa: Isa, factors: PrepackedFactors, out: Load, value: Expr) -> Kernel:
    row, column, depth, left, weights, is_compressed = (getattr(factors, each.name) for each in fields(factors))
    micro = for_weights(isa, weights.dtype)
    storage = Compressed(micro) if is_compressed else Plain(micro, weights.dtype)
    epilogue = Epilogue.of(out, value, row, column, transposed=False)
    parts = row.extent, column.extent, depth.extent, Matrix.of(left, row, depth), weights, storage, epilogue
    if row.extent.constant is None:
        return Choice(row.extent, MOST_COLUMNS, PrepackedGemv(*parts), PrepackedGemm(*parts))
    return PrepackedGemv(*parts) if row.extent.constant <= MOST_COLUMNS else PrepackedGemm(*parts)


@dataclass(frozen=True)
class _Prepacked(Kernel):
    rows: Index
    columns: Index
    depth: Index
    matrix: Matrix
    weights: Load
    storage: Storage
    epilogue: Epilogue

    @property
    def work(self) -> Index:
        return self.columns * self._words * (self.rows + tuning.STREAMING_WORK)

    @property
    def _words(self) -> int:
        assert self.depth.constant is not None
        return self.depth.constant // self.storage.micro.depth

    def _bytes(self, words: Register) -> Register:
        return words // self.storage.words * self.storage.bytes

    def _strips(self, ev: Evaluator, strips: Block, depth: Block) -> Strips:
        stride = self._bytes(ev.fn.integer(self._words))
        start = ev.address(self.weights).to("i8") + strips.start * stride + self._bytes(depth.start)
        return Strips(start, stride, strips.length, depth.length)


@dataclass(frozen=True)
class PrepackedGemv(_Prepacked):
    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return (number(4 * MOST_COLUMNS * tuning.STREAMED_COLUMNS),)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, micro, (sums,) = ev.fn, ev.fn.isa.lanes, self.storage.micro, worker.scratch
        rows, columns = Block(fn.integer(0), ev.index(self.rows)), ev.index(self.columns)
        pitch = fn.integer(tuning.STREAMED_COLUMNS)
        with (
            worker.tasks(columns.ceil_div(lanes)) as chunk,
            fn.blocks(chunk.start, chunk.stop, tuning.STREAMED_COLUMNS // lanes) as own,
        ):
            strips = self._strips(ev, Block(*own), Block(fn.integer(0), fn.integer(self._words)))
            operands = self.matrix.rows(ev, micro, rows, 0), strips, Sums(sums.to(micro.sum_word), pitch, fn.integer(0))
            for height in [self.rows.constant] if self.rows.constant else range(1, MOST_COLUMNS + 1):
                with fn.when(rows.length.eq(height)):
                    StreamStrips(self.storage, height).call(fn, *operands)
            self.epilogue.store_lines(ev, rows, Block(*own).scaled(lanes, columns), sums, pitch)


@dataclass(frozen=True)
class PrepackedGemm(_Prepacked):
    @property
    def scratch_bytes(self) -> Sequence[Index]:
        sums = number(4 * tuning.PREPACKED_ROWS * tuning.PREPACKED_COLUMNS)
        decoded = number(4 * min(self._words, tuning.DEEPEST_PREPACKED_BLOCK) * tuning.PREPACKED_COLUMNS)
        return (sums,) if self.storage.is_ready else (sums, decoded)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, micro = ev.fn, ev.fn.isa.lanes, self.storage.micro
        rows, strips = ev.index(self.rows), ev.index(self.columns).ceil_div(lanes)
        # Each band of rows reads all the weights, so there are more only where the columns are too few to share.
        wanted = (worker.threads * tuning.TASKS_FOR_EACH_THREAD * micro.vectors // 2) // strips
        bands = rows.ceil_div(tuning.PREPACKED_ROWS).max(wanted.min(rows // (2 * tuning.CHUNK_ROWS // 3)))
        with (
            worker.tasks(bands * strips, step=micro.vectors) as chunk,
            even_blocks(chunk, strips, strips) as (band, own),
            fn.blocks(own.start, own.stop, tuning.PREPACKED_COLUMNS // lanes) as block,
        ):
            self._emit_block(ev, equal_part(rows, band, bands, micro.rows), Block(*block), *worker.scratch)

    def _depth_step(self, isa: Isa) -> int:
        deepest = min(tuning.panel_words(isa) // 2 // tuning.PREPACKED_COLUMNS, tuning.DEEPEST_PREPACKED_BLOCK)
        granules = -(-self._words // MOST_LANES // 2)
        return -(-granules // -(-self._words // deepest)) * MOST_LANES * 2

    def _emit_block(self, ev: Evaluator, rows: Block, strips: Block, sums: Pointer, *decoded: Pointer) -> None:
        fn, lanes, micro, step = ev.fn, ev.fn.isa.lanes, self.storage.micro, self._depth_step(ev.fn.isa)
        columns, pitch = strips.scaled(lanes, ev.index(self.columns)), fn.integer(tuning.PREPACKED_COLUMNS)
        with fn.blocks(0, self._words, step) as (k, words):
            is_last, source = (k + step >= self._words), self._strips(ev, strips, Block(k, words))
            start, room = source.start, fn.integer(self._words)
            if not self.storage.is_ready:
                (start,), room = decoded, words
                DecodeStrips(self.storage).call(fn, source, start.to(micro.packed_word))
            block = PackedBlock(start.to(micro.packed_word), fn.integer(lanes), room, strips.length, words)
            next_depth = Block(fn.select(is_last, 0, k + step), fn.integer(min(step, self._words)))
            upcoming = self._strips(ev, Block(fn.select(is_last, strips.stop, strips.start), strips.length), next_depth)
            with fn.blocks(rows.start, rows.stop, tuning.CHUNK_ROWS) as (row, height):
                chunk, ahead = Block(row, height), Lookahead(fn)
                self._announce(ahead, upcoming, rows, chunk)
                with fn.when(is_last):
                    self.epilogue.announce(ev, ahead, chunk, columns)
                own = sums + (row - rows.start) * pitch if step < self._words else sums
                left, out = self.matrix.rows(ev, micro, chunk, k), Sums(own.to(micro.sum_word), pitch, k)
                MultiplyBlock(micro, Unit.DEPTH, in_strips=True).call(fn, left, block, out, ahead.wanted())
                with fn.when(is_last):
                    self.epilogue.store(ev, chunk, columns, own, pitch)

    def _announce(self, ahead: Lookahead, strips: Strips, rows: Block, chunk: Block) -> None:
        """The chunk's share of each strip."""
        first, last = (
            self._bytes(strips.depth) * (row - rows.start) // rows.length for row in (chunk.start, chunk.stop)
        )
        with first.fn.loop(0, strips.length) as strip:
            ahead.add(strips.start + strip * strips.stride + first, last - first)
