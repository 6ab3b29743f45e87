"""The loops of GEMM that are nearest to a microkernel: a tile in registers, and the tiles of a block."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register, Variable
from fxlower.executors.native.codegen.lookahead import Wanted
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.operands import PackedBlock, Rows, Sums, Unit
from fxlower.executors.native.micro.totals import PairedTotals, Totals

_PACE_BITS = 16


class _Prefetches(NamedTuple):
    """A tile's part of the wanted lines, and of the next rows."""

    wanted: Pointer
    fetched: Register
    pace: Register
    rows: Pointer
    row_count: Register


@dataclass(frozen=True)
class MultiplyBlock(Routine):
    """sums[row, column] (+)= the sum over k of rows[row, k] * block[k, column]."""

    micro: Microkernel
    unit: Unit
    in_strips: bool = False
    """The block's panels are one vector wide."""
    in_pairs: bool = False
    """Whether the panels are strips in the order that `multiply_pairs` takes."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return *_operands(fn, self.micro), Wanted.declare(fn)

    def emit(self, fn: FunctionBuilder, rows: Rows, block: PackedBlock, sums: Sums, wanted: Wanted) -> None:
        micro, tallest, widest = self.micro, self.micro.rows, self.micro.vectors
        whole_panels, all_panels = block.vectors // widest, block.vectors.ceil_div(widest)
        # The wanted lines are spread evenly over the steps of the tiles, and the next rows over the panels.
        steps = rows.length.ceil_div(tallest) * all_panels * block.depth
        pace = ((wanted.length << _PACE_BITS) // steps.max(1)).min(1 << _PACE_BITS)
        share = fn.integer(tallest).ceil_div(all_panels.max(1))
        fetched = Variable(fn.integer(0))
        with fn.advance(0, rows.length) as position:
            row, remaining = position.get(), rows.length - position.get()
            # Two middling tiles beat a full one and one of two rows, which has too few sums to hide their latency.
            height = fn.select(remaining.round_up(2).eq(tallest + 2), tallest - 2, remaining.min(tallest))
            first_row = rows.start.to("ptr" if self.unit is Unit.RUNS else rows.start.element) + row * rows.stride
            own = rows._replace(start=first_row.to(rows.start.element), length=height)
            for even_height, width in itertools.product(range(tallest, 0, -2), range(widest, 0, -1)):
                first, last = (fn.integer(0), whole_panels) if width == widest else (whole_panels, all_panels)
                fits = height.round_up(2).eq(even_height) & (block.vectors - first * widest).min(widest).eq(width)
                with fn.when(fits), fn.loop(first, last) as n:
                    panel = block._replace(start=block.start + n * micro.columns * block.panel_depth)
                    out = sums._replace(start=sums.start + row * sums.pitch + n * micro.columns)
                    upcoming = rows.start + (row + tallest + n * share) * rows.stride
                    ahead = _Prefetches(wanted.entries, fetched.get(), pace, upcoming, share.min(tallest - n * share))
                    Tile(micro, self.unit, self.in_strips, even_height, width, self.in_pairs).call(
                        fn, own, panel, out, ahead
                    )
                    fetched.set(fetched.get() + block.depth * pace)
            position.set(row + height)


@dataclass(frozen=True)
class Tile(Routine):
    """What `MultiplyBlock` holds in registers. It takes `height` rows, or one fewer and repeats the last."""

    micro: Microkernel
    unit: Unit
    in_strips: bool
    height: int
    width: int
    in_pairs: bool = False

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        operands, wanted, (fetched, pace) = (
            _operands(fn, self.micro),
            fn.pointer_parameter("ptr"),
            fn.integer_parameters(2),
        )
        rows = fn.pointer_parameter(self.micro.broadcast_word)
        return *operands, _Prefetches(wanted, fetched, pace, rows, fn.integer_parameter())

    def emit(self, fn: FunctionBuilder, rows: Rows, panel: PackedBlock, sums: Sums, ahead: _Prefetches) -> None:
        micro, lanes, is_dense = self.micro, fn.isa.lanes, self.unit in (Unit.DEPTH, Unit.RUNS)
        depth_stride = fn.integer(1) if is_dense else rows.depth_stride
        row_stride = fn.integer(1) if self.unit is Unit.ROWS else rows.stride
        pitch = fn.integer(micro.columns) if self.width == micro.vectors else panel.pitch
        pitch, spacing = (
            (fn.integer(lanes), panel.panel_depth * lanes) if self.in_strips else (pitch, fn.integer(lanes))
        )
        row_numbers = [*map(fn.integer, range(self.height - 1)), rows.length - 1]
        totals = (PairedTotals if self.in_pairs else Totals)(fn, micro, self.height, self.width)
        unrolled = (micro.unrolling.dense if is_dense else micro.unrolling.strided)[self.width - 1]
        streams_rows = is_dense and not self.in_strips  # They are then weights, which must come from memory in time.

        def steps(lefts: list[Pointer], k: Register, count: int) -> None:
            rights = [panel.start + spacing * n + k * pitch for n in range(self.width)]
            totals.add(lefts, rights, pitch, count, None if is_dense else depth_stride)

        def multiply(starts: list[Pointer], first: Register, depth: Register) -> None:
            whole = depth & -unrolled
            with fn.loop(0, whole, unrolled) as k:
                if streams_rows and micro.unrolling.fetches_every_row:
                    for n in range(unrolled // 2):
                        (rows.start + ((k >> 1 & 7) + (micro.rows + n)) * row_stride + k).prefetch(locality=2)
                elif streams_rows:  # If each narrow tile fetched every row, they would evict the rows in use.
                    with fn.loop(0, ahead.row_count) as row:
                        (ahead.rows + row * row_stride + k).prefetch(locality=2)
                entry = ahead.wanted + (ahead.fetched + (first + k) * ahead.pace >> _PACE_BITS)
                for n in range(max(2, unrolled // 2) if self.in_strips else 2):
                    Pointer((entry + n).load(), "i8").prefetch(locality=2)
                steps([start + k * depth_stride for start in starts], first + k, unrolled)
            with fn.loop(whole, depth, totals.words) as k:
                steps([start + k * depth_stride for start in starts], first + k, totals.words)

        if self.unit is Unit.RUNS:
            with fn.loop(0, rows.stride) as run:
                entries = (rows.start.to("ptr") + row * rows.stride + run for row in row_numbers)
                multiply(
                    [each.follow(rows.start.element) for each in entries], run * rows.depth_stride, rows.depth_stride
                )
        else:
            multiply([rows.start + row * row_stride for row in row_numbers], fn.integer(0), panel.depth)
        places = [sums.start + row * sums.pitch + n * lanes for row in row_numbers for n in range(self.width)]
        cells = list(zip(places, totals.by_rows(), strict=True))
        with fn.when(sums.accumulate.ne(0)):
            for place, total in cells:
                total.set(total.get() + place.load(lanes))
        for place, total in cells:
            place.store(total.get())


def _operands(fn: FunctionBuilder, micro: Microkernel) -> tuple[Rows, PackedBlock, Sums]:
    rows = Rows.declare(fn, micro.broadcast_word)
    return rows, PackedBlock.declare(fn, micro.packed_word), Sums.declare(fn, micro.sum_word)
