"""Microkernels for products with a few columns. They are bound by memory, and read each weight once and in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxlower.executors.native.codegen.function import BITS, FunctionBuilder, Pointer, Register, Variable
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.operands import Columns, Rows, Sums

MOST_COLUMNS = 4
ROWS_AT_ONCE = 4
_STEPS_AT_ONCE = 4
_LOOKAHEAD_BYTES = 16384
_REMAINDER_ROWS = 48


@dataclass(frozen=True)
class _FewColumns(Routine):
    micro: Microkernel

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        rows = Rows.declare(fn, self.micro.broadcast_word)
        return rows, Columns.declare(fn, self.micro.packed_word), Sums.declare(fn, self.micro.sum_word)


@dataclass(frozen=True)
class DotProducts(_FewColumns):
    """sums[column, row] (+)= the dot product of a row, which is consecutive, and a column.

    It writes sums for whole groups of `ROWS_AT_ONCE`.
    """

    def emit(self, fn: FunctionBuilder, rows: Rows, columns: Columns, sums: Sums) -> None:
        lanes, depth = fn.isa.lanes, columns.depth
        row_bytes = depth * (BITS[self.micro.broadcast_word] // 8)
        ahead = fn.integer(_LOOKAHEAD_BYTES).ceil_div(row_bytes.max(1)).round_up(ROWS_AT_ONCE) * rows.stride
        # Memory is fastest in plain ascending order, so rows that follow each other are fetched as one stream.
        is_dense = rows.stride.eq(depth)
        speed, spacing = fn.select(is_dense, ROWS_AT_ONCE, 1), fn.select(is_dense, lanes, rows.stride)
        whole, zero = depth // lanes * lanes, fn.constant(0, self.micro.sum_word, lanes)
        for width in range(1, MOST_COLUMNS + 1):
            with fn.when(columns.length.eq(width)), fn.blocks(0, rows.length, ROWS_AT_ONCE) as (row, height):
                starts = [rows.start + (row + height.min(n + 1) - 1) * rows.stride for n in range(ROWS_AT_ONCE)]
                totals = [[Variable(zero) for _ in starts] for _ in range(width)]
                with fn.loop(0, whole, lanes) as k:
                    for n in range(ROWS_AT_ONCE):
                        (starts[0] + ahead + k * speed + spacing * n).prefetch(locality=2)
                    self._step(starts, columns, k, totals, None)
                with fn.when(whole < depth):
                    self._step(starts, columns, whole, totals, fn.first_lanes(depth - whole))
                for column, column_totals in enumerate(totals):
                    place = sums.start + sums.pitch * column + row
                    found = _sum_each([total.get() for total in column_totals])
                    place.store(found + fn.select(sums.accumulate.ne(0), place.load(ROWS_AT_ONCE), 0))

    def _step(
        self, rows: list[Pointer], columns: Columns, k: Register, totals: list[list[Variable]], mask: Register | None
    ) -> None:
        lanes = k.fn.isa.lanes
        weights = [self.micro.widened((row + k).load(lanes, mask)) for row in rows]
        for column, column_totals in enumerate(totals):
            vector = (columns.start + columns.pitch * column + k).load(lanes, mask)
            for weight, total in zip(weights, column_totals, strict=True):
                total.set(self.micro.multiply_add(weight, vector, total.get()))


@dataclass(frozen=True)
class WeightedSums(_FewColumns):
    """`DotProducts` for an operand that is consecutive from row to row. It writes sums for whole vectors of rows."""

    def emit(self, fn: FunctionBuilder, rows: Rows, columns: Columns, sums: Sums) -> None:
        lanes = fn.isa.lanes
        with (
            fn.when(sums.accumulate.eq(0)),
            fn.loop(0, columns.length) as column,
            fn.loop(0, rows.length, lanes) as row,
        ):
            (sums.start + column * sums.pitch + row).store(fn.constant(0, self.micro.sum_word, lanes))
        whole = columns.depth // _STEPS_AT_ONCE * _STEPS_AT_ONCE
        for start, stop, step in ((0, whole, _STEPS_AT_ONCE), (whole, columns.depth, 1)):
            with fn.loop(start, stop, step) as k, fn.loop(0, columns.length) as column:
                factors = [(columns.start + column * columns.pitch + k + n).load().splat(lanes) for n in range(step)]
                with fn.loop(0, rows.length, lanes) as row:
                    place, mask = sums.start + column * sums.pitch + row, fn.first_lanes(rows.length - row)
                    total = place.load(lanes)
                    for n, factor in enumerate(factors):
                        source = rows.start + (k + n) * rows.depth_stride + row
                        (source + rows.depth_stride * _STEPS_AT_ONCE).prefetch()
                        total = self.micro.accumulate(source.load(lanes, mask), factor, total)
                    place.store(total)


@dataclass(frozen=True)
class RemainderColumns(_FewColumns):
    """sums[row, column] (+)= `DotProducts`, for the last few columns of a GEMM, which would waste most of a vector."""

    def emit(self, fn: FunctionBuilder, rows: Rows, columns: Columns, sums: Sums) -> None:
        found = fn.allocate(self.micro.sum_word, MOST_COLUMNS * _REMAINDER_ROWS)
        together = columns.length.ceil_div(columns.length.ceil_div(MOST_COLUMNS).max(1))
        with (
            fn.blocks(0, columns.length, together) as (first, width),
            fn.blocks(0, rows.length, _REMAINDER_ROWS) as (top, height),
        ):
            DotProducts(self.micro).call(
                fn,
                rows._replace(start=rows.start + top * rows.stride, length=height),
                columns._replace(start=columns.start + first * columns.pitch, length=width),
                Sums(found, fn.integer(_REMAINDER_ROWS), fn.integer(0)),
            )
            with fn.loop(0, width) as column, fn.loop(0, height) as row:
                place = sums.start + (top + row) * sums.pitch + first + column
                earlier = fn.select(sums.accumulate.ne(0), place.load(), 0)
                place.store((found + column * _REMAINDER_ROWS + row).load() + earlier)


def _sum_each(vectors: list[Register]) -> Register:
    """A vector with one lane for the sum of each vector."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes > count:
        lanes = vectors[0].lanes * min(len(vectors), 2)
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [a.shuffle(range(0, lanes, 2), b) + a.shuffle(range(1, lanes, 2), b) for a, b in pairs]
    return vectors[0]
