"""The transforms of Winograd's F(2x2, 3x3), and the layout of the sixteen planes that each of them reads or writes.

They only add, subtract and halve, so the method rounds about as little as the direct sum. Vectors run along channels
or filters: every lane is then used, however small the image, and a transform needs neither masks nor shuffles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.micro.transpose import Squares, TransposeSquares

TAPS, PRODUCTS = 9, 16
TILES, CHANNELS, FILTERS = 56, 64, 64
"""The most that a block has of each. The planes of its inputs, filters and sums then fit in L2 together."""
_STAGGER = 16
"""Words between the planes, which would otherwise share cache sets."""

INPUT_PLANE = TILES * CHANNELS + _STAGGER
FILTER_PLANE = CHANNELS * FILTERS + _STAGGER
SUMS_PLANE = TILES * FILTERS + _STAGGER


@dataclass(frozen=True)
class TransformInputs(Routine):
    """One vector of channels, from [y][pitch][channel] to [16][tile][channel]."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return fn.pointer_parameter("float"), *fn.integer_parameters(3), fn.pointer_parameter("float")

    def emit(
        self, fn: FunctionBuilder, pixels: Pointer, pitch: Register, down: Register, across: Register, out: Pointer
    ) -> None:
        lanes = fn.isa.lanes
        with fn.loop(0, down) as row, fn.loop(0, across) as column:
            corner = pixels + (row * pitch + column) * (2 * lanes)
            square = [[(corner + pitch * (y * lanes) + x * lanes).load(lanes) for x in range(4)] for y in range(4)]
            for n, value in _both_ways(_of_inputs, square):
                (out + (row * across + column) * CHANNELS + n * INPUT_PLANE).store(value)


@dataclass(frozen=True)
class TransformFilters(Routine):
    """One vector of filters, from [filter][channel][3][3] to [16][channel][pitch]."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return (
            fn.pointer_parameter("float"),
            *fn.integer_parameters(2),
            fn.pointer_parameter("float"),
            fn.integer_parameter(),
        )

    def emit(
        self,
        fn: FunctionBuilder,
        filters: Pointer,
        filter_stride: Register,
        channels: Register,
        out: Pointer,
        pitch: Register,
    ) -> None:
        lanes = fn.isa.lanes
        staged = fn.allocate("float", lanes * TAPS * lanes)
        with fn.loop(0, channels, lanes) as first:
            source = Squares(filters + first * TAPS, filter_stride, lanes)
            TransposeSquares().call(fn, source, Squares(staged, lanes, lanes * lanes), TAPS)
            upcoming = filters + fn.select(first + lanes < channels, (first + lanes) * TAPS, filter_stride * lanes)
            with fn.loop(0, lanes) as step:
                for n in range(TAPS):
                    (upcoming + step * filter_stride + n * lanes).prefetch(locality=2)
                taps = staged + step * (TAPS * lanes)
                square = [[(taps + (3 * y + x) * lanes).load(lanes) for x in range(3)] for y in range(3)]
                for n, value in _both_ways(_of_filter, square):
                    (out + (first + step) * pitch + n * FILTER_PLANE).store(value)


@dataclass(frozen=True)
class TransformSums(Routine):
    """One vector of filters, from [16][tile][filter] to [y][x][filter]."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return fn.pointer_parameter("float"), *fn.integer_parameters(2), fn.pointer_parameter("float")

    def emit(self, fn: FunctionBuilder, sums: Pointer, down: Register, across: Register, out: Pointer) -> None:
        lanes = fn.isa.lanes
        with fn.loop(0, down) as row, fn.loop(0, across) as column:
            tile, corner = sums + (row * across + column) * FILTERS, out + (2 * row * across + column) * (2 * lanes)
            square = [[(tile + (4 * y + x) * SUMS_PLANE).load(lanes) for x in range(4)] for y in range(4)]
            for n, value in _both_ways(_of_products, square):
                y, x = divmod(n, 2)
                (corner + (across * (2 * y) + x) * lanes).store(value)


def _both_ways(
    transform: Callable[..., list[Register]], square: list[list[Register]]
) -> Iterator[tuple[int, Register]]:
    """Apply a transform along the rows, and then down the columns. The results are numbered row by row."""
    columns = zip(*(transform(*row) for row in square), strict=True)
    rows = zip(*(transform(*column) for column in columns), strict=True)
    return enumerate(value for row in rows for value in row)


def _of_inputs(d0: Register, d1: Register, d2: Register, d3: Register) -> list[Register]:
    return [d0 - d2, d1 + d2, d2 - d1, d1 - d3]


def _of_filter(g0: Register, g1: Register, g2: Register) -> list[Register]:
    """The middle two are left doubled; `_of_products` halves them for free."""
    outer = g0 + g2
    return [g0, outer + g1, outer - g1, g2]


def _of_products(m0: Register, m1: Register, m2: Register, m3: Register) -> list[Register]:
    return [(m1 + m2).fma(0.5, m0), (m1 - m2).fma(0.5, -m3)]
