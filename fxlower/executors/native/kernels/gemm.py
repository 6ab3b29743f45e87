"""The template for matrix products and direct convolutions.

for each block of columns that is this thread's:
    for each block of the depth:
        pack the vector operand's block, which then stays in L2
        for each chunk of rows:
            multiply, streaming the scalar operand from where it lies
            after the last block of the depth, run the epilogue on the chunk while it is in L1
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Emitter
from fxlower.executors.native.codegen.function import Pointer, Value
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.codegen.target import Target
from fxlower.executors.native.expr.elements import Expr, Load, substitute
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Var, number
from fxlower.executors.native.kernels.kernel import Kernel, Worker, even_blocks
from fxlower.executors.native.kernels.packing import Block, Epilogue, Packer, Panels
from fxlower.executors.native.micro.gemm import (
    CHUNK_ROWS,
    DOT_COLUMNS,
    Combine,
    Dot,
    Multiply,
    Scalars,
    Stragglers,
    Transpose,
    Unit,
    most_stragglers,
)
from fxlower.ir import DType

_MOST_PANEL_WORDS = 1 << 17
_MOST_BLOCK_COLUMNS = 128
_SHALLOWEST_BLOCK = 128
_SHALLOWEST_STRAGGLERS = 64
_MOST_PENDING_ROWS = 16 * CHUNK_ROWS
"""Rows whose partial sums are kept between blocks of the depth."""
_NARROW_ROWS = 64 * CHUNK_ROWS
_NARROW_DEPTH = 1 << 14

# Scratch memory, in words. Rounding a block up to whole panels and windows can more than double it.
_STRAGGLERS_AT = 3 * _MOST_PANEL_WORDS
_SUMS_AT = _STRAGGLERS_AT + _MOST_PANEL_WORDS
_SCRATCH_WORDS = _SUMS_AT + (_MOST_PENDING_ROWS + CHUNK_ROWS) * (_MOST_BLOCK_COLUMNS + 16)

_SHORTEST_SPLIT_ROW = 2048
_SMALLEST_SHARED_WORK = 1 << 14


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

    @property
    def unit(self) -> Unit:
        return Unit.DEPTH if self.depth_stride == ONE else Unit.ROWS if self.row_stride == ONE else Unit.NEITHER

    def multiply(self, scalars: Scalars | None = None) -> Multiply:
        return Multiply(scalars or self.scalars, self.unit)

    def few_columns(self, scalars: Scalars) -> Dot | Combine | None:
        """The matrix-vector routine that suits the strides."""
        if self.unit is Unit.DEPTH:
            return Dot(scalars)
        return Combine(scalars) if self.unit is Unit.ROWS else None


@dataclass(frozen=True)
class Factors:
    """For each batch: the sum over the depth of scalars[row, depth] * vectors[depth, column]."""

    batch: Var
    row: Var
    column: Var
    depth: Var
    scalars: Expr
    """Read in place, so it is a load once the schedule is finished."""
    vectors: Expr
    transposed: bool = False
    """The result is consecutive in memory along the rows."""


class Packed(NamedTuple):
    """A block of the vector operand, ready to be multiplied."""

    panels: Panels
    depth: Block
    columns: Block
    stragglers: Value
    """How many of the last columns also lie as rows, at `spare`."""
    spare: Pointer
    narrow: Value


def is_few(columns: Index) -> bool:
    """Whether they are known to suit the matrix-vector form."""
    return columns.constant is not None and columns.constant <= DOT_COLUMNS


@dataclass(frozen=True)
class Product(Kernel):
    """`Factors`, multiplied and stored through an epilogue."""

    batch: Var
    rows: Index
    columns: Index
    depth: Index
    matrix: Matrix
    packer: Packer
    epilogue: Epilogue
    scalars: Scalars

    @staticmethod
    def of(target: Target, factors: Factors, out: Load, value: Expr) -> Product:
        row, column, depth = factors.row, factors.column, factors.depth
        assert isinstance(factors.scalars, Load)
        matrix = Matrix.of(factors.scalars, row, depth)
        is_narrow = factors.transposed and is_few(column.extent)
        packer = Packer.of(factors.vectors, depth, column, along_depth=True if is_narrow else None)
        scalars, paired = matrix.scalars, None
        if scalars is Scalars.BF16 and target.has_bf16_dot and matrix.unit is Unit.DEPTH:
            is_even = all(index.exact_quotient(number(2)) for index in (depth.extent, matrix.row_stride))
            paired = packer.paired() if is_even else None
        if paired is not None:
            scalars = Scalars.BF16_PAIRS
        epilogue = Epilogue.of(out, value, row, column, transposed=factors.transposed)
        extents = row.extent, column.extent, depth.extent
        return Product(factors.batch, *extents, matrix, paired or packer.widened(), epilogue, scalars)

    @property
    def is_serial(self) -> bool:
        work = (self.batch.extent * self.rows * self.columns * self.depth).constant
        return work is not None and work < _SMALLEST_SHARED_WORK

    @property
    def scratch_bytes(self) -> Index:
        return number(4 * _SCRATCH_WORDS)

    @property
    def _few_columns(self) -> Dot | Combine | None:
        """The routine for calls with few columns, if there can be any."""
        if self.packer.along_depth and self.epilogue.transposed and (self.columns.constant or 0) <= DOT_COLUMNS:
            return self.matrix.few_columns(self.scalars)
        return None

    @property
    def _is_always_narrow(self) -> bool:
        return self._few_columns is not None and self.columns.constant is not None

    @property
    def _per_word(self) -> int:
        return 2 if self.scalars is Scalars.BF16_PAIRS else 1

    @property
    def _column_cost(self) -> int:
        """What a thread pays to pack a column, in rows multiplied. The more it is, the sooner threads split columns."""
        if self.packer.along_depth:
            return 32
        # Threads that split short rows of the result fight over its cache lines, which matters if it is the larger.
        rows, columns, depth = (extent.constant or 0 for extent in (self.rows, self.columns, self.depth))
        return 1 if rows > depth and 0 < columns < _SHORTEST_SPLIT_ROW else 8

    def _stragglers(self, target: Target) -> Stragglers | None:
        """The routine for a few columns past the last whole vector, if there can be any."""
        columns = self.columns.constant
        is_possible = columns is None or (
            columns > target.lanes and 0 < columns % target.lanes <= most_stragglers(target)
        )
        return Stragglers(self.scalars) if is_possible and self.matrix.unit is Unit.DEPTH else None

    def helpers(self, target: Target) -> Sequence[Routine]:
        wide = None if self._is_always_narrow else self.matrix.multiply(self.scalars)
        return [Transpose(), *filter(None, [wide, self._few_columns, self._stragglers(target)])]

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        fn, lanes = em.fn, em.fn.target.lanes
        rows, columns = em.index(self.rows), em.index(self.columns)
        blocking = self._choose_blocking(em, rows, columns)
        vectors = (columns - blocking.stragglers).ceil_div(lanes)
        (first, last), (top, bottom) = worker.share_grid(
            em.index(self.batch.extent) * vectors,
            rows,
            granule=lanes if self.epilogue.transposed else 2,
            column_cost=self._column_cost,
            row_cost=2,
            stragglers=blocking.stragglers,
        )
        with fn.when(top < bottom), even_blocks(first, last, vectors, blocking.vectors) as (batch, vector, taken):
            is_last = (vector + taken).eq(vectors)
            block = Block(vector * lanes, fn.select(is_last, columns - vector * lanes, taken * lanes))
            blocking_here = blocking._replace(stragglers=fn.select(is_last, blocking.stragglers, 0))
            with em.bind({self.batch: batch}), fn.blocks(top, bottom, blocking.rows) as row_block:
                self._emit_block(em, worker.scratch, Block(*row_block), block, blocking_here)

    def _choose_blocking(self, em: Emitter, rows: Value, columns: Value) -> _Blocking:
        fn, target = em.fn, em.fn.target
        depth, panel_columns = self.depth_words(em), target.tile_vectors * target.lanes
        narrow = (columns <= DOT_COLUMNS) & int(self._few_columns is not None)

        # A block of panels takes half of L2, and is as wide as it may be: each block reads all the scalars again.
        panel_words = fn.integer(min(target.l2_bytes // 8, _MOST_PANEL_WORDS))
        deepest = panel_words // columns.max(1).round_up(target.lanes).min(_MOST_BLOCK_COLUMNS)
        if self.packer.reads_rows:  # Few rows give little time to fetch the next block, so it had better be small.
            deepest = deepest.min(rows.max(_SHALLOWEST_BLOCK))
        deepest = fn.select(narrow, _NARROW_DEPTH, deepest)
        step = depth.ceil_div(depth.ceil_div(deepest).max(1)).max(1).round_up(self.packer.depth_granule)
        widest = ((panel_words // (step * panel_columns)).max(1) * panel_columns).min(_MOST_BLOCK_COLUMNS)

        most_rows = fn.select(narrow, _NARROW_ROWS, fn.select(depth > step, _MOST_PENDING_ROWS, rows))
        return _Blocking(narrow, depth, step, most_rows, widest // target.lanes, self.straggling(columns, step))

    def _emit_block(self, em: Emitter, scratch: Pointer, rows: Block, columns: Block, blocking: _Blocking) -> None:
        fn, lanes, narrow = em.fn, em.fn.target.lanes, blocking.narrow
        pitch = fn.select(narrow, _NARROW_ROWS + lanes, columns.length.round_up(lanes))
        with fn.loop(0, blocking.depth.max(1), blocking.step) as k:  # Even an empty sum has a result to store.
            depth = Block(k, (blocking.depth - k).min(blocking.step))
            is_last = k + blocking.step >= blocking.depth
            packed = self.pack(em, depth, columns, scratch, blocking.stragglers, scratch + _STRAGGLERS_AT, narrow)
            with fn.blocks(rows.start, rows.stop, fn.select(narrow, _NARROW_ROWS, CHUNK_ROWS)) as (row, height):
                chunk = Block(row, height)
                sums = scratch + _SUMS_AT + fn.select(blocking.depth > blocking.step, row - rows.start, 0) * pitch
                look_ahead = partial(self._look_ahead, em, rows, chunk, columns, depth, is_last)
                self.multiply(em, chunk, packed, sums, pitch, look_ahead)
                with fn.when(is_last):
                    self.epilogue.store(em, chunk, columns, sums, pitch, narrow)

    def depth_words(self, em: Emitter) -> Value:
        return em.index(self.depth) // self._per_word

    def straggling(self, columns: Value, depth: Value) -> Value:
        """How many columns past the last whole vector are better taken one by one."""
        fn, target = columns.fn, columns.fn.target
        spare = columns % target.lanes
        pays = (columns > target.lanes) & (spare <= most_stragglers(target)) & (depth >= _SHALLOWEST_STRAGGLERS)
        return fn.select(pays & int(self._stragglers(target) is not None), spare, 0)

    def pack(
        self, em: Emitter, depth: Block, columns: Block, out: Pointer, stragglers: Value, spare: Pointer, narrow: Value
    ) -> Packed:
        panels = Panels.of(out, columns.length, depth.length)
        self.packer.pack(em, depth, columns, panels, narrow)
        if self._stragglers(em.fn.target) is not None:
            panels.unpack(Block(columns.length - stragglers, stragglers), spare)
        return Packed(panels, depth, columns, stragglers, spare, narrow)

    def multiply(
        self, em: Emitter, chunk: Block, packed: Packed, sums: Pointer, pitch: Value, ahead: Callable[[], Lookahead]
    ) -> None:
        """The chunk's rows times the block, which adds to `sums` unless it is the first of the depth."""
        fn, (panels, depth, columns, stragglers, spare, narrow) = em.fn, packed
        strides = em.index(self.matrix.row_stride) // self._per_word, em.index(self.matrix.depth_stride)
        matrix = em.address(self.matrix.first).to(self.scalars.element)
        left = matrix + chunk.start * strides[0] + depth.start * strides[1], *strides, chunk.length
        tiled = columns.length - stragglers
        if self._few_columns is not None:
            with fn.when(narrow):
                right = panels.start, depth.length, columns.length, depth.length
                self._few_columns.call(fn, *left, *right, sums, pitch, depth.start)
        if not self._is_always_narrow:
            with fn.when(~narrow):
                wanted = ahead().arguments()
                right = panels.start, panels.pitch, tiled.ceil_div(fn.target.lanes), depth.length
                self.matrix.multiply(self.scalars).call(fn, *left, *right, sums, pitch, depth.start, *wanted)
        if routine := self._stragglers(fn.target):
            routine.call(fn, *left, spare, stragglers, depth.length, sums + tiled, pitch, depth.start)

    def _look_ahead(
        self, em: Emitter, rows: Block, chunk: Block, columns: Block, depth: Block, is_last: Value
    ) -> Lookahead:
        """What the chunk's epilogue will touch, and the chunk's share of the next block to be packed."""
        fn, ahead = em.fn, Lookahead(em.fn)
        with fn.when(is_last):
            self.epilogue.announce(em, ahead, chunk, columns)
        first, last = (depth.length * (row - rows.start) // rows.length for row in (chunk.start, chunk.stop))
        next_depth = Block(fn.select(is_last, 0, depth.stop) + first, last - first)
        next_columns = Block(fn.select(is_last, columns.stop, columns.start), columns.length)
        self.packer.announce(em, ahead, next_depth, next_columns)
        return ahead


class _Blocking(NamedTuple):
    narrow: Value
    """There are so few columns that the matrix-vector form is used."""
    depth: Value
    step: Value
    """Along the depth. Both count words."""
    rows: Value
    vectors: Value
    stragglers: Value
