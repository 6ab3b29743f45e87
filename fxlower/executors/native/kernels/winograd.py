"""3x3 convolutions by Winograd's F(2x2, 3x3), which needs 16 products for a tile of four outputs instead of 36.

The filters are transformed a block at a time on every call, which keeps the rule that weights are read in place.
Inputs, filters and results are transposed on the way, so tiles are the rows of the products and filters the columns:

    for each block of tiles, and for each block of filters that is this thread's:
        for each block of channels:
            transform the inputs and the filters, unless that has been done, and multiply
        transform the sums, and run the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Evaluator, Span
from fxlower.executors.native.codegen.function import Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import MOST_LANES, Isa
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.expr.elements import Expr, Load, split_folds, substitute
from fxlower.executors.native.expr.index import Index, Var, number
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.packing import Matrix, Panels
from fxlower.executors.native.kernels.tasks import (
    Block,
    Blocks,
    Worker,
    equal_part,
    even_blocks,
    packed_blocks,
)
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.operands import Rows, Sums, Unit
from fxlower.executors.native.micro.table import widening
from fxlower.executors.native.micro.transpose import Squares, TransposeSquares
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


class _Scratch(NamedTuple):
    inputs: Pointer
    filters: Pointer
    sums: Pointer
    pixels: Pointer
    """Those of a patch, for one vector of channels or filters."""


class _Patch(NamedTuple):
    """The rectangle of tiles that a block has in one strip."""

    rows: Block
    columns: Block
    first_tile: Register
    """Its place in the block."""


@dataclass(frozen=True)
class Winograd(Kernel):
    """Images are cut into equal upright strips. A block of tiles is a run of their rows, and may span several."""

    conv: Windows
    filters: Matrix
    out: Load
    value: Expr

    @staticmethod
    def of(isa: Isa, conv: Windows, out: Load, value: Expr) -> Winograd:
        assert isinstance(conv.weight, Load)
        return Winograd(conv, Matrix.of(conv.weight, conv.filter, conv.depth), out, split_folds(value))

    @property
    def work(self) -> Index:
        conv = self.conv
        return (
            conv.image.extent
            * conv.filter.extent
            * conv.channel.extent
            * conv.y.extent
            * conv.x.extent
            * (PRODUCTS // 4)
        )

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        pixels = (2 * TILES + 2) * (2 * _WIDEST_STRIP + 2) * MOST_LANES
        return self.shared_bytes, *(
            number(4 * words) for words in (PRODUCTS * FILTER_PLANE, PRODUCTS * SUMS_PLANE, pixels)
        )

    @property
    def shared_bytes(self) -> Index:
        """A block of transformed inputs."""
        return (self.conv.channel.extent + CHANNELS) * math.ceil(PRODUCTS * INPUT_PLANE / CHANNELS) * 4

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, scratch, (strips, down, across) = ev.fn, ev.fn.isa.lanes, _Scratch(*worker.scratch), self._strips(ev)
        all_rows, all_channels = ev.index(self.conv.image.extent) * strips * down, ev.index(self.conv.channel.extent)
        units = ev.index(self.conv.filter.extent).ceil_div(lanes)
        wanted = worker.threads.ceil_div(units.max(1))  # So that each thread has a task.
        blocks = Blocks(
            length=all_rows.ceil_div(fn.integer(TILES) // across).max(wanted.min(all_rows)),
            pieces=all_channels // lanes,
            units=units,
            most_units=FILTERS // lanes,
            step=FILTERS // lanes,
            words=ev.index(self.shared_bytes) >> 2,
            can_be_kept=fn.constant(1, "i1"),
        )
        held_filters = Variable(fn.integer(-1))
        with packed_blocks(worker, blocks, scratch.inputs) as task:
            rows, vectors = equal_part(all_rows, task.number, blocks.length), task.to_compute
            scratch = scratch._replace(inputs=task.memory)
            with fn.blocks(0, all_channels, CHANNELS) as (channel, depth):
                channels, needed_filters = (
                    Block(channel, depth),
                    (vectors.start * lanes + vectors.length) * all_channels + channel,
                )
                self._transform_inputs(ev, scratch, rows, channels.within(task.to_pack.scaled(lanes, all_channels)))
                with fn.when(vectors.length > 0):
                    with fn.when(held_filters.get().ne(needed_filters)):
                        self._transform_filters(ev, scratch, vectors, channels)
                        held_filters.set(needed_filters)
                    vector = fn.select(channels.stop >= all_channels, vectors.stop % blocks.units, vectors.start)
                    upcoming = self._weights(ev, vector, channels.stop % all_channels)
                    self._multiply(ev, scratch, rows.length * across, vectors.length, channels, upcoming)
            self._store(ev, scratch, rows, vectors)

    def _strips(self, ev: Evaluator) -> tuple[Register, Register, Register]:
        """Their number in an image, and the tiles down and across each."""
        down, across = (ev.index(axis.extent).ceil_div(2) for axis in (self.conv.y, self.conv.x))
        strips = across.ceil_div(_WIDEST_STRIP)
        return strips, down, across.ceil_div(strips.max(1)).max(1)

    @contextmanager
    def _patches(self, ev: Evaluator, rows: Block) -> Iterator[_Patch]:
        strips, down, across = self._strips(ev)
        with even_blocks(rows, down, down) as (strip, own):
            first_tile = (strip * down + own.start - rows.start) * across
            with ev.bind({self.conv.image: strip // strips}):
                yield _Patch(own, Block(strip % strips * across, across), first_tile)

    def _first_filter(self, ev: Evaluator, vector: Register) -> Register:
        """A last vector that would not be whole overlaps the one before."""
        lanes = ev.fn.isa.lanes
        return (vector * lanes).min(ev.index(self.conv.filter.extent) - lanes)

    def _weights(self, ev: Evaluator, vector: Register, channel: Register) -> Pointer:
        filter_stride = ev.index(self.filters.row_stride)
        return ev.address(self.filters.first) + self._first_filter(ev, vector) * filter_stride + channel * TAPS

    def _transform_inputs(self, ev: Evaluator, scratch: _Scratch, rows: Block, channels: Block) -> None:
        fn, conv, lanes = ev.fn, self.conv, ev.fn.isa.lanes
        square = fn.allocate("float", lanes * lanes)
        with self._patches(ev, rows) as patch, fn.loop(0, channels.length, lanes) as first:
            pitch = (2 * patch.columns.length + 2).round_up(lanes)
            with (
                fn.loop(0, 2 * patch.rows.length + 2) as y,
                fn.loop(0, pitch, lanes) as x,
                ev.bind({conv.padded_y: 2 * patch.rows.start + y}),
                ev.vector(conv.padded_x, 2 * patch.columns.start + x, None),
            ):
                ev.hoist([conv.element])
                with fn.loop(0, lanes) as lane, ev.bind({conv.channel: channels.start + first + lane}):
                    ev.write(square + lane * lanes, ev(conv.element))
                    ev.prefetch(substitute(conv.element, conv.channel, conv.channel.index + lanes))
                place = Squares(scratch.pixels + (y * pitch + x) * lanes, lanes, 0)
                TransposeSquares().call(fn, Squares(square, lanes, 0), place, 1)
            out = _inputs(scratch, channels) + patch.first_tile * CHANNELS + first
            TransformInputs().call(fn, scratch.pixels, pitch, patch.rows.length, patch.columns.length, out)

    def _transform_filters(self, ev: Evaluator, scratch: _Scratch, vectors: Block, channels: Block) -> None:
        fn, panels = (
            ev.fn,
            Panels.of(widening(ev.fn.isa), scratch.filters, vectors.length * ev.fn.isa.lanes, channels.length),
        )
        with fn.loop(0, vectors.length) as n:
            source = self._weights(ev, vectors.start + n, channels.start), ev.index(self.filters.row_stride)
            TransformFilters().call(fn, *source, channels.length, panels.column(n * fn.isa.lanes), panels.pitch)

    def _multiply(
        self, ev: Evaluator, scratch: _Scratch, tiles: Register, vectors: Register, channels: Block, upcoming: Pointer
    ) -> None:
        """Each of the products also fetches its share of the `upcoming` block of weights."""
        fn, panels = ev.fn, Panels.of(widening(ev.fn.isa), scratch.filters, vectors * ev.fn.isa.lanes, channels.length)
        with fn.loop(0, PRODUCTS) as n:
            ahead, share = Lookahead(fn), FILTERS // PRODUCTS
            with fn.loop(n * share, (n + 1) * share) as number:
                ahead.add(upcoming + number * ev.index(self.filters.row_stride), channels.length * (TAPS * 4))
            left = Rows(_inputs(scratch, channels) + n * INPUT_PLANE, fn.integer(CHANNELS), fn.integer(1), tiles)
            right = replace(panels, start=panels.start + n * FILTER_PLANE).block(vectors, channels.length)
            sums = Sums(scratch.sums + n * SUMS_PLANE, fn.integer(FILTERS), channels.start)
            MultiplyBlock(panels.micro, Unit.DEPTH).call(fn, left, right, sums, ahead.wanted())

    def _store(self, ev: Evaluator, scratch: _Scratch, rows: Block, vectors: Block) -> None:
        fn, conv, lanes = ev.fn, self.conv, ev.fn.isa.lanes
        pitch = 4 * TILES + lanes
        by_filter = fn.allocate("float", lanes * pitch)
        with self._patches(ev, rows) as patch, fn.loop(vectors.start, vectors.stop) as vector:
            ys, xs = (Block(2 * tiles.start, 2 * tiles.length) for tiles in (patch.rows, patch.columns))
            sums = scratch.sums + patch.first_tile * FILTERS + (vector - vectors.start) * lanes
            TransformSums().call(fn, sums, patch.rows.length, patch.columns.length, scratch.pixels)
            squares = (ys.length * xs.length).ceil_div(lanes)
            source = Squares(scratch.pixels, lanes, lanes * lanes)
            TransposeSquares().call(fn, source, Squares(by_filter, pitch, lanes), squares)
            first = self._first_filter(ev, vector)
            line = Span(conv.x, xs.start, xs.stop.min(ev.index(conv.x.extent)), -xs.start)
            with (
                fn.loop(vector * lanes, first + lanes) as number,
                ev.bind({conv.filter: number}, [self.value]),
                fn.loop(ys.start, ys.stop.min(ev.index(conv.y.extent))) as y,
                ev.bind({conv.y: y}),
                ev.vectors(line, aligned=False) as x,
            ):
                place = by_filter + (number - first) * pitch + (y - ys.start) * xs.length + x
                ev.finish(self.out, self.value, place.load(lanes))


def _inputs(scratch: _Scratch, channels: Block) -> Pointer:
    return scratch.inputs + channels.start // CHANNELS * (PRODUCTS * INPUT_PLANE) + channels.start % CHANNELS
