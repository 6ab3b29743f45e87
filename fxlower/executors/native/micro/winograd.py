"""The transforms of Winograd's F(2x2, 3x3).

They only add, subtract and halve, so the method rounds about as little as the direct sum. Vectors run along channels
or filters: every lane is then used, however small the image, and a transform needs neither masks nor shuffles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.dialect.channels_last import winograd_filter
from fxlower.executors.native.micro.transpose import Squares, TransposeSquares

TAPS, PRODUCTS = 9, 16
TILES, CHANNELS, FILTERS = 56, 64, 64
"""The most that a block has of each. The planes of its inputs, filters and sums then fit in L2 together."""
FILTER_PLANE_DEPTH = CHANNELS + 1
"""The rows of a plane of transformed filters. Without the spare row, the planes would share cache sets."""


@dataclass(frozen=True)
class TransformFilters(Routine):
    """One vector of filters, from [filter][channel][tap] or [filter][tap][channel] to [16][channel][lane]."""

    has_channels_last: bool

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return fn.pointer_parameter("float"), *fn.integer_parameters(3), fn.pointer_parameter("float")

    def emit(
        self,
        fn: FunctionBuilder,
        filters: Pointer,
        stride: Register,
        tap_stride: Register,
        count: Register,
        out: Pointer,
    ) -> None:
        lanes = fn.isa.lanes
        staged = fn.allocate("float", lanes * TAPS * lanes)
        channel_stride, square_stride = (1, tap_stride) if self.has_channels_last else (TAPS, fn.integer(lanes))
        with fn.loop(0, count, lanes) as first:
            source = Squares(filters + first * channel_stride, stride, square_stride)
            TransposeSquares().call(fn, source, Squares(staged, lanes, lanes * lanes), TAPS)
            upcoming = filters + fn.select(first + lanes < count, (first + lanes) * channel_stride, stride * lanes)
            with fn.loop(0, lanes) as step:
                for n in range(TAPS):
                    (upcoming + step * stride + square_stride * n).prefetch(locality=2)
                rows = [step + tap * lanes if self.has_channels_last else step * TAPS + tap for tap in range(TAPS)]
                square = [[(staged + rows[3 * y + x] * lanes).load(lanes) for x in range(3)] for y in range(3)]
                for n, value in _both_ways(winograd_filter, square):
                    (out + (first + step + n * FILTER_PLANE_DEPTH) * lanes).store(value)


def transformed_inputs(square: list[list[Register]]) -> Iterator[tuple[int, Register]]:
    return _both_ways(lambda d0, d1, d2, d3: [d0 - d2, d1 + d2, d2 - d1, d1 - d3], square)


def transformed_sums(square: list[list[Register]]) -> Iterator[tuple[int, Register]]:
    return _both_ways(lambda m0, m1, m2, m3: [(m1 + m2).fma(0.5, m0), (m1 - m2).fma(0.5, -m3)], square)


def _both_ways(
    transform: Callable[..., list[Register]], square: list[list[Register]]
) -> Iterator[tuple[int, Register]]:
    """Apply a transform along the rows, and then down the columns. The results are numbered row by row."""
    columns = zip(*(transform(*row) for row in square), strict=True)
    rows = zip(*(transform(*column) for column in columns), strict=True)
    return enumerate(value for row in rows for value in row)
