"""Microkernels for products with a few columns. They are bound by memory, and read each weight once and in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import add
from typing import Any

from fxlower.executors.native.codegen.evaluator import halved
from fxlower.executors.native.codegen.function import BITS, FunctionBuilder, Pointer, Register, Variable
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.operands import Columns, Rows, Sums
from fxlower.executors.native.micro.transpose import interleaved

MOST_COLUMNS = 4
"""The columns whose sums are in registers at once."""
ROWS_AT_ONCE = 4
_STEPS_AT_ONCE = 4
_LOOKAHEAD_BYTES = 16384
_REMAINDER_ROWS = 48
_LONGEST_SHORT_STEP, _SHORT_STEPS_AHEAD = 256, 32
"""Steps of so few elements, as attention's values have, are fetched further ahead."""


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
        lanes, row_bytes = fn.isa.lanes, columns.depth * (BITS[self.micro.broadcast_word] // 8)
        ahead = fn.integer(_LOOKAHEAD_BYTES).ceil_div(row_bytes.max(1)).round_up(ROWS_AT_ONCE) * rows.stride
        # Memory is fastest in plain ascending order, so rows that follow each other are fetched as one stream.
        is_dense, wanted = rows.stride.eq(columns.depth), Variable(fn.integer(0))
        passes = columns.length.ceil_div(MOST_COLUMNS).max(1)
        together, spacing = columns.length.ceil_div(passes), fn.select(is_dense, lanes, rows.stride)
        speed = fn.select(is_dense, ROWS_AT_ONCE * lanes, lanes).ceil_div(passes)

        def fetch() -> None:
            for n in range(ROWS_AT_ONCE):
                (rows.start + wanted.get() + spacing * n).prefetch(locality=2)
            wanted.set(wanted.get() + speed)

        with fn.loop(0, rows.length, ROWS_AT_ONCE) as row:
            wanted.set(row * rows.stride + ahead)
            starts = _starts(rows, [row + n for n in range(ROWS_AT_ONCE)])
            for own in _passes(columns, together):
                for column, found in zip(own, self._products(starts, columns, own, fetch), strict=True):
                    _add_to(sums, column, row, found)

    def _products(
        self, rows: list[Pointer], columns: Columns, own: list[Register], fetch: Callable[[], None] = lambda: None
    ) -> list[Register]:
        """For each of some columns, a vector with a lane for each row."""
        fn, depth = columns.depth.fn, columns.depth
        whole, zero = depth // fn.isa.lanes * fn.isa.lanes, fn.constant(0, self.micro.sum_word, fn.isa.lanes)
        starts = [columns.start + columns.pitch * each for each in own]
        totals = [[Variable(zero) for _ in rows] for _ in own]
        with fn.loop(0, whole, fn.isa.lanes) as k:
            fetch()
            self._step(rows, starts, k, totals, None)
        with fn.when(whole < depth):
            self._step(rows, starts, whole, totals, fn.first_lanes(depth - whole))
        return [_sum_each([total.get() for total in column]) for column in totals]

    def _step(
        self,
        rows: list[Pointer],
        columns: list[Pointer],
        k: Register,
        totals: list[list[Variable]],
        mask: Register | None,
    ) -> None:
        lanes = k.fn.isa.lanes
        weights = [self.micro.widened((row + k).load(lanes, mask)) for row in rows]
        for column, column_totals in zip(columns, totals, strict=True):
            vector = (column + k).load(lanes, mask)
            for weight, total in zip(weights, column_totals, strict=True):
                total.set(self.micro.multiply_add(weight, vector, total.get()))


@dataclass(frozen=True)
class CachedDotProducts(DotProducts):
    """`DotProducts` for rows that are in L2 already.

    Those are read fastest as a few long streams, which the processor follows by itself. So the rows that are multiplied
    together are far apart.
    """

    def emit(self, fn: FunctionBuilder, rows: Rows, columns: Columns, sums: Sums) -> None:
        apart = rows.length.ceil_div(ROWS_AT_ONCE)
        for own in _passes(columns, fn.integer(MOST_COLUMNS)):
            with fn.loop(0, apart) as first:
                numbers = [first + apart * n for n in range(ROWS_AT_ONCE)]
                for column, found in zip(own, self._products(_starts(rows, numbers), columns, own), strict=True):
                    for lane, row in enumerate(numbers):
                        _add_to(sums, column, row, found.lane(lane))


@dataclass(frozen=True)
class WeightedSums(_FewColumns):
    """`DotProducts` for up to `MOST_COLUMNS`, and an operand that is consecutive from row to row.

    It writes sums for whole vectors of rows.
    """

    def emit(self, fn: FunctionBuilder, rows: Rows, columns: Columns, sums: Sums) -> None:
        lanes = fn.isa.lanes
        with (
            fn.when(sums.accumulate.eq(0)),
            fn.loop(0, columns.length) as column,
            fn.loop(0, rows.length, lanes) as row,
        ):
            (sums.start + column * sums.pitch + row).store(fn.constant(0, self.micro.sum_word, lanes))
        whole = columns.depth // _STEPS_AT_ONCE * _STEPS_AT_ONCE
        for width in range(1, MOST_COLUMNS + 1):
            with fn.when(columns.length.eq(width)), fn.loop(0, whole, _STEPS_AT_ONCE) as k:
                self._steps(rows, columns, sums, k, _STEPS_AT_ONCE, list(map(fn.integer, range(width))))
        with fn.loop(whole, columns.depth) as k, fn.loop(0, columns.length) as column:
            self._steps(rows, columns, sums, k, 1, [column])

    def _steps(self, rows: Rows, columns: Columns, sums: Sums, k: Register, count: int, own: list[Register]) -> None:
        """Adds that many steps along the depth to some of the columns."""
        fn, lanes = k.fn, k.fn.isa.lanes
        starts = [columns.start + column * columns.pitch + k for column in own]
        factors = [[(start + n).load().splat(lanes) for n in range(count)] for start in starts]
        ahead = rows.depth_stride * fn.select(rows.length <= _LONGEST_SHORT_STEP, _SHORT_STEPS_AHEAD, _STEPS_AT_ONCE)
        with fn.loop(0, rows.length, lanes) as row:
            sources = [rows.start + (k + n) * rows.depth_stride + row for n in range(count)]
            for source in sources:
                (source + ahead).prefetch()
            weights = [self.micro.widened(each.load(lanes, fn.first_lanes(rows.length - row))) for each in sources]
            for column, column_factors in zip(own, factors, strict=True):
                total = (place := sums.start + column * sums.pitch + row).load(lanes)
                for weight, factor in zip(weights, column_factors, strict=True):
                    total = self.micro.multiply_add(weight, factor, total)
                place.store(total)


@dataclass(frozen=True)
class RemainderColumns(_FewColumns):
    """sums[row, column] (+)= `DotProducts`, for the last few columns of a GEMM, which would waste most of a vector."""

    def emit(self, fn: FunctionBuilder, rows: Rows, columns: Columns, sums: Sums) -> None:
        found = fn.allocate(self.micro.sum_word, fn.isa.lanes * _REMAINDER_ROWS)
        with fn.blocks(0, rows.length, _REMAINDER_ROWS) as (top, height):
            block = rows._replace(start=rows.start + top * rows.stride, length=height)
            DotProducts(self.micro).call(fn, block, columns, Sums(found, fn.integer(_REMAINDER_ROWS), fn.integer(0)))
            with fn.loop(0, columns.length) as column, fn.loop(0, height) as row:
                _add_to(sums, top + row, column, (found + column * _REMAINDER_ROWS + row).load())


def _passes(columns: Columns, together: Register) -> Iterator[list[Register]]:
    """A loop over so many columns at a time. Its body is generated for each number of them that there may be."""
    with (fn := together.fn).blocks(0, columns.length, together) as (first, count):
        for width in range(1, MOST_COLUMNS + 1):
            with fn.when(count.eq(width)):
                yield [first + n for n in range(width)]


def _starts(rows: Rows, numbers: list[Register]) -> list[Pointer]:
    """The last row stands in for any past it."""
    return [rows.start + each.min(rows.length - 1) * rows.stride for each in numbers]


def _add_to(sums: Sums, line: Register, at: Register, found: Register) -> None:
    place = sums.start + sums.pitch * line + at
    place.store(found + at.fn.select(sums.accumulate.ne(0), place.load(found.lanes), 0))


def _sum_each(vectors: list[Register]) -> Register:
    """A vector with one lane for the sum of each of four. Shuffles within 128 bits are the quick ones, and go first."""
    for run in (1, 2):
        vectors = [add(*interleaved(a, b, run)) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
    (total,) = vectors
    return halved(total, add, ROWS_AT_ONCE)
