"""3x3 convolutions by Winograd's F(2x2, 3x3), which needs 16 products for a tile of four outputs instead of 36.

The filters are transformed a block at a time on every call, which keeps the rule that weights are read in place.
Inputs, filters and results are transposed on the way, so tiles are the rows of the products and filters the columns:

    for each block of tiles that is this thread's:
        for each block of filters that is this thread's:
            for each block of channels:
                transform the inputs and the filters, unless scratch memory still holds them, and multiply
            transform the sums, and run the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Emitter, Span
from fxlower.executors.native.codegen.function import Pointer, Value, Variable
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.codegen.target import MOST_LANES, Target
from fxlower.executors.native.expr.elements import Expr, Load, split_folds, substitute
from fxlower.executors.native.expr.index import Index, Var
from fxlower.executors.native.kernels.gemm import Matrix
from fxlower.executors.native.kernels.kernel import Kernel, Worker, even_blocks
from fxlower.executors.native.kernels.packing import Block, Panels
from fxlower.executors.native.micro.gemm import Multiply, Scalars, Transpose, Unit
from fxlower.executors.native.micro.winograd import (
    CHANNELS,
    FILTER_PLANE,
    FILTERS,
    INPUT_PLANE,
    PRODUCTS,
    SUMS_PLANE,
    TAPS,
    TILES,
    TransformFilters,
    TransformInputs,
    TransformSums,
)

CHANNEL_MULTIPLE = MOST_LANES
_WIDEST_STRIP = 31
"""In tiles. Their inputs are whole vectors."""
_FILTER_COST, _INPUT_COST = 9, 10
"""Of transforming a filter, in tiles multiplied, and of transforming a tile, in filters multiplied."""
_MULTIPLY = Multiply(Scalars.F32, Unit.DEPTH)

# Scratch memory, in words. It starts with the pixels of a patch, for one vector of channels or filters.
_SUMS_AT = (2 * TILES + 2) * (2 * _WIDEST_STRIP + 2) * MOST_LANES
_FILTERS_AT = _SUMS_AT + PRODUCTS * SUMS_PLANE
_INPUTS_AT = _FILTERS_AT + PRODUCTS * FILTER_PLANE


@dataclass(frozen=True)
class Windows:
    """A 3x3 convolution, whose result is at [image, filter, y, x]. It has at least one whole vector of filters."""

    image: Var
    filter: Var
    y: Var
    x: Var
    channel: Var
    depth: Var
    """Over the channels and the taps."""
    padded_y: Var
    padded_x: Var
    element: Expr
    """Of the padded input; zero anywhere outside it."""
    weight: Expr


class _Patch(NamedTuple):
    """The rectangle of tiles that a block has in one strip."""

    rows: Block
    columns: Block
    first_tile: Value
    """Its place in the block."""


@dataclass(frozen=True)
class Winograd(Kernel):
    """Images are cut into equal upright strips. A block of tiles is a run of their rows, and may span several."""

    conv: Windows
    filters: Matrix
    out: Load
    value: Expr

    @staticmethod
    def of(target: Target, conv: Windows, out: Load, value: Expr) -> Winograd:
        assert isinstance(conv.weight, Load)
        return Winograd(conv, Matrix.of(conv.weight, conv.filter, conv.depth), out, split_folds(value))

    @property
    def is_serial(self) -> bool:
        return False

    @property
    def scratch_bytes(self) -> Index:
        per_channel = math.ceil(PRODUCTS * INPUT_PLANE / CHANNELS)
        return ((self.conv.channel.extent + CHANNELS) * per_channel + _INPUTS_AT) * 4

    def helpers(self, target: Target) -> Sequence[Routine]:
        return [TransformInputs(), TransformFilters(), TransformSums(), Transpose(), _MULTIPLY]

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        fn, scratch, (strips, down, across) = em.fn, worker.scratch, self._strips(em)
        all_rows = em.index(self.conv.image.extent) * strips * down
        all_vectors = em.index(self.conv.filter.extent).ceil_div(fn.target.lanes)
        all_channels = em.index(self.conv.channel.extent)
        (left, right), (top, bottom) = worker.share_grid(
            all_vectors, all_rows * across, across, _FILTER_COST, _INPUT_COST
        )
        held_filters = Variable(fn.integer(-1))
        with (
            even_blocks(top // across, bottom // across, all_rows, fn.integer(TILES) // across) as (_, row, height),
            even_blocks(left, right, all_vectors, FILTERS // fn.target.lanes) as (_, vector, width),
        ):
            rows, vectors = Block(row, height), Block(vector, width)
            with fn.blocks(0, all_channels, CHANNELS) as (channel, depth):
                channels, needed_filters = Block(channel, depth), vector * all_channels + channel
                with fn.when(vector.eq(left)):
                    self._transform_inputs(em, scratch, rows, channels)
                with fn.when(held_filters.get().ne(needed_filters)):
                    self._transform_filters(em, scratch, vectors, channels)
                    held_filters.set(needed_filters)
                is_last, next_vector = (
                    channels.stop >= all_channels,
                    fn.select(vectors.stop < right, vectors.stop, left),
                )
                upcoming = self._weights(em, fn.select(is_last, next_vector, vector), channels.stop % all_channels)
                self._multiply(em, scratch, height * across, width, channels, upcoming)
            self._store(em, scratch, rows, vectors)

    def _strips(self, em: Emitter) -> tuple[Value, Value, Value]:
        """Their number in an image, and the tiles down and across each."""
        down, across = (em.index(axis.extent).ceil_div(2) for axis in (self.conv.y, self.conv.x))
        strips = across.ceil_div(_WIDEST_STRIP)
        return strips, down, across.ceil_div(strips.max(1)).max(1)

    @contextmanager
    def _patches(self, em: Emitter, rows: Block) -> Iterator[_Patch]:
        strips, down, across = self._strips(em)
        with even_blocks(rows.start, rows.stop, down, down) as (strip, row, height):
            first_tile = (strip * down + row - rows.start) * across
            with em.bind({self.conv.image: strip // strips}):
                yield _Patch(Block(row, height), Block(strip % strips * across, across), first_tile)

    def _first_filter(self, em: Emitter, vector: Value) -> Value:
        """A last vector that would not be whole overlaps the one before."""
        lanes = em.fn.target.lanes
        return (vector * lanes).min(em.index(self.conv.filter.extent) - lanes)

    def _weights(self, em: Emitter, vector: Value, channel: Value) -> Pointer:
        filter_stride = em.index(self.filters.row_stride)
        return em.address(self.filters.first) + self._first_filter(em, vector) * filter_stride + channel * TAPS

    def _transform_inputs(self, em: Emitter, scratch: Pointer, rows: Block, channels: Block) -> None:
        fn, conv, lanes = em.fn, self.conv, em.fn.target.lanes
        square = fn.allocate("float", lanes * lanes)
        with self._patches(em, rows) as patch, fn.loop(0, channels.length, lanes) as first:
            pitch = (2 * patch.columns.length + 2).round_up(lanes)
            with (
                fn.loop(0, 2 * patch.rows.length + 2) as y,
                fn.loop(0, pitch, lanes) as x,
                em.bind({conv.padded_y: 2 * patch.rows.start + y}),
                em.vector(conv.padded_x, 2 * patch.columns.start + x, None),
            ):
                em.hoist([conv.element])
                with fn.loop(0, lanes) as lane, em.bind({conv.channel: channels.start + first + lane}):
                    em.write(square + lane * lanes, em(conv.element))
                    em.prefetch(substitute(conv.element, conv.channel, conv.channel.index + lanes))
                Transpose().call(fn, square, lanes, scratch + (y * pitch + x) * lanes, lanes, 1, 0, 0)
            out = _inputs(scratch, channels) + patch.first_tile * CHANNELS + first
            TransformInputs().call(fn, scratch, pitch, patch.rows.length, patch.columns.length, out)

    def _transform_filters(self, em: Emitter, scratch: Pointer, vectors: Block, channels: Block) -> None:
        fn, panels = em.fn, Panels.of(scratch + _FILTERS_AT, vectors.length * em.fn.target.lanes, channels.length)
        with fn.loop(0, vectors.length) as n:
            source = self._weights(em, vectors.start + n, channels.start), em.index(self.filters.row_stride)
            TransformFilters().call(fn, *source, channels.length, panels.column(n * fn.target.lanes), panels.pitch)

    def _multiply(
        self, em: Emitter, scratch: Pointer, tiles: Value, vectors: Value, channels: Block, upcoming: Pointer
    ) -> None:
        """Each of the products also fetches its share of the `upcoming` block of weights."""
        fn, panels = em.fn, Panels.of(scratch + _FILTERS_AT, vectors * em.fn.target.lanes, channels.length)
        with fn.loop(0, PRODUCTS) as n:
            ahead, share = Lookahead(fn), FILTERS // PRODUCTS
            with fn.loop(n * share, (n + 1) * share) as number:
                ahead.add(upcoming + number * em.index(self.filters.row_stride), channels.length * (TAPS * 4))
            left = _inputs(scratch, channels) + n * INPUT_PLANE, CHANNELS, 1, tiles
            right = panels.start + n * FILTER_PLANE, panels.pitch, vectors, channels.length
            sums = scratch + _SUMS_AT + n * SUMS_PLANE, FILTERS, channels.start
            _MULTIPLY.call(fn, *left, *right, *sums, *ahead.arguments())

    def _store(self, em: Emitter, scratch: Pointer, rows: Block, vectors: Block) -> None:
        fn, conv, lanes = em.fn, self.conv, em.fn.target.lanes
        pitch = 4 * TILES + lanes
        by_filter = fn.allocate("float", lanes * pitch)
        with self._patches(em, rows) as patch, fn.loop(vectors.start, vectors.stop) as vector:
            ys, xs = (Block(2 * tiles.start, 2 * tiles.length) for tiles in (patch.rows, patch.columns))
            sums = scratch + _SUMS_AT + patch.first_tile * FILTERS + (vector - vectors.start) * lanes
            TransformSums().call(fn, sums, patch.rows.length, patch.columns.length, scratch)
            squares = (ys.length * xs.length).ceil_div(lanes)
            Transpose().call(fn, scratch, lanes, by_filter, pitch, squares, lanes * lanes, lanes)
            first = self._first_filter(em, vector)
            line = Span(conv.x, xs.start, xs.stop.min(em.index(conv.x.extent)), -xs.start)
            with (
                fn.loop(vector * lanes, first + lanes) as number,
                em.bind({conv.filter: number}, [self.value]),
                fn.loop(ys.start, ys.stop.min(em.index(conv.y.extent))) as y,
                em.bind({conv.y: y}),
                em.vectors(line, aligned=False) as x,
            ):
                place = by_filter + (number - first) * pitch + (y - ys.start) * xs.length + x
                em.finish(self.out, self.value, place.load(lanes))


def _inputs(scratch: Pointer, channels: Block) -> Pointer:
    return scratch + _INPUTS_AT + channels.start // CHANNELS * (PRODUCTS * INPUT_PLANE)
