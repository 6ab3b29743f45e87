"""The register-level routines that every matmul, convolution and attention kernel shares.

A product has two operands. The *scalars* are read where they lie, with any strides, and broadcast one at a time: this
is why weights need no packing. The *vectors* are packed into panels, laid out [panel][depth][pitch].
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from fxlower.executors.native.codegen.function import BITS, Function, Pointer, Value, Variable
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.codegen.target import Target

TILE_ROWS = 6
CHUNK_ROWS = 48
"""Rows of a result that are finished at a time: whole tiles and whole vectors, and few enough to stay in L1."""
DOT_ROWS = 4
DOT_COLUMNS = 4
_PACE_BITS = 16
_AVX512_ROUNDS = {1: 8, 2: 4, 3: 2, 4: 2}
"""Steps of a tile of each width for one round of prefetches."""
_AVX2_ROUND = 16
_AVX2_STRIDED_ROUND = 4
"""A stride that is not known takes a register for each step."""
_DOT_LOOKAHEAD_BYTES = 16384
_HEIGHTS = (2, 4, TILE_ROWS)
_COMBINED = 4
_GROUP = 4
"""Lanes within which a shuffle is cheapest."""


class Scalars(Enum):
    """How the scalar operand is stored. Panels hold f32, except that pairs meet pairs."""

    F32 = "float"
    F16 = "half"
    BF16 = "i16"
    BF16_PAIRS = "i32"  # Two neighbours along the depth, for the processor's bf16 dot product.

    @property
    def element(self) -> str:
        return self.value

    def widen(self, x: Value) -> Value:
        if self is Scalars.F16:
            return x.convert("fpext", "float")
        if self is Scalars.BF16:
            return (x.convert("zext", "i32") << 16).bitcast("float")
        return x

    def multiply_add(self, scalars: Value, vector: Value, total: Value) -> Value:
        if self is not Scalars.BF16_PAIRS:
            return scalars.fma(vector, total)
        fn, pairs = total.fn, f"<{2 * total.lanes} x bfloat>"
        halves = [fn.define(f"bitcast {x} to {pairs}", "bfloat", 2 * total.lanes) for x in (vector, scalars)]
        return fn.call("llvm.x86.avx512bf16.dpbf16ps.512", "float", [total, *halves], total.lanes)


class Unit(Enum):
    """Which stride of the scalar operand is known to be 1. Knowing frees registers."""

    DEPTH = auto()
    ROWS = auto()
    NEITHER = auto()


@dataclass(frozen=True)
class Multiply(Routine):
    """out[row, column] (+)= sum over k of scalars[row, k] * panels[k, column], for whole vectors of columns."""

    scalars: Scalars
    unit: Unit

    def helpers(self, target: Target) -> Sequence[Tile]:
        widths = range(1, target.tile_vectors + 1)
        return [Tile(self.scalars, self.unit, height, width) for height in _HEIGHTS for width in widths]

    def emit(self, fn: Function) -> None:
        scalars = fn.pointer_parameter(self.scalars.element)
        row_stride, depth_stride, rows = (fn.integer_parameter() for _ in range(3))
        panels = fn.pointer_parameter("float")
        pitch, vectors, depth = (fn.integer_parameter() for _ in range(3))
        out = fn.pointer_parameter("float")
        out_pitch, accumulate = fn.integer_parameter(), fn.integer_parameter()
        wanted, wanted_count = fn.pointer_parameter("ptr"), fn.integer_parameter()

        widest, panel_columns = fn.target.tile_vectors, fn.target.tile_vectors * fn.target.lanes
        whole_panels, all_panels = vectors // widest, vectors.ceil_div(widest)
        # The wanted lines are spread evenly over the steps of the tiles, and the next rows over the panels.
        steps = rows.ceil_div(TILE_ROWS) * all_panels * depth
        pace = ((wanted_count << _PACE_BITS) // steps.max(1)).min(1 << _PACE_BITS)
        share = fn.integer(TILE_ROWS).ceil_div(all_panels.max(1))
        fetched = Variable(fn.integer(0))
        with fn.advance(0, rows) as position:
            row, remaining = position.get(), rows - position.get()
            # Two tiles of four rows beat six and two, since two rows have too few sums to hide their latency.
            height = fn.select(remaining.round_up(2).eq(TILE_ROWS + 2), 4, remaining.min(TILE_ROWS))
            matrix = scalars + row * row_stride, row_stride, depth_stride, height
            for tile in reversed(self.helpers(fn.target)):
                first, last = (fn.integer(0), whole_panels) if tile.width == widest else (whole_panels, all_panels)
                fits = height.round_up(2).eq(tile.height) & (vectors - first * widest).min(widest).eq(tile.width)
                with fn.when(fits), fn.loop(first, last) as n:
                    panel = panels + n * panel_columns * depth, pitch, depth
                    sums = out + row * out_pitch + n * panel_columns, out_pitch, accumulate
                    upcoming = scalars + (row + TILE_ROWS + n * share) * row_stride, share.min(TILE_ROWS - n * share)
                    tile.call(fn, *matrix, *panel, *sums, wanted, fetched.get(), pace, *upcoming)
                    fetched.set(fetched.get() + depth * pace)
            position.set(row + height)


@dataclass(frozen=True)
class Tile(Routine):
    """A part of `Multiply` that is held in registers. It takes `height` rows, or one fewer and does the last twice."""

    scalars: Scalars
    unit: Unit
    height: int
    width: int

    def emit(self, fn: Function) -> None:
        scalars = fn.pointer_parameter(self.scalars.element)
        row_stride, depth_stride, rows = (fn.integer_parameter() for _ in range(3))
        panel, pitch, depth = fn.pointer_parameter("float"), fn.integer_parameter(), fn.integer_parameter()
        out, out_pitch, accumulate = fn.pointer_parameter("float"), fn.integer_parameter(), fn.integer_parameter()
        wanted, fetched, pace = fn.pointer_parameter("ptr"), fn.integer_parameter(), fn.integer_parameter()
        share, shared_rows = fn.pointer_parameter(self.scalars.element), fn.integer_parameter()

        lanes = fn.target.lanes
        depth_stride = fn.integer(1) if self.unit is Unit.DEPTH else depth_stride
        row_stride = fn.integer(1) if self.unit is Unit.ROWS else row_stride
        pitch = fn.integer(self.width * lanes) if self.width == fn.target.tile_vectors else pitch
        row_numbers = [*map(fn.integer, range(self.height - 1)), rows - 1]
        starts = [scalars + row * row_stride for row in row_numbers]
        totals = [[Variable(fn.constant(0, "float", lanes)) for _ in range(self.width)] for _ in starts]

        def steps(k: Value, count: int) -> None:
            right, lefts = panel + k * pitch, [start + k * depth_stride for start in starts]
            for step in range(count):
                vectors = [(right + pitch * step + n * lanes).load(lanes) for n in range(self.width)]
                for left, row_totals in zip(lefts, totals, strict=True):
                    scalar = self.scalars.widen((left + depth_stride * step).load().splat(lanes))
                    for vector, total in zip(vectors, row_totals, strict=True):
                        total.set(self.scalars.multiply_add(scalar, vector, total.get()).pinned())

        avx2_round = _AVX2_ROUND if self.unit is Unit.DEPTH else _AVX2_STRIDED_ROUND
        unrolled = _AVX512_ROUNDS[self.width] if fn.target.has_avx512 else avx2_round
        whole = depth & -unrolled
        with fn.loop(0, whole, unrolled) as k:
            # The next rows stream in behind the arithmetic.
            if self.unit is Unit.DEPTH and fn.target.has_avx512:
                for n in range(unrolled // 2):
                    (scalars + ((k >> 1 & 7) + (TILE_ROWS + n)) * row_stride + k).prefetch(locality=2)
            elif self.unit is Unit.DEPTH:  # If each narrow tile fetched every row, they would evict the rows in use.
                with fn.loop(0, shared_rows) as row:
                    (share + row * row_stride + k).prefetch(locality=2)
            entry = wanted + (fetched + k * pace >> _PACE_BITS)
            for n in range(2):
                Pointer((entry + n).load(), "i8").prefetch(locality=2)
            steps(k, unrolled)
        with fn.loop(whole, depth) as k:
            steps(k, 1)

        places = [out + row * out_pitch + n * lanes for row in row_numbers for n in range(self.width)]
        cells = list(zip(places, itertools.chain(*totals), strict=True))
        with fn.when(accumulate.ne(0)):
            for place, total in cells:
                total.set(total.get() + place.load(lanes))
        for place, total in cells:
            place.store(total.get())


@dataclass(frozen=True)
class Dot(Routine):
    """out[column, row] (+)= the dot product of scalars[row] and vectors[column], for a few columns.

    This is the matrix-vector form. It is bound by memory, and reads each weight once and in order.
    """

    scalars: Scalars

    def emit(self, fn: Function) -> None:
        scalars = fn.pointer_parameter(self.scalars.element)
        row_stride, _, rows = (fn.integer_parameter() for _ in range(3))
        vectors = fn.pointer_parameter("float")
        pitch, columns, depth = (fn.integer_parameter() for _ in range(3))
        out = fn.pointer_parameter("float")
        out_pitch, accumulate = fn.integer_parameter(), fn.integer_parameter()

        lanes = fn.target.lanes
        row_bytes = depth * (BITS[self.scalars.element] // 8)
        ahead = fn.integer(_DOT_LOOKAHEAD_BYTES).ceil_div(row_bytes.max(1)).round_up(DOT_ROWS) * row_stride
        # Memory is fastest in plain ascending order, so rows that follow each other are fetched as one stream.
        is_dense = row_stride.eq(depth)
        speed, spacing = fn.select(is_dense, DOT_ROWS, 1), fn.select(is_dense, lanes, row_stride)
        whole = depth // lanes * lanes
        for width in range(1, DOT_COLUMNS + 1):
            with fn.when(columns.eq(width)), fn.blocks(0, rows, DOT_ROWS) as (row, height):
                starts = [scalars + (row + height.min(n + 1) - 1) * row_stride for n in range(DOT_ROWS)]
                totals = [[Variable(fn.constant(0, "float", lanes)) for _ in starts] for _ in range(width)]
                with fn.loop(0, whole, lanes) as k:
                    for n in range(DOT_ROWS):
                        (starts[0] + ahead + k * speed + spacing * n).prefetch(locality=2)
                    self._step([start + k for start in starts], vectors + k, pitch, totals, None)
                with fn.when(whole < depth):
                    mask = fn.first_lanes(depth - whole)
                    self._step([start + whole for start in starts], vectors + whole, pitch, totals, mask)
                for column, column_totals in enumerate(totals):
                    place = out + out_pitch * column + row
                    sums = _sum_each([total.get() for total in column_totals])
                    place.store(sums + fn.select(accumulate.ne(0), place.load(DOT_ROWS), 0))

    def _step(
        self, rows: list[Pointer], vectors: Pointer, pitch: Value, totals: list[list[Variable]], mask: Value | None
    ) -> None:
        lanes = pitch.fn.target.lanes
        weights = [self.scalars.widen(row.load(lanes, mask)) for row in rows]
        for column, column_totals in enumerate(totals):
            vector = (vectors + pitch * column).load(lanes, mask)
            for weight, total in zip(weights, column_totals, strict=True):
                total.set(self.scalars.multiply_add(weight, vector, total.get()))


@dataclass(frozen=True)
class Combine(Routine):
    """`Dot` for scalars that are consecutive along the rows: it adds up their columns, each times a weight."""

    scalars: Scalars

    def emit(self, fn: Function) -> None:
        scalars = fn.pointer_parameter(self.scalars.element)
        _, depth_stride, rows = (fn.integer_parameter() for _ in range(3))
        vectors = fn.pointer_parameter("float")
        pitch, columns, depth = (fn.integer_parameter() for _ in range(3))
        out = fn.pointer_parameter("float")
        out_pitch, accumulate = fn.integer_parameter(), fn.integer_parameter()

        lanes = fn.target.lanes
        with fn.when(accumulate.eq(0)), fn.loop(0, columns) as column, fn.loop(0, rows, lanes) as row:
            (out + column * out_pitch + row).store(fn.constant(0, "float", lanes))
        whole = depth // _COMBINED * _COMBINED
        for start, stop, step in ((0, whole, _COMBINED), (whole, depth, 1)):
            with fn.loop(start, stop, step) as k, fn.loop(0, columns) as column:
                weights = [(vectors + column * pitch + k + n).load().splat(lanes) for n in range(step)]
                with fn.loop(0, rows, lanes) as row:
                    place, mask = out + column * out_pitch + row, fn.first_lanes(rows - row)
                    total = place.load(lanes)
                    for n, weight in enumerate(weights):
                        source = scalars + (k + n) * depth_stride + row
                        (source + depth_stride * _COMBINED).prefetch()
                        total = weight.fma(self.scalars.widen(source.load(lanes, mask)), total)
                    place.store(total)


def most_stragglers(target: Target) -> int:
    return target.lanes * 3 // 8


@dataclass(frozen=True)
class Stragglers(Routine):
    """`Multiply` for a chunk's last few columns, which would waste most of a vector. They are given as rows."""

    scalars: Scalars

    def helpers(self, target: Target) -> Sequence[Routine]:
        return [Dot(self.scalars)]

    def emit(self, fn: Function) -> None:
        scalars = fn.pointer_parameter(self.scalars.element)
        row_stride, depth_stride, rows = (fn.integer_parameter() for _ in range(3))
        vectors, columns, depth = fn.pointer_parameter("float"), fn.integer_parameter(), fn.integer_parameter()
        out, out_pitch, accumulate = fn.pointer_parameter("float"), fn.integer_parameter(), fn.integer_parameter()

        sums = fn.allocate("float", DOT_COLUMNS * CHUNK_ROWS)
        with fn.blocks(0, columns, columns.ceil_div(columns.ceil_div(DOT_COLUMNS).max(1))) as (first, width):
            right = vectors + first * depth, depth, width, depth
            Dot(self.scalars).call(fn, scalars, row_stride, depth_stride, rows, *right, sums, CHUNK_ROWS, 0)
            with fn.loop(0, width) as column, fn.loop(0, rows) as row:
                place = out + row * out_pitch + first + column
                place.store((sums + column * CHUNK_ROWS + row).load() + fn.select(accumulate.ne(0), place.load(), 0))


def _sum_each(vectors: list[Value]) -> Value:
    """One lane for the sum of each vector."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes > count:
        lanes = vectors[0].lanes * min(len(vectors), 2)
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [a.shuffle(range(0, lanes, 2), b) + a.shuffle(range(1, lanes, 2), b) for a, b in pairs]
    return vectors[0]


@dataclass(frozen=True)
class Transpose(Routine):
    """out[n, lane] = source[lane, n] for one vector's worth of rows, in whole squares of 32-bit elements."""

    def emit(self, fn: Function) -> None:
        source, source_pitch = fn.pointer_parameter("float"), fn.integer_parameter()
        out, out_pitch = fn.pointer_parameter("float"), fn.integer_parameter()
        squares, source_step, out_step = (fn.integer_parameter() for _ in range(3))

        lanes = fn.target.lanes
        with fn.loop(0, squares) as square:
            rows = [(source + square * source_step + source_pitch * n).load(lanes) for n in range(lanes)]
            for n, column in enumerate(transposed(rows)):
                (out + square * out_step + out_pitch * n).store(column)


def transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors. Groups of four lanes change places, and then each square of groups is interleaved twice."""
    lanes, rows = len(rows), list(rows)
    block = lanes // 2
    while block >= _GROUP:
        upper = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
        lower = [lane + block for lane in upper]
        for top in (n for n in range(lanes) if not n & block):
            a, b = rows[top], rows[top + block]
            rows[top], rows[top + block] = a.shuffle(upper, b), a.shuffle(lower, b)
        block //= 2
    low = [(lane & -_GROUP) + lane % _GROUP // 2 + lane % 2 * lanes for lane in range(lanes)]
    high = [lane + _GROUP // 2 for lane in low]
    for _ in range(2):
        tops = (n for n in range(lanes) if not n & 2)
        rows = [rows[top].shuffle(picks, rows[top + 2]) for top in tops for picks in (low, high)]
    return rows
