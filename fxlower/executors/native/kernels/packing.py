"""Moves a product's operand into panels, and its result out of them. Both evaluate fused expressions on the way."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxlower.executors.native.codegen.evaluator import Emitter, Span
from fxlower.executors.native.codegen.function import Integer, Pointer, Value
from fxlower.executors.native.codegen.lookahead import CACHE_LINE, Lookahead
from fxlower.executors.native.expr.elements import SCRATCH, Apply, Expr, Load, contiguity, split_axis, substitute
from fxlower.executors.native.expr.index import ONE, Lookup, Var, flatten, number, product, unflatten
from fxlower.executors.native.expr.terms import Rewriter, Term, find
from fxlower.executors.native.micro.gemm import CHUNK_ROWS, Transpose
from fxlower.ir import DType

_STAGED_WORDS = 256
_STAGED_PITCH = _STAGED_WORDS + 16
_LONGEST_WINDOW = 512
_LINE_WORDS = CACHE_LINE // 4
_ROWS_AHEAD = 8
_IMAGE_ROWS_AHEAD = 2


@dataclass(frozen=True)
class Block:
    """A range of an axis."""

    start: Value
    length: Value

    @property
    def stop(self) -> Value:
        return self.start + self.length

    def after(self, skipped: Integer) -> Block:
        return Block(self.start + skipped, self.length - skipped)


@dataclass(frozen=True)
class Panels:
    """Packed columns, laid out [panel][depth][pitch] in 32-bit words."""

    start: Pointer
    pitch: Value
    depth: Value

    @staticmethod
    def of(start: Pointer, columns: Value, depth: Value) -> Panels:
        target = columns.fn.target
        return Panels(start, columns.round_up(target.lanes).min(target.tile_vectors * target.lanes), depth)

    def column(self, column: Value) -> Pointer:
        """Where a column starts. Only a block of several panels needs the division, and then the pitch is full."""
        target = column.fn.target
        full = target.lanes * target.tile_vectors
        return self.start + (column & -full) * self.depth + (column & full - 1)

    def unpack(self, columns: Block, out: Pointer) -> None:
        """Copy columns to rows of `depth` words."""
        fn = self.depth.fn
        with fn.loop(0, columns.length) as n, fn.loop(0, self.depth) as k:
            (out + n * self.depth + k).store((self.column(columns.start + n) + k * self.pitch).load())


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
        if not whole_windows or window is None or window > _LONGEST_WINDOW:
            return Packer(by_column, (depth,), column_axes, along_depth=False)
        depth_axes, (value,) = split_axis(depth, [by_column])
        return Packer(value, depth_axes, column_axes, along_depth=False)

    def paired(self) -> Packer | None:
        """For bf16, the packer whose words each hold two neighbours along the depth, if there is one."""
        if self.along_depth:
            return self
        outer, *taps = self.depth_axes
        count = outer.extent.exact_quotient(number(2))
        if count is None:
            return None
        # A pair may straddle two windows, so one step of the outer axis now covers two of them.
        axes = Var("pair", count), *taps
        words = flatten(tuple(axis.index for axis in axes), tuple(axis.extent for axis in axes))
        halves = []
        for half in (0, 1):
            point = unflatten(words * 2 + half, tuple(axis.extent for axis in self.depth_axes))
            halves.append(Rewriter(dict[Term, Term](zip(self.depth_axes, point, strict=True)).get)(self.value))
        return Packer(Apply("pair", DType.I32, halves), axes, self.column_axes, along_depth=False)

    def widened(self) -> Packer:
        return Packer(self.value.widened(), self.depth_axes, self.column_axes, self.along_depth)

    @property
    def depth_granule(self) -> int:
        """Blocks of the depth, in words, must start at multiples of this."""
        return 16 if self.along_depth else product(axis.extent for axis in self.depth_axes[1:]).constant or 1

    def pack(self, em: Emitter, depth: Block, columns: Block, panels: Panels, narrow: Value | None = None) -> None:
        """If `narrow`, the few columns are left as rows of `panels.depth` words. The depth counts words."""
        if self.along_depth:
            self._pack_transposed(em, depth, columns, panels, em.fn.constant(0, "i1") if narrow is None else narrow)
            return
        fn, lanes = em.fn, em.fn.target.lanes
        # Spare lanes are computed and dropped, but stale bits in them could be denormals, which are slow.
        with fn.when((columns.length % lanes).ne(0)), fn.loop(0, depth.length) as k:
            (panels.column(columns.length & -lanes) + k * panels.pitch).store(fn.constant(0, "float", lanes))
        if self.reads_rows:
            self._pack_rows(em, depth, columns, panels)
        else:
            self._pack_windows(em, depth, columns, panels)

    @property
    def reads_rows(self) -> bool:
        return not self.along_depth and len(self.depth_axes) == len(self.column_axes) == 1

    def announce(self, em: Emitter, ahead: Lookahead, depth: Block, columns: Block) -> None:
        """List what packing a block will read."""
        if self.reads_rows:
            _announce(em, ahead, [self.value], self.depth_axes[0], depth, self.column_axes[0], columns)

    def announce_columns(self, em: Emitter, ahead: Lookahead, depth: Block, columns: Block) -> None:
        """`announce`, for an operand that is read along the depth."""
        if len(self.depth_axes) == 1:
            _announce(em, ahead, [self.value], self.column_axes[0], columns, self.depth_axes[0], depth)

    def _element(self, em: Emitter) -> Value:
        value = em(self.value)
        return value.bitcast("float") if value.element == "i32" else value

    def _pack_rows(self, em: Emitter, depth: Block, columns: Block, panels: Panels) -> None:
        """Row by row, which is the order of memory. No product comes before a kernel's first block to fetch it."""
        fn, (row,), (column,) = em.fn, self.depth_axes, self.column_axes
        whole = columns.length & -_LINE_WORDS

        def copy(out: Pointer) -> None:
            em.write(out, self._element(em))
            em.prefetch(substitute(self.value, row, row.index + _ROWS_AHEAD))

        with em.nest([row], depth.start, depth.stop, [self.value]) as rows, em.steps(rows, [self.value]) as k:
            from_row = replace(panels, start=panels.start + (k - depth.start) * panels.pitch)
            with fn.loop(0, whole, _LINE_WORDS) as first, em.vector(column, columns.start + first, None, _LINE_WORDS):
                copy(from_row.column(first))
            with em.vectors(Span(column, columns.start + whole, columns.stop, -columns.start)) as first:
                copy(from_row.column(first))

    def _pack_windows(self, em: Emitter, depth: Block, columns: Block, panels: Panels) -> None:
        """With the channels innermost, so that the masks for a convolution's padding are made once for all."""
        fn, window = em.fn, self.depth_granule
        channel, *taps = self.depth_axes
        with (
            fn.blocks(0, columns.length, panels.pitch) as (first, width),
            em.nest(self.column_axes, columns.start + first, columns.start + first + width, [self.value]) as span,
            em.vectors(span, aligned=True) as column,
            em.nest(taps or [Var("tap", ONE)], 0, window, []) as tap_span,
            em.steps(tap_span) as tap,
            em.nest([channel], depth.start // window, depth.stop // window, [self.value]) as channels,
            em.steps(channels) as step,
        ):
            place = panels.column(first) + (column - columns.start - first) + (tap - depth.start) * panels.pitch
            em.write(place + step * (panels.pitch * window), self._element(em))
            for row in self.column_axes[-2:-1]:
                em.prefetch(substitute(self.value, row, row.index + _IMAGE_ROWS_AHEAD))

    def _pack_transposed(self, em: Emitter, depth: Block, columns: Block, panels: Panels, narrow: Value) -> None:
        fn, lanes = em.fn, em.fn.target.lanes
        per_word = 4 // self.value.dtype.itemsize
        staged = fn.allocate("float", lanes * _STAGED_PITCH)
        with (
            fn.blocks(0, columns.length, lanes) as (first, width),
            fn.blocks(0, depth.length, _STAGED_WORDS) as (k, words),
        ):
            begin = (depth.start + k) * per_word
            with fn.loop(0, width) as n, em.bind({self.column_axes[0]: columns.start + first + n}):
                row = _choose(narrow, panels.start + n * panels.depth + k, staged + n * _STAGED_PITCH)
                with (
                    em.nest(self.depth_axes, begin, begin + words * per_word, [self.value]) as span,
                    em.vectors(span) as position,
                ):
                    value = em(self.value)
                    em.write(row.to(value.element) + (position - begin), value)
            with fn.when(~narrow):
                with fn.loop(width, lanes) as n, fn.loop(0, words, lanes) as position:
                    (staged + n * _STAGED_PITCH + position).store(fn.constant(0, "float", lanes))
                out, squares = panels.column(first) + k * panels.pitch, words.ceil_div(lanes)
                Transpose().call(fn, staged, _STAGED_PITCH, out, panels.pitch, squares, lanes, panels.pitch * lanes)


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

    def store(
        self, em: Emitter, rows: Block, columns: Block, sums: Pointer, pitch: Value, narrow: Value | None = None
    ) -> None:
        """`sums` is [row][pitch], for at most CHUNK_ROWS rows; if `narrow` it is [column][pitch], for any number."""
        if not self.transposed:
            self._store_lines(em, rows, columns, sums, pitch)
            return
        fn, lanes = em.fn, em.fn.target.lanes
        narrow = fn.constant(0, "i1") if narrow is None else narrow
        staged = fn.allocate("float", lanes * CHUNK_ROWS)
        with fn.blocks(0, columns.length, lanes) as (first, width):
            with fn.when(~narrow):
                squares = rows.length.ceil_div(lanes)
                Transpose().call(fn, sums + first, pitch, staged, CHUNK_ROWS, squares, pitch * lanes, lanes)
            lines = Block(columns.start + first, width)
            self._store_lines(em, lines, rows, _choose(narrow, sums, staged), fn.select(narrow, pitch, CHUNK_ROWS))

    def announce(self, em: Emitter, ahead: Lookahead, rows: Block, columns: Block) -> None:
        """List what storing a chunk will read and write."""
        if len(self.axes) == 1:
            lines, along = (columns, rows) if self.transposed else (rows, columns)
            _announce(em, ahead, [self.value, self.out], self.line, lines, self.axes[0], along)

    def _store_lines(self, em: Emitter, lines: Block, along: Block, sums: Pointer, pitch: Integer) -> None:
        terms = [self.out.offset, self.value]
        with (
            em.fn.loop(0, lines.length) as n,
            em.bind({self.line: lines.start + n}),
            em.nest(self.axes, along.start, along.stop, terms) as span,
            em.vectors(span, aligned=self.aligned) as position,
        ):
            em.finish(self.out, self.value, (sums + n * pitch + (position - along.start)).load(em.fn.target.lanes))


def _announce(
    em: Emitter, ahead: Lookahead, terms: list[Expr], line: Var, lines: Block, axis: Var, along: Block
) -> None:
    loads = [load for load in find(Load, terms) if line in load.variables and load.offset.stride(axis) == ONE]
    loads = [load for load in loads if load.buffer != SCRATCH and not find(Lookup, [load])]
    for load in loads:
        stride, size = load.offset.stride(line), along.length * load.dtype.itemsize
        step = em.fn.integer(1)
        if stride is not None and not stride.variables:  # Lines that follow each other are one run.
            step = em.fn.select(em.index(stride).eq(along.length), lines.length, 1)
        with em.fn.loop(lines.start, lines.stop, step) as position, em.bind({line: position, axis: along.start}):
            ahead.add(em.address(load), size * step)


def _choose(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    return Pointer(condition.fn.select(condition, if_true.address, if_false.address), if_true.element)
