"""The one template for matrix products and convolutions.

for each block of columns that is this thread's:
    for each block of the depth:
        pack the vector operand's block, which then stays in L2
        for each chunk of rows:
            multiply, streaming the scalar operand from where it lies
            after the last block of the depth, run the epilogue on the chunk while it is in L1
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxlower.executors.native.builder import Pointer, Value, Variable
from fxlower.executors.native.emitter import Emitter
from fxlower.executors.native.expr import Load, substitute
from fxlower.executors.native.index import ONE, ZERO, Index, Var, number
from fxlower.executors.native.jit import Routine
from fxlower.executors.native.kernel import Kernel, Worker, share
from fxlower.executors.native.packing import CHUNK_ROWS, Block, Epilogue, Packer, Panels
from fxlower.executors.native.target import Target
from fxlower.executors.native.tiles import DOT_COLUMNS, Combine, Dot, Multiply, Scalars, Transpose
from fxlower.ir import DType

_MOST_PANEL_WORDS = 1 << 18
_MOST_BLOCK_COLUMNS = 256
_MOST_PENDING_ROWS = 16 * CHUNK_ROWS
"""Rows whose partial sums are kept between blocks of the depth."""
_NARROW_ROWS = 64 * CHUNK_ROWS
_NARROW_DEPTH = 1 << 14
_SLACK_WORDS = 1 << 11
"""Transposes and the matrix-vector forms round their work up to whole vectors."""
_SMALLEST_SHARED_WORK = 1 << 14
_PACKING_COST = 12
"""Packing a column takes about as long as multiplying it with this many rows."""


@dataclass(frozen=True)
class Matrix:
    """An operand that is read in place."""

    first: Load
    row_stride: Index
    depth_stride: Index

    @staticmethod
    def of(element: Load, row: Var, depth: Var) -> Matrix:
        row_stride, depth_stride = element.offset.stride(row), element.offset.stride(depth)
        assert row_stride is not None
        assert depth_stride is not None
        return Matrix(substitute(substitute(element, row, ZERO), depth, ZERO), row_stride, depth_stride)

    @property
    def scalars(self) -> Scalars:
        return {DType.F32: Scalars.F32, DType.F16: Scalars.F16, DType.BF16: Scalars.BF16}[self.first.dtype]

    def few_columns(self, scalars: Scalars) -> Dot | Combine | None:
        """The matrix-vector routine that suits the strides."""
        if self.depth_stride == ONE:
            return Dot(scalars)
        return Combine(scalars) if self.row_stride == ONE else None


@dataclass(frozen=True)
class Product(Kernel):
    """For each batch: the sum over the depth of matrix[row, depth] * packer[depth, column], through the epilogue."""

    batch: Var
    rows: Index
    columns: Index
    depth: Index
    matrix: Matrix
    packer: Packer
    epilogue: Epilogue
    scalars: Scalars

    @staticmethod
    def of(
        target: Target,
        batch: Var,
        row: Var,
        column: Var,
        depth: Var,
        matrix: Matrix,
        packer: Packer,
        epilogue: Epilogue,
    ) -> Product:
        scalars, paired = matrix.scalars, None
        if scalars is Scalars.BF16 and target.has_bf16_dot and matrix.depth_stride == ONE:
            is_even = all(index.exact_quotient(number(2)) for index in (depth.extent, matrix.row_stride))
            paired = packer.paired() if is_even else None
        if paired is not None:
            scalars = Scalars.BF16_PAIRS
        return Product(
            batch, row.extent, column.extent, depth.extent, matrix, paired or packer.widened(), epilogue, scalars
        )

    @property
    def is_serial(self) -> bool:
        work = (self.batch.extent * self.rows * self.columns * self.depth).constant
        return work is not None and work < _SMALLEST_SHARED_WORK

    @property
    def scratch_bytes(self) -> Index:
        return number(4 * (_MOST_PANEL_WORDS + _MOST_PENDING_ROWS * _MOST_BLOCK_COLUMNS + 2 * _SLACK_WORDS))

    @property
    def _few_columns(self) -> Dot | Combine | None:
        """The routine for calls with few columns, if there can be any."""
        if self.packer.along_depth and self.epilogue.transposed and (self.columns.constant or 0) <= DOT_COLUMNS:
            return self.matrix.few_columns(self.scalars)
        return None

    @property
    def _is_always_narrow(self) -> bool:
        return self._few_columns is not None and self.columns.constant is not None

    def helpers(self, target: Target) -> Sequence[Routine]:
        wide = [] if self._is_always_narrow else [Multiply(self.scalars)]
        return [Transpose(), *wide, *filter(None, [self._few_columns])]

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        fn, target = em.fn, em.fn.target
        rows, columns = em.index(self.rows), em.index(self.columns)
        depth = em.index(self.depth) // self._per_word
        narrow = (columns <= DOT_COLUMNS) & int(self._few_columns is not None)

        # A block of panels takes half of L2, and is at least two panels wide.
        panel_words = min(target.l2_bytes // 8, _MOST_PANEL_WORDS // 2)
        deepest = fn.select(narrow, _NARROW_DEPTH, panel_words // (2 * target.tile_vectors * target.lanes))
        depth_step = depth.ceil_div(depth.ceil_div(deepest).max(1)).max(1).round_up(self.packer.depth_granule)
        panel_count = fn.integer(panel_words) // (depth_step * (target.tile_vectors * target.lanes))
        widest = (panel_count.max(1) * target.tile_vectors).min(_MOST_BLOCK_COLUMNS // target.lanes)

        vectors = columns.ceil_div(target.lanes)
        (first, last), (top, bottom) = self._divide(worker, em.index(self.batch.extent) * vectors, rows)
        with fn.when(top < bottom), fn.advance(first, last) as unit:
            batch, vector = unit.get() // vectors, unit.get() % vectors
            remaining = (last - unit.get()).min(vectors - vector)
            taken = remaining.ceil_div(remaining.ceil_div(widest))
            start = vector * target.lanes
            block = Block(start, (taken * target.lanes).min(columns - start))
            row_step = fn.select(narrow, _NARROW_ROWS, fn.select(depth > depth_step, _MOST_PENDING_ROWS, rows))
            with em.bind({self.batch: batch}), fn.blocks(top, bottom, row_step) as row_block:
                self._emit_block(em, worker.scratch, Block(*row_block), block, depth, depth_step, narrow)
            unit.set(unit.get() + taken)

    @property
    def _per_word(self) -> int:
        return 2 if self.scalars is Scalars.BF16_PAIRS else 1

    def _divide(self, worker: Worker, units: Value, rows: Value) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
        """This thread's vectors of columns and its rows, in the grid of threads whose slowest one finishes first."""
        fn = units.fn
        granule = fn.target.lanes if self.epilogue.transposed else 2
        best, least = Variable(fn.integer(1)), Variable(fn.integer(2**62))
        with fn.loop(1, worker.count + 1) as parts:
            cost = units.ceil_div(parts) * (rows.ceil_div(worker.count // parts).round_up(granule) + _PACKING_COST)
            with fn.when((worker.count % parts).eq(0) & (cost < least.get())):
                best.set(parts)
                least.set(cost)
        parts = best.get()
        return (
            share(units, worker.number % parts, parts),
            share(rows, worker.number // parts, worker.count // parts, granule),
        )

    def _emit_block(
        self, em: Emitter, scratch: Pointer, rows: Block, columns: Block, depth: Value, depth_step: Value, narrow: Value
    ) -> None:
        fn, target = em.fn, em.fn.target
        vectors = columns.length.ceil_div(target.lanes)
        sums_pitch = fn.select(narrow, _NARROW_ROWS + target.lanes, vectors * target.lanes)
        row_stride, depth_stride = (
            em.index(self.matrix.row_stride) // self._per_word,
            em.index(self.matrix.depth_stride),
        )
        matrix = em.address(self.matrix.first).to(self.scalars.element)
        with fn.loop(0, depth.max(1), depth_step) as k:  # Even an empty sum has a result to store.
            length = (depth - k).min(depth_step)
            panels = Panels(scratch, vectors.min(target.tile_vectors) * target.lanes, length)
            self.packer.pack(em, Block(k, length), columns, panels, narrow)
            with fn.blocks(rows.start, rows.stop, fn.select(narrow, _NARROW_ROWS, CHUNK_ROWS)) as (row, height):
                pending = fn.select(depth > depth_step, row - rows.start, 0)
                sums = scratch + (_MOST_PANEL_WORDS + _SLACK_WORDS) + pending * sums_pitch
                corner = matrix + row * row_stride + k * depth_stride
                operands = (corner, row_stride, depth_stride, height, scratch)
                if self._few_columns is not None:
                    with fn.when(narrow):
                        self._few_columns.call(fn, *operands, length, columns.length, length, sums, sums_pitch, k)
                if not self._is_always_narrow:
                    with fn.when(~narrow):
                        Multiply(self.scalars).call(fn, *operands, panels.pitch, vectors, length, sums, sums_pitch, k)
                with fn.when(k + depth_step >= depth):
                    self.epilogue.store(em, Block(row, height), columns, sums, sums_pitch, narrow)
