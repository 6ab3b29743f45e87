"""The convolutions of an expansion, each on a line of pixels and a chunk of channels.

A line is laid out [pixel][channel]. With vectors along the channels, strides and padding need no shuffles or masks, and
an epilogue runs on sums that are still in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Evaluator, Span
from fxlower.executors.native.codegen.function import Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.expr.elements import Accumulator, Expr, substitute
from fxlower.executors.native.expr.index import Var, flatten
from fxlower.executors.native.expr.terms import Term, find
from fxlower.executors.native.kernels.depthwise import Sliding
from fxlower.executors.native.kernels.packing import Packer, Panels
from fxlower.executors.native.kernels.tasks import (
    Block,
)
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.operands import Rows, Sums, Unit
from fxlower.executors.native.micro.table import widening

_MANY_REGISTERS = 32
_NARROW_ROUND = 4
"""The most steps of the depth for one prefetch. A step of a narrow tile is too short to hide it."""


def tile_pixels(isa: Isa, width: int | None) -> int:
    """As many as the registers allow, but a known width is cut into equal tiles."""
    most = 8 if isa.registers >= _MANY_REGISTERS else 6
    return math.ceil(width / math.ceil(width / most)) if width else most


@dataclass(frozen=True)
class Chunks:
    """How the channels are cut."""

    channel: Var
    words: int
    """The channels of a whole chunk, which is also the step from one pixel of a line to the next."""

    @staticmethod
    def of(isa: Isa, channel: Var) -> Chunks:
        """As wide as the registers allow, unless narrower ones leave fewer vectors empty."""
        widths = (3, 2) if isa.registers >= _MANY_REGISTERS else (2,)
        vectors = math.ceil((channel.extent.constant or 0) / isa.lanes)
        return Chunks(channel, isa.lanes * (1 if vectors == 1 else min(widths, key=lambda width: -vectors % width)))

    def finish(
        self,
        ev: Evaluator,
        value: Expr,
        channels: Block,
        axis: Var,
        pixels: Block,
        sums: Sequence[Variable],
        out: Pointer,
    ) -> None:
        """Store an epilogue for the first vector of the channels. Sums past the last of the pixels repeat its place."""
        count = self.channel.extent.constant
        is_whole = count is not None and count % self.words == 0
        with ev.vector(self.channel, channels.start, None if is_whole else ev.fn.first_lanes(channels.length.max(0))):
            ev.hoist([value])
            for n, total in enumerate(sums):
                known: dict[Term, Register] = dict.fromkeys(find(Accumulator, [value]), total.get())
                with ev.bind(known | {axis: pixels.start + (pixels.length - 1).min(n)}):
                    (out + n * self.words).store(ev(value).splat(ev.lanes))


@dataclass(frozen=True)
class Weights:
    """A convolution's weights, which are transposed to [depth][channel] for each chunk."""

    packer: Packer
    depth: int

    def pack(self, ev: Evaluator, channels: Block, out: Pointer, words: int) -> None:
        depth = Block(ev.fn.integer(0), ev.fn.integer(self.depth))
        self.packer.pack(ev, depth, channels, Panels(widening(ev.fn.isa), out, ev.fn.integer(words), depth.length))

    def announce(self, ev: Evaluator, ahead: Lookahead, channels: Block) -> None:
        self.packer.announce_columns(ev, ahead, Block(ev.fn.integer(0), ev.fn.integer(self.depth)), channels)


@dataclass(frozen=True)
class Widening:
    """The dense convolution: `value` of the sum over the depth of element * weight, at [channel, y, x]."""

    chunks: Chunks
    y: Var
    x: Var
    depth_axes: tuple[Var, ...]
    element: Expr
    weights: Weights
    value: Expr
    pixels: int
    """Of a tile."""
    pitch: int
    """Of the staged elements."""

    def stage(self, ev: Evaluator, columns: Block, out: Pointer) -> None:
        """Copy the elements of a line to [depth][pitch], from where every chunk broadcasts them."""
        axes = self.depth_axes
        depth = flatten(tuple(axis.index for axis in axes), tuple(axis.extent for axis in axes))
        # With the channels innermost, the masks for the padding are made once for all.
        with (
            ev.vectors(Span(self.x, columns.start, columns.stop, -columns.start), aligned=False) as column,
            ev.whole_nest(axes[::-1], [self.element]) as channels,
            ev.steps(channels),
        ):
            assert ev.mask is not None
            (out + ev.index(depth) * self.pitch + column).store(ev.fn.select(ev.mask, ev(self.element), 0))
            ev.prefetch(substitute(self.element, self.y, self.y.index + 1))

    def multiply(
        self,
        ev: Evaluator,
        channels: Block,
        columns: Block,
        staged: Pointer,
        weights: Pointer,
        out: Pointer,
        fetch: Callable[[], None],
    ) -> None:
        """It writes whole tiles, and calls `fetch` all along their depth."""
        fn, lanes, words = ev.fn, ev.fn.isa.lanes, self.chunks.words
        most = 1 if fn.isa.registers >= _MANY_REGISTERS else _NARROW_ROUND
        unrolled = max(steps for steps in range(1, most + 1) if self.weights.depth % steps == 0)
        with fn.loop(0, columns.length, self.pixels) as first:
            zero = fn.constant(0, "float", lanes)
            totals = {lane: [Variable(zero) for _ in range(self.pixels)] for lane in range(0, words, lanes)}
            with fn.loop(0, self.weights.depth, unrolled) as k:
                fetch()
                left, right = staged + first + k * self.pitch, weights + k * words
                for step in range(unrolled):
                    vectors = [(right + (step * words + lane)).load(lanes) for lane in totals]
                    for pixel in range(self.pixels):
                        scalar = (left + (step * self.pitch + pixel)).load().splat(lanes)
                        for vector, sums in zip(vectors, totals.values(), strict=True):
                            sums[pixel].set(scalar.fma(vector, sums[pixel].get()).pinned())
            for lane, sums in totals.items():
                place = out + first * words + lane
                self.chunks.finish(ev, self.value, channels.after(lane), self.x, columns.after(first), sums, place)


@dataclass(frozen=True)
class Window:
    """The depthwise convolution: `value` of the sum over the taps, at [channel, pixel]."""

    chunks: Chunks
    y: Sliding
    x: Sliding
    pixel: Var
    weights: Weights
    value: Expr
    pixels: int
    """Of a tile."""

    def convolve(
        self,
        ev: Evaluator,
        channels: Block,
        pixels: Block,
        line: Callable[[Register], Pointer],
        weights: Pointer,
        out: Pointer,
    ) -> None:
        """`line` finds the padded input for a row of the window. Whole tiles are read and written."""
        fn, lanes, words, x = ev.fn, ev.fn.isa.lanes, self.chunks.words, self.x
        offsets = range(0, x.reach, x.dilation)
        with fn.loop(0, pixels.length, self.pixels) as first, fn.loop(0, channels.length, lanes) as lane:
            sums = [Variable(fn.constant(0, "float", lanes)) for _ in range(self.pixels)]
            with fn.loop(0, ev.index(self.y.tap.extent)) as row:
                inputs = line(row) + first * (x.stride * words) + lane
                for tap, offset in enumerate(offsets):
                    weight = (weights + (row * len(offsets) + tap) * words + lane).load(lanes)
                    for pixel, total in enumerate(sums):
                        total.set((inputs + (pixel * x.stride + offset) * words).load(lanes).fma(weight, total.get()))
            place = out + first * words + lane
            self.chunks.finish(ev, self.value, channels.after(lane), self.pixel, pixels.after(first), sums, place)


@dataclass(frozen=True)
class Projection:
    """The pointwise convolution, whose sums are [pixel][pitch]. A chunk's channels are a part of its depth."""

    chunks: Chunks
    weights: Packer
    filters: int
    pitch: int

    def pack(self, ev: Evaluator, channels: Block, out: Pointer) -> None:
        filters = Block(ev.fn.integer(0), ev.fn.integer(self.filters))
        self.weights.pack(ev, channels, filters, Panels.of(widening(ev.fn.isa), out, filters.length, channels.length))

    def multiply(
        self, channels: Block, pixels: Register, lines: Pointer, weights: Pointer, sums: Pointer, ahead: Lookahead
    ) -> None:
        """It adds to the sums, unless the chunk is the first."""
        fn, filters = pixels.fn, pixels.fn.integer(self.filters)
        micro, left = widening(fn.isa), Rows(lines, fn.integer(self.chunks.words), fn.integer(1), pixels)
        right = Panels.of(micro, weights, filters, channels.length).block(
            filters.ceil_div(fn.isa.lanes), channels.length
        )
        out = Sums(sums, fn.integer(self.pitch), channels.start)
        MultiplyBlock(micro, Unit.DEPTH).call(fn, left, right, out, ahead.wanted())
