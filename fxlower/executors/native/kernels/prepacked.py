"""Products with weights that were packed beforehand. Rows of the other operand are broadcast from where they lie.

Nothing is transposed at run time, and a task is some rows times a few strips of columns. A convolution's windows are
listed by address, or else copied to the cache, a chunk of rows at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Pointer, Register
from fxlower.executors.native.codegen.isa import MOST_LANES, Isa
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.expr.elements import Expr, Load
from fxlower.executors.native.expr.index import Index, Var, number, product
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Choice, Kernel
from fxlower.executors.native.kernels.packing import Epilogue, Indirect, Matrix, Packer, Staged
from fxlower.executors.native.kernels.resident import Axes, ResidentGemm
from fxlower.executors.native.kernels.tasks import Block, Worker, equal_part
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.operands import PackedBlock, Rows, Sums, Unit
from fxlower.executors.native.micro.strips import (
    Compressed,
    DecodeStrips,
    Plain,
    Storage,
    StreamStrips,
    Strips,
    most_streamed_rows,
)
from fxlower.executors.native.micro.table import for_weights
from fxlower.ops.weight_formats import WeightFormat


@dataclass(frozen=True)
class PrepackedFactors:
    row: Var
    group: Var
    column: Var
    depth: Var
    left: Expr
    """A load once the schedule is finished, unless it is a convolution's windows."""
    weights: Expr
    """The load of their first element."""
    format: WeightFormat | None
    of_windows: bool


def prepacked_kernel(isa: Isa, factors: PrepackedFactors, out: Load, value: Expr) -> Kernel:
    left, weights = factors.left, factors.weights
    assert isinstance(weights, Load)
    micro, axes = for_weights(isa, weights.dtype), Axes(factors.row, factors.group, factors.column, factors.depth)
    storage = Compressed(micro, factors.format) if factors.format else Plain(micro, weights.dtype)
    words = (product(axis.extent for axis in axes[1:]).constant or 0) // micro.depth
    is_resident = storage.is_ready and micro.multiply_pairs is None and 0 < words <= tuning.panel_words(isa)
    has_rows = factors.row.extent.constant not in range(tuning.FEWEST_RESIDENT_ROWS)
    resident = None
    if is_resident and has_rows and isinstance(left, Load):
        resident = ResidentGemm.of(micro, axes, left, weights, out, value)
    if resident and resident.row.extent.constant:
        return resident
    streamed = _streaming_weights(factors, storage, weights, out, value)
    if resident is None:
        return streamed
    fewest = resident.height if resident.lines else tuning.FEWEST_RESIDENT_ROWS
    return Choice(resident.row.extent, fewest - 1, streamed, resident)


def _streaming_weights(factors: PrepackedFactors, storage: Storage, weights: Load, out: Load, value: Expr) -> Kernel:
    row, column, depth, left, micro = factors.row, factors.column, factors.depth, factors.left, storage.micro
    epilogue = Epilogue.of(out, value, row, column, transposed=False)
    if isinstance(left, Load) and not factors.of_windows:
        matrix: Matrix | Indirect | Staged = Matrix.of(left, row, depth)
    else:
        windows = Packer.of(left, depth, row, along_depth=True)
        matrix = Indirect.of(windows, micro) or Staged(windows, rows_ahead=0)
    parts = row.extent, factors.group, column.extent, depth.extent, matrix, weights, storage, epilogue
    if factors.of_windows or (row.extent.constant or 0) > most_streamed_rows(micro):
        return PrepackedGemm(*parts)
    if row.extent.constant is None:
        return Choice(row.extent, most_streamed_rows(micro), PrepackedGemv(*parts), PrepackedGemm(*parts))
    return PrepackedGemv(*parts)


@dataclass(frozen=True)
class _Prepacked(Kernel):
    rows: Index
    group: Var
    columns: Index
    """The columns of each group."""
    depth: Index
    matrix: Matrix | Indirect | Staged
    weights: Load
    storage: Storage
    epilogue: Epilogue

    @property
    def work(self) -> Index:
        return self.group.extent * self.columns * self._words * (self.rows + tuning.STREAMING_WORK)

    @property
    def _words(self) -> int:
        assert self.depth.constant is not None
        return self.depth.constant // self.storage.micro.depth

    def _bytes(self, words: Register) -> Register:
        return words // self.storage.words * self.storage.bytes

    def _strips(self, ev: Evaluator, strips: Block, depth: Block) -> Strips:
        stride = self._bytes(ev.fn.integer(self._words))
        first = ev.index(self.group.step) * ev.index(self.columns).ceil_div(ev.fn.isa.lanes) + strips.start
        start = ev.address(self.weights).to("i8") + first * stride + self._bytes(depth.start)
        return Strips(start, stride, strips.length, depth.length)


@dataclass(frozen=True)
class PrepackedGemv(_Prepacked):
    @property
    def _heights(self) -> Sequence[int]:
        return [self.rows.constant] if self.rows.constant else range(1, most_streamed_rows(self.storage.micro) + 1)

    @property
    def _spread_pitch(self) -> int:
        """An odd number of cache lines."""
        return (self._words // MOST_LANES + 1 | 1) * MOST_LANES

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return [number(4 * self._heights[-1] * each) for each in (tuning.STREAMED_COLUMNS, self._spread_pitch)]

    def _spread(self, rows: Rows, memory: Pointer) -> Rows:
        """Many rows are copied, since at a stride such as a power of two they would share one set of the cache."""
        fn, lanes = rows.length.fn, rows.length.fn.isa.lanes
        is_copied, copy = rows.length > tuning.FEWEST_CACHE_WAYS, memory.to(rows.start.element)
        with fn.when(is_copied), fn.loop(0, rows.length) as row, fn.loop(0, self._words, lanes) as k:
            words = (rows.start + row * rows.stride + k).load(lanes, fn.first_lanes(self._words - k))
            (copy + row * self._spread_pitch + k).store(words)
        start, stride = fn.choose(is_copied, copy, rows.start), fn.select(is_copied, self._spread_pitch, rows.stride)
        return rows._replace(start=start, stride=stride)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, micro, (sums, spread) = ev.fn, ev.fn.isa.lanes, self.storage.micro, worker.scratch
        rows, columns = Block(fn.integer(0), ev.index(self.rows)), ev.index(self.columns)
        pitch = fn.integer(tuning.STREAMED_COLUMNS)
        assert isinstance(self.matrix, Matrix)
        left = self._spread(self.matrix.rows(ev, micro, rows, 0), spread)
        with (
            worker.tasks(columns.ceil_div(lanes)) as chunk,
            fn.blocks(chunk.start, chunk.stop, tuning.STREAMED_COLUMNS // lanes) as own,
        ):
            strips = self._strips(ev, Block(*own), Block(fn.integer(0), fn.integer(self._words)))
            operands = left, strips, Sums(sums.to(micro.sum_word), pitch, fn.integer(0))
            for height in self._heights:
                with fn.when(rows.length.eq(height)):
                    StreamStrips(self.storage, height).call(fn, *operands)
            self.epilogue.store_lines(ev, rows, Block(*own).scaled(lanes, columns), sums, pitch)


@dataclass(frozen=True)
class PrepackedGemm(_Prepacked):
    @property
    def _in_pairs(self) -> bool:
        run = self.matrix.words if isinstance(self.matrix, Indirect) else self._words
        return self.storage.micro.multiply_pairs is not None and run % 2 == 0

    @property
    def _is_decoded(self) -> bool:
        return self._in_pairs or not self.storage.is_ready

    @property
    def _width(self) -> int:
        """The width of a block of columns. Windows are copied again for each."""
        return tuning.PREPACKED_COLUMNS * (2 if isinstance(self.matrix, Staged) else 1)

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        depth = min(self._words, tuning.DEEPEST_PREPACKED_BLOCK)
        decoded = depth * self._width * self._is_decoded
        staged = tuning.CHUNK_ROWS * depth * (not isinstance(self.matrix, Matrix))
        return [number(4 * words) for words in (tuning.PREPACKED_ROWS * self._width, decoded, staged)]

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, micro, groups = ev.fn, ev.fn.isa.lanes, self.storage.micro, ev.index(self.group.extent)
        rows, strips = ev.index(self.rows), ev.index(self.columns).ceil_div(lanes)
        blocks = strips.ceil_div(self._width // lanes)
        # Each band of rows reads all the weights, so there are more only where the columns are too few to share.
        wanted = (worker.threads * (tuning.TASKS_FOR_EACH_THREAD // 2)).ceil_div((groups * blocks).max(1))
        bands = rows.ceil_div(tuning.PREPACKED_ROWS).max(wanted.min(rows // (2 * tuning.CHUNK_ROWS // 3)))
        bands = fn.select(bands > 1, bands.round_up(wanted.min(worker.threads)), bands)
        blocks = blocks.max(worker.threads.ceil_div((bands * groups).max(1)).min(strips))
        with (
            worker.tasks(bands * groups * blocks) as chunk,
            fn.loop(chunk.start, chunk.stop) as task,
            ev.bind({self.group: task // blocks % groups}),
        ):
            band = equal_part(rows, task // blocks // groups, bands, micro.rows)
            with fn.when(band.length > 0):
                self._emit_block(ev, band, equal_part(strips, task % blocks, blocks), *worker.scratch)

    def _depth_step(self, isa: Isa) -> int:
        deepest = min(tuning.panel_words(isa) // 2 // self._width, tuning.DEEPEST_PREPACKED_BLOCK)
        if isinstance(self.matrix, Indirect):
            runs = self._words // self.matrix.words
            return -(-runs // -(-runs // max(deepest // self.matrix.words, 1))) * self.matrix.words
        granule = max(MOST_LANES * 2, self.storage.words)
        granules = -(-self._words // granule)
        return -(-granules // -(-self._words // deepest)) * granule

    def _emit_block(
        self, ev: Evaluator, rows: Block, strips: Block, sums: Pointer, decoded: Pointer, staged: Pointer
    ) -> None:
        fn, lanes, micro, step = ev.fn, ev.fn.isa.lanes, self.storage.micro, self._depth_step(ev.fn.isa)
        columns, pitch = strips.scaled(lanes, ev.index(self.columns)), fn.integer(self._width)
        tallest = rows.length.ceil_div(rows.length.ceil_div(tuning.CHUNK_ROWS)).round_up(micro.rows)
        with fn.blocks(0, self._words, step) as (k, words):
            is_last, source = (k + step >= self._words), self._strips(ev, strips, Block(k, words))
            start, room = source.start, fn.integer(self._words)
            if self._is_decoded:
                start, room = decoded, words
                DecodeStrips(self.storage, self._in_pairs).call(fn, source, start.to(micro.packed_word))
            block = PackedBlock(start.to(micro.packed_word), fn.integer(lanes), room, strips.length, words)
            next_depth = Block(fn.select(is_last, 0, k + step), fn.integer(min(step, self._words)))
            upcoming = self._strips(ev, Block(fn.select(is_last, strips.stop, strips.start), strips.length), next_depth)
            with fn.blocks(rows.start, rows.stop, tallest) as (row, height):
                chunk, ahead = Block(row, height), Lookahead(fn)
                self._announce(ahead, upcoming, rows, chunk)
                with fn.when(is_last):
                    self.epilogue.announce(ev, ahead, chunk, columns)
                own = sums + (row - rows.start) * pitch if step < self._words else sums
                left, unit = self._left(ev, chunk, Block(k, words), staged)
                out = Sums(own.to(micro.sum_word), pitch, k)
                MultiplyBlock(micro, unit, True, self._in_pairs).call(fn, left, block, out, ahead.wanted())
                with fn.when(is_last):
                    self.epilogue.store(ev, chunk, columns, own, pitch)

    def _left(self, ev: Evaluator, rows: Block, depth: Block, memory: Pointer) -> tuple[Rows, Unit]:
        matrix, micro = self.matrix, self.storage.micro
        if isinstance(matrix, Matrix):
            return matrix.rows(ev, micro, rows, depth.start), Unit.DEPTH
        if isinstance(matrix, Indirect):
            return matrix.stage(ev, micro, rows, depth, memory), Unit.RUNS
        with ev.streaming(matrix.packer.column_axes[0]):
            return matrix.stage(ev, micro, rows, depth, memory), Unit.DEPTH

    def _announce(self, ahead: Lookahead, strips: Strips, rows: Block, chunk: Block) -> None:
        """The chunk's share of each strip."""
        first, last = (
            self._bytes(strips.depth) * (row - rows.start) // rows.length for row in (chunk.start, chunk.stop)
        )
        with first.fn.loop(0, strips.length) as strip:
            ahead.add(strips.start + strip * strips.stride + first, last - first)
