"""Moves a product's operand into panels, and its result out of them. Both evaluate fused expressions on the way."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxlower.executors.native.codegen.evaluator import Evaluator, Span
from fxlower.executors.native.codegen.function import Integer, Pointer, Register
from fxlower.executors.native.codegen.isa import CACHE_LINE, MOST_LANES
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.expr.elements import Apply, Expr, Guard, Load, contiguity, literal, split_axis, substitute
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Lookup, Var, flatten, number, product, unflatten
from fxlower.executors.native.expr.terms import Rewriter, Term, find
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.tasks import Block
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.operands import PackedBlock, Rows, Unit
from fxlower.executors.native.micro.transpose import Squares, TransposeSquares
from fxlower.ir import DType

_STAGED_PITCH = tuning.STAGED_WORDS + MOST_LANES
_LINE_WORDS = CACHE_LINE // 4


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
    def transposed(self) -> Matrix:
        return Matrix(self.first, self.depth_stride, self.row_stride)

    @property
    def unit(self) -> Unit:
        return Unit.DEPTH if self.depth_stride == ONE else Unit.ROWS if self.row_stride == ONE else Unit.NEITHER

    def rows(self, ev: Evaluator, micro: Microkernel, rows: Block, word: Integer) -> Rows:
        """These rows, from one word of the depth on."""
        stride, depth_stride = ev.index(self.row_stride) // micro.depth, ev.index(self.depth_stride)
        start = ev.address(self.first).to(micro.broadcast_word) + rows.start * stride + depth_stride * word
        return Rows(start, stride, depth_stride, rows.length)

    @property
    def dtype(self) -> DType:
        return self.first.dtype


@dataclass(frozen=True)
class Staged:
    """An operand that is an expression, such as a weight to dequantise. A few rows at a time are evaluated in cache."""

    packer: Packer
    """Copies the rows, which to it are columns."""
    rows_ahead: int = tuning.ROWS_AHEAD
    """Which later row to fetch, if any."""
    unit = Unit.DEPTH

    @property
    def dtype(self) -> DType:
        return self.packer.value.dtype

    def stage(self, ev: Evaluator, micro: Microkernel, rows: Block, depth: Block, memory: Pointer) -> Rows:
        self.packer.copy_columns(ev, depth, rows, memory, depth.length, ahead=self.rows_ahead)
        return Rows(memory.to(micro.broadcast_word), depth.length, ev.fn.integer(1), rows.length)


@dataclass(frozen=True)
class Indirect:
    """A convolution's windows, read in place: the channels of each tap are a run in memory, or else padding."""

    row: Var
    taps: tuple[Var, ...]
    words: int
    """The words of a run."""
    first: Load
    is_inside: Expr

    @staticmethod
    def of(windows: Packer, micro: Microkernel) -> Indirect | None:
        (*taps, channel), value = windows.depth_axes, windows.value
        is_inside, load = (value.condition, value.then) if isinstance(value, Guard) else (literal(1, DType.BOOL), value)
        is_padded = not isinstance(value, Guard) or value.otherwise == literal(0, value.dtype)
        if not (isinstance(load, Load) and is_padded and load.offset.stride(channel) == ONE and taps):
            return None
        words, rest = divmod(channel.extent.constant or 0, micro.depth)
        if rest or words not in tuning.INDIRECT_RUN_WORDS or channel in is_inside.variables:
            return None
        return Indirect(windows.column_axes[0], tuple(taps), words, substitute(load, channel, ZERO), is_inside)

    def stage(self, ev: Evaluator, micro: Microkernel, rows: Block, depth: Block, memory: Pointer) -> Rows:
        """Lists the runs, after a run of zeros. The depth is whole runs."""
        fn, first, count = ev.fn, depth.start // self.words, depth.length // self.words
        zeros, entries = memory, memory.to("ptr") + (self.words + MOST_LANES) // 2
        with fn.loop(0, self.words, fn.isa.lanes) as word:
            (memory + word).store(fn.constant(0, "float", fn.isa.lanes))
        with (
            fn.loop(0, rows.length) as n,
            ev.bind({self.row: rows.start + n}),
            ev.nest(self.taps, first, first + count, [self.first.offset, self.is_inside]) as span,
            ev.steps(span) as tap,
        ):
            run = fn.choose(ev(self.is_inside), ev.address(self.first), zeros)
            (entries + (n * count + tap - first)).store(run.address)
        return Rows(entries.to(micro.broadcast_word), count, fn.integer(self.words), rows.length)


@dataclass(frozen=True)
class Panels:
    """Packed columns, laid out [panel][depth][pitch] in 32-bit words."""

    micro: Microkernel
    start: Pointer
    pitch: Register
    depth: Register
    """The depth that a panel has room for."""

    @staticmethod
    def of(micro: Microkernel, start: Pointer, columns: Register, depth: Register) -> Panels:
        return Panels(micro, start, columns.round_up(columns.fn.isa.lanes).min(micro.columns), depth)

    def after(self, depth: Register) -> Panels:
        return replace(self, start=self.start + depth * self.pitch)

    def column(self, column: Register) -> Pointer:
        """Where a column starts. Only a block of several panels needs the division, and then the pitch is full."""
        full = self.micro.columns
        return self.start + (column & -full) * self.depth + (column & full - 1)

    def block(self, vectors: Register, depth: Register) -> PackedBlock:
        return PackedBlock(self.start.to(self.micro.packed_word), self.pitch, self.depth, vectors, depth)

    def unpack(self, columns: Block, depth: Register, out: Pointer, pitch: Register) -> None:
        """Copy columns to rows."""
        with depth.fn.loop(0, columns.length) as n, depth.fn.loop(0, depth) as k:
            (out + n * pitch + k).store((self.column(columns.start + n) + k * self.pitch).load())


@dataclass(frozen=True)
class Packer:
    """An operand as an expression of depth and column, with the loops that read it fastest."""

    value: Expr
    depth_axes: tuple[Var, ...]
    column_axes: tuple[Var, ...]
    along_depth: bool
    """Vectors are read along the depth and then transposed."""

    @staticmethod
    def of(
        value: Expr, depth: Var, column: Var, *, along_depth: bool | None = None, whole_windows: bool = True
    ) -> Packer:
        """`whole_windows`: the caller will cut the depth only at multiples of `depth_granule`, whatever that is."""
        depth_axes, (by_depth,) = split_axis(depth, [value])
        column_axes, (by_column,) = split_axis(column, [value])
        if along_depth is None:
            run = depth_axes[-1].extent.constant
            along_depth = contiguity(by_depth, depth_axes[-1]) > contiguity(by_column, column_axes[-1]) and (
                run is None or run >= 8
            )
        if along_depth:
            return Packer(by_depth, depth_axes, (column,), along_depth=True)
        window = product(axis.extent for axis in depth_axes[1:]).constant
        if not whole_windows or window is None or window > tuning.LONGEST_PACKED_WINDOW:
            return Packer(by_column, (depth,), column_axes, along_depth=False)
        depth_axes, (value,) = split_axis(depth, [by_column])
        return Packer(value, depth_axes, column_axes, along_depth=False)

    def in_words(self, micro: Microkernel) -> Packer | None:
        """The packer for a microkernel's panels, whose words may hold neighbours along the depth, if there is one."""
        value = self.value.cast(micro.packed)
        if self.along_depth or micro.depth == 1:
            return replace(self, value=value)
        outer, *taps = self.depth_axes
        count = outer.extent.exact_quotient(number(micro.depth))
        if count is None:
            return None
        # A word may straddle windows, so one step of the outer axis now covers several of them.
        axes = Var("word", count), *taps
        words = flatten(tuple(axis.index for axis in axes), tuple(axis.extent for axis in axes))
        parts = []
        for part in range(micro.depth):
            point = unflatten(words * micro.depth + part, tuple(axis.extent for axis in self.depth_axes))
            parts.append(Rewriter(dict[Term, Term](zip(self.depth_axes, point, strict=True)).get)(value))
        return Packer(Apply("word", DType.I32, parts), axes, self.column_axes, along_depth=False)

    @property
    def depth_granule(self) -> int:
        """Blocks of the depth, in words, must start at multiples of this."""
        return MOST_LANES if self.along_depth else product(axis.extent for axis in self.depth_axes[1:]).constant or 1

    def pack(self, ev: Evaluator, depth: Block, columns: Block, panels: Panels) -> None:
        """The depth counts words. A panel must have room for it to be rounded up to `depth_granule`."""
        if self.along_depth:
            self._pack_transposed(ev, depth, columns, panels)
            return
        fn, lanes = ev.fn, ev.fn.isa.lanes
        # Spare lanes are computed and dropped, but stale bits in them could be denormals, which are slow.
        with fn.when((columns.length % lanes).ne(0)), fn.loop(0, depth.length) as k:
            (panels.column(columns.length & -lanes) + k * panels.pitch).store(fn.constant(0, "float", lanes))
        if self.reads_rows:
            self._pack_rows(ev, depth, columns, panels)
        else:
            self._pack_windows(ev, depth, columns, panels)

    @property
    def reads_rows(self) -> bool:
        return not self.along_depth and len(self.depth_axes) == len(self.column_axes) == 1

    def announce(self, ev: Evaluator, ahead: Lookahead, depth: Block, columns: Block) -> None:
        """List what packing a block will read."""
        if self.reads_rows:
            _announce(ev, ahead, [self.value], self.depth_axes[0], depth, self.column_axes[0], columns)

    def announce_columns(self, ev: Evaluator, ahead: Lookahead, depth: Block, columns: Block) -> None:
        """`announce`, for an operand that is read along the depth."""
        if len(self.depth_axes) == 1:
            _announce(ev, ahead, [self.value], self.column_axes[0], columns, self.depth_axes[0], depth)

    def _element(self, ev: Evaluator) -> Register:
        value = ev(self.value)
        return value.bitcast("float") if value.element == "i32" else value

    def _pack_rows(self, ev: Evaluator, depth: Block, columns: Block, panels: Panels) -> None:
        """Row by row, which is the order of memory. No product comes before a kernel's first block to fetch it."""
        fn, (row,), (column,) = ev.fn, self.depth_axes, self.column_axes
        whole = columns.length & -_LINE_WORDS

        def copy(out: Pointer) -> None:
            ev.write(out, self._element(ev))
            ev.prefetch_later(self.value, row, tuning.ROWS_AHEAD)

        with ev.nest([row], depth.start, depth.stop, [self.value]) as rows, ev.steps(rows, [self.value]) as k:
            from_row = replace(panels, start=panels.start + (k - depth.start) * panels.pitch)
            with fn.loop(0, whole, _LINE_WORDS) as first, ev.vector(column, columns.start + first, None, _LINE_WORDS):
                copy(from_row.column(first))
            with ev.vectors(Span(column, columns.start + whole, columns.stop, -columns.start)) as first:
                copy(from_row.column(first))

    def _pack_windows(self, ev: Evaluator, depth: Block, columns: Block, panels: Panels) -> None:
        """With the channels innermost, so that the masks for a convolution's padding are made once for all."""
        fn, window = ev.fn, self.depth_granule
        channel, *taps = self.depth_axes
        with (
            fn.blocks(0, columns.length, panels.pitch) as (first, width),
            ev.nest(self.column_axes, columns.start + first, columns.start + first + width, [self.value]) as span,
            ev.vectors(span, aligned=True) as column,
            ev.nest(taps or [Var("tap", ONE)], 0, window, []) as tap_span,
            ev.steps(tap_span) as tap,
            ev.nest([channel], depth.start // window, depth.stop // window, [self.value]) as channels,
            ev.steps(channels) as step,
        ):
            place = panels.column(first) + (column - columns.start - first) + (tap - depth.start) * panels.pitch
            ev.write(place + step * (panels.pitch * window), self._element(ev))
            for row in self.column_axes[-2:-1]:
                ev.prefetch_later(self.value, row, tuning.IMAGE_ROWS_AHEAD)

    def copy_columns(
        self, ev: Evaluator, depth: Block, columns: Block, out: Pointer, pitch: Integer, ahead: int = 0
    ) -> None:
        """Copies each column as a row of words, for an operand that is read along the depth.

        It can fetch a later column.
        """
        per_word = 4 // self.value.dtype.itemsize
        with (
            ev.fn.loop(0, columns.length) as n,
            ev.bind({self.column_axes[0]: columns.start + n}),
            ev.nest(self.depth_axes, depth.start * per_word, depth.stop * per_word, [self.value]) as span,
            ev.vectors(span) as position,
        ):
            value = ev(self.value)
            ev.write((out + n * pitch).to(value.element) + (position - depth.start * per_word), value)
            if ahead:
                ev.prefetch_later(self.value, self.column_axes[0], ahead)

    def _pack_transposed(self, ev: Evaluator, depth: Block, columns: Block, panels: Panels) -> None:
        fn, lanes = ev.fn, ev.fn.isa.lanes
        staged = fn.allocate("float", lanes * _STAGED_PITCH)
        with (
            fn.blocks(0, columns.length, lanes) as (first, width),
            fn.blocks(0, depth.length, tuning.STAGED_WORDS) as (k, words),
        ):
            self.copy_columns(
                ev, Block(depth.start + k, words), Block(columns.start + first, width), staged, _STAGED_PITCH
            )
            with fn.loop(width, lanes) as n, fn.loop(0, words, lanes) as position:
                (staged + n * _STAGED_PITCH + position).store(fn.constant(0, "float", lanes))
            out = Squares(panels.column(first) + k * panels.pitch, panels.pitch, panels.pitch * lanes)
            TransposeSquares().call(fn, Squares(staged, _STAGED_PITCH, lanes), out, words.ceil_div(lanes))


@dataclass(frozen=True)
class Epilogue:
    """Stores an expression of a product's result."""

    out: Load
    value: Expr
    line: Var
    axes: tuple[Var, ...]
    """The loops along a line of the output, where it is consecutive in memory."""
    transposed: bool
    """The lines are the product's columns."""
    aligned: bool = True
    """Lines are cut only at whole vectors."""

    @staticmethod
    def of(out: Load, value: Expr, row: Var, column: Var, *, transposed: bool) -> Epilogue:
        line, along = (column, row) if transposed else (row, column)
        axes, (out, value) = split_axis(along, [out, value])
        return Epilogue(out, value, line, axes, transposed)

    def store(self, ev: Evaluator, rows: Block, columns: Block, sums: Pointer, pitch: Register) -> None:
        """`sums` is [row][pitch], for at most CHUNK_ROWS rows, and can be read in whole squares."""
        if not self.transposed:
            self.store_lines(ev, rows, columns, sums, pitch)
            return
        fn, lanes = ev.fn, ev.fn.isa.lanes
        staged = fn.allocate("float", lanes * tuning.CHUNK_ROWS)
        with fn.blocks(0, columns.length, lanes) as (first, width):
            source, out = Squares(sums + first, pitch, pitch * lanes), Squares(staged, tuning.CHUNK_ROWS, lanes)
            TransposeSquares().call(fn, source, out, rows.length.ceil_div(lanes))
            self.store_lines(ev, Block(columns.start + first, width), rows, staged, tuning.CHUNK_ROWS)

    def announce(self, ev: Evaluator, ahead: Lookahead, rows: Block, columns: Block) -> None:
        """List what storing a chunk will read and write."""
        if len(self.axes) == 1:
            lines, along = (columns, rows) if self.transposed else (rows, columns)
            _announce(ev, ahead, [self.value, self.out], self.line, lines, self.axes[0], along)

    def store_lines(self, ev: Evaluator, lines: Block, along: Block, sums: Pointer, pitch: Integer) -> None:
        terms = [self.out.offset, self.value]
        with (
            ev.fn.loop(0, lines.length) as n,
            ev.bind({self.line: lines.start + n}),
            ev.nest(self.axes, along.start, along.stop, terms) as span,
            ev.vectors(span, aligned=self.aligned) as position,
        ):
            ev.finish(self.out, self.value, (sums + n * pitch + (position - along.start)).load(ev.fn.isa.lanes))


def _announce(
    ev: Evaluator, ahead: Lookahead, terms: list[Expr], line: Var, lines: Block, axis: Var, along: Block
) -> None:
    loads = [load for load in find(Load, terms) if line in load.variables and load.offset.stride(axis) == ONE]
    loads = [load for load in loads if not find(Lookup, [load])]
    for load in loads:
        stride, size = load.offset.stride(line), along.length * load.dtype.itemsize
        step = ev.fn.integer(1)
        if stride is not None and not stride.variables:  # Lines that follow each other are one run.
            step = ev.fn.select(ev.index(stride).eq(along.length), lines.length, 1)
        with ev.fn.loop(lines.start, lines.stop, step) as position, ev.bind({line: position, axis: along.start}):
            ahead.add(ev.address(load), size * step)
