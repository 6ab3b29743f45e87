"""An inverted residual block: a shallow convolution, the depthwise one that reads it, and perhaps a projection.

Each does little work for an element, so what lies between them would cost more to move than to compute. Here it is made
a line at a time, in scratch memory, and never leaves the core that needs it:

    for each patch of the result that is this thread's:
        for each chunk of channels:
            for each row of the patch:
                widen the lines that its windows newly reach, into a ring; convolve the ring
                after every few rows, store them, or else add their part of the projection
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import MOST_LANES
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.expr.index import Index, Var, number
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.depthwise import Sliding
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.lines import Projection, Widening, Window
from fxlower.executors.native.kernels.packing import Epilogue
from fxlower.executors.native.kernels.tasks import (
    Block,
    Worker,
    equal_part,
    even_blocks,
)

_WIDEST_STRIP = 160
"""In pixels of the input."""
_STAGED_WORDS = _SUMS_WORDS = 1 << 16
"""What a patch keeps from one chunk to the next, which should stay in L2."""
_GROUP_PIXELS = 128
"""Short rows are passed on together, up to this many pixels."""
_CHUNK_COST, _ROW_COST = 2, 6
"""Of packing a channel's weights, in rows computed, and of staging a row, in channels computed."""
_SQUARE = MOST_LANES
"""Transpositions read and write whole squares, of at most this side."""


def whole_squares(count: int) -> int:
    return math.ceil(count / _SQUARE) * _SQUARE


@dataclass(frozen=True)
class Patches:
    """The most that a patch has of the result's rows and columns, and the room for a line of its input."""

    rows: int
    columns: int
    pitch: int

    @staticmethod
    def of(y: Sliding, x: Sliding, depth: int, filters: int = 0) -> Patches:
        """It has no rows if even one window's lines are too large."""
        columns = (_WIDEST_STRIP - x.reach) // x.stride + 1
        if width := x.place.extent.constant:
            columns = math.ceil(width / math.ceil(width / columns))
        pitch = whole_squares(min(x.span(columns), x.length.constant or _WIDEST_STRIP))
        rows = max((_STAGED_WORDS // (depth * pitch) - y.reach) // y.stride + 1, 0)
        if filters:
            rows = min(rows, _SUMS_WORDS // (columns * whole_squares(filters)))
        return Patches(min(rows, y.place.extent.constant or rows), columns, pitch)


class _Scratch(NamedTuple):
    staged: Pointer
    ring: Pointer
    convolved: Pointer
    sums: Pointer
    widening_weights: Pointer
    window_weights: Pointer
    projection_weights: Pointer


class _Task(NamedTuple):
    """A chunk of channels, on a patch."""

    channels: Block
    rows: Block
    columns: Block
    is_first: Register
    """Of this thread's chunks."""
    scratch: _Scratch


@dataclass(frozen=True)
class Expansion(Kernel):
    """Images are cut into equal upright strips, and a patch is some rows of one."""

    batch: Var
    patches: Patches
    widening: Widening
    window: Window
    projection: Projection | None
    epilogue: Epilogue
    """Of the last convolution."""

    @property
    def work(self) -> Index:
        window, filters = self.window, self.projection.filters if self.projection else 0
        elements = self.batch.extent * window.chunks.channel.extent * window.pixel.extent
        return elements * (self.widening.weights.depth + window.weights.depth + filters)

    @property
    def _line_words(self) -> int:
        pixels = self.window.x.span(self.patches.columns + self.window.pixels) + self.widening.pixels
        return pixels * self.window.chunks.words

    @property
    def _scratch_words(self) -> list[int]:
        """For each part of `_Scratch`."""
        patches, window, words = self.patches, self.window, self.window.chunks.words
        depth, filters = self.widening.weights.depth, self.projection.pitch if self.projection else 0
        return [
            window.y.span(patches.rows) * depth * patches.pitch + _SQUARE,
            window.y.reach * self._line_words,
            (max(_GROUP_PIXELS, patches.columns) + _SQUARE) * words,
            (patches.rows * patches.columns + _SQUARE) * filters,
            whole_squares(depth) * words,
            whole_squares(window.weights.depth) * words,
            2 * filters * words,  # The last panel has the full pitch.
        ]

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return [number(4 * words) for words in self._scratch_words]

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        """A task for each thread: smaller ones would compute the lines at their edges again and again."""
        with worker.tasks(worker.threads) as chunk, ev.fn.loop(chunk.start, chunk.stop) as part:
            self._emit_part(ev, _Scratch(*worker.scratch), part, worker.threads)

    def _emit_part(self, ev: Evaluator, scratch: _Scratch, part: Register, parts: Register) -> None:
        fn, window, words = ev.fn, self.window, self.window.chunks.words
        height, width, count = (
            ev.index(axis.extent) for axis in (window.y.place, window.x.place, window.chunks.channel)
        )
        strips = width.ceil_div(self.patches.columns)
        across, all_rows = width.ceil_div(strips.max(1)), ev.index(self.batch.extent) * strips * height
        chunks = count.ceil_div(words)
        abreast = fn.integer(1) if self.projection else _parts_abreast(chunks, all_rows, parts)
        own = equal_part(chunks, part % abreast, abreast).scaled(words, count)
        with (
            even_blocks(equal_part(all_rows, part // abreast, parts // abreast), height, self.patches.rows) as (
                strip,
                rows,
            ),
            ev.bind({self.batch: strip // strips}),
            fn.blocks(own.start, own.stop, words) as (channel, channels),
        ):
            left = strip % strips * across
            patch = rows, Block(left, across.min(width - left))
            self._emit_task(ev, _Task(Block(channel, channels), *patch, channel.eq(own.start), scratch))

    def _emit_task(self, ev: Evaluator, task: _Task) -> None:
        fn, (channels, rows, columns, _, scratch) = ev.fn, task
        words, width = self.window.chunks.words, ev.index(self.window.x.place.extent)
        self.widening.weights.pack(ev, channels, scratch.widening_weights, words)
        self.window.weights.pack(ev, channels, scratch.window_weights, words)
        if self.projection:
            self.projection.pack(ev, channels, scratch.projection_weights)

        # A group's pixels must follow each other in the result.
        group = fn.select(columns.length.eq(width), (fn.integer(_GROUP_PIXELS) // width).max(1), 1)
        with fn.blocks(rows.start, rows.stop, group) as (top, height):
            pixels, ahead = Block(top * width + columns.start, height * columns.length), Lookahead(fn)
            if not self.projection:
                self.epilogue.announce(ev, ahead, pixels, channels)
            with fn.when(top.eq(rows.start)):
                for weights in (self.widening.weights, self.window.weights):
                    weights.announce(ev, ahead, Block(channels.stop, channels.length))
            fetch = ahead.one_by_one()
            with fn.loop(0, height) as n:
                self._emit_row(ev, task, top + n, scratch.convolved + n * columns.length * words, fetch)
            if self.projection:
                self._project(ev, task, self.projection, pixels, top)
            else:
                self._store(ev, pixels, channels, scratch.convolved, words)

    def _emit_row(self, ev: Evaluator, task: _Task, row: Register, out: Pointer, fetch: Callable[[], None]) -> None:
        fn, y, top = ev.fn, self.window.y, row * self.window.y.stride
        held = fn.select(row.eq(task.rows.start), 0, max(y.reach - y.stride, 0))
        with fn.loop(top + held, top + y.reach) as padded_y:
            self._widen(ev, task, padded_y, fetch)

        def line(tap: Register) -> Pointer:
            return self._line(task, top + tap * y.dilation)

        pixels = Block(row * ev.index(self.window.x.place.extent) + task.columns.start, task.columns.length)
        self.window.convolve(ev, task.channels, pixels, line, task.scratch.window_weights, out)

    def _line(self, task: _Task, padded_y: Register) -> Pointer:
        return task.scratch.ring + padded_y.binary("urem", self.window.y.reach) * self._line_words

    def _widen(self, ev: Evaluator, task: _Task, padded_y: Register, fetch: Callable[[], None]) -> None:
        """Put one line of the depthwise convolution's input in the ring, with its padding."""
        fn, widening, y, x, words = ev.fn, self.widening, self.window.y, self.window.x, self.window.chunks.words
        line, origin = self._line(task, padded_y), task.columns.start * x.stride - x.padding
        length = (task.columns.length - 1) * x.stride + x.reach
        start, stop = ((edge - origin).max(0).min(length) for edge in (fn.integer(0), ev.index(x.length)))
        stop = fn.select((padded_y - y.padding).compare("ult", ev.index(y.length)), stop, start)
        with fn.when(start < stop), ev.bind({widening.y: padded_y - y.padding}):
            inside = Block(origin + start, stop - start)
            staged = task.scratch.staged + (padded_y - task.rows.start * y.stride) * (
                widening.weights.depth * widening.pitch
            )
            with fn.when(task.is_first):
                widening.stage(ev, inside, staged)
            widening.multiply(
                ev, task.channels, inside, staged, task.scratch.widening_weights, line + start * words, fetch
            )
        # Spare pixels are computed and dropped, but stale bits in them could be denormals, which are slow.
        spare = task.columns.length.round_up(self.window.pixels) - task.columns.length
        for first, last in ((fn.integer(0), start), (stop, length + spare * x.stride)):
            with fn.loop(first * words, last * words, fn.isa.lanes) as word:
                (line + word).store(fn.constant(0, "float", fn.isa.lanes))

    def _project(self, ev: Evaluator, task: _Task, projection: Projection, pixels: Block, top: Register) -> None:
        fn, scratch, ahead = ev.fn, task.scratch, Lookahead(ev.fn)
        filters = Block(fn.integer(0), fn.integer(projection.filters))
        sums = scratch.sums + (top - task.rows.start) * task.columns.length * projection.pitch
        is_last = task.channels.stop.eq(ev.index(projection.chunks.channel.extent))
        with fn.when(is_last):
            self.epilogue.announce(ev, ahead, pixels, filters)
        projection.multiply(task.channels, pixels.length, scratch.convolved, scratch.projection_weights, sums, ahead)
        with fn.when(is_last):
            self._store(ev, pixels, filters, sums, projection.pitch)

    def _store(self, ev: Evaluator, pixels: Block, channels: Block, sums: Pointer, pitch: int) -> None:
        with ev.fn.blocks(0, pixels.length, tuning.CHUNK_ROWS) as (first, count):
            chunk = Block(pixels.start + first, count)
            self.epilogue.store(ev, chunk, channels, sums + first * pitch, ev.fn.integer(pitch))


def _parts_abreast(chunks: Register, rows: Register, parts: Register) -> Register:
    """How many parts the channels are cut into, in the grid of parts whose slowest finishes first."""
    fn = rows.fn
    best, least = Variable(fn.integer(1)), Variable(fn.integer(2**62))
    with fn.loop(1, parts + 1) as abreast:
        width, height = chunks.ceil_div(abreast) * fn.isa.lanes, rows.ceil_div(parts // abreast)
        cost = width * (height + _CHUNK_COST) + height * _ROW_COST
        with fn.when((parts % abreast).eq(0) & (cost < least.get())):
            best.set(abreast)
            least.set(cost)
    return best.get()
