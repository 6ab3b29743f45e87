"""The convolutions of an expansion, each on a line of pixels and a chunk of channels.

A line is laid out [pixel][channel]. With vectors along the channels, strides and padding need no shuffles or masks, and
an epilogue runs on sums that are still in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Emitter, Span
from fxlower.executors.native.codegen.function import Pointer, Value, Variable
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.codegen.target import Target
from fxlower.executors.native.expr.elements import Accumulator, Expr, substitute
from fxlower.executors.native.expr.index import Var, flatten
from fxlower.executors.native.expr.terms import Term, find
from fxlower.executors.native.kernels.depthwise import Sliding
from fxlower.executors.native.kernels.packing import Block, Packer, Panels
from fxlower.executors.native.micro.gemm import Multiply, Scalars, Unit

_AVX2_ROUND = 4
"""The most steps of the depth for one prefetch. A step of a narrow tile is too short to hide it."""


def tile_pixels(target: Target, width: int | None) -> int:
    """As many as the registers allow, but a known width is cut into equal tiles."""
    most = 8 if target.has_avx512 else 6
    return math.ceil(width / math.ceil(width / most)) if width else most


@dataclass(frozen=True)
class Chunks:
    """How the channels are cut."""

    channel: Var
    words: int
    """The channels of a whole chunk, which is also the step from one pixel of a line to the next."""

    @staticmethod
    def of(target: Target, channel: Var) -> Chunks:
        """As wide as the registers allow, unless narrower ones leave fewer vectors empty."""
        widths = (3, 2) if target.has_avx512 else (2,)
        vectors = math.ceil((channel.extent.constant or 0) / target.lanes)
        return Chunks(channel, target.lanes * (1 if vectors == 1 else min(widths, key=lambda width: -vectors % width)))

    def finish(
        self,
        em: Emitter,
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
        with em.vector(self.channel, channels.start, None if is_whole else em.fn.first_lanes(channels.length.max(0))):
            em.hoist([value])
            for n, total in enumerate(sums):
                known: dict[Term, Value] = dict.fromkeys(find(Accumulator, [value]), total.get())
                with em.bind(known | {axis: pixels.start + (pixels.length - 1).min(n)}):
                    (out + n * self.words).store(em(value).splat(em.lanes))


@dataclass(frozen=True)
class Weights:
    """A convolution's weights, which are transposed to [depth][channel] for each chunk."""

    packer: Packer
    depth: int

    def pack(self, em: Emitter, channels: Block, out: Pointer, words: int) -> None:
        depth = Block(em.fn.integer(0), em.fn.integer(self.depth))
        self.packer.pack(em, depth, channels, Panels(out, em.fn.integer(words), depth.length))

    def announce(self, em: Emitter, ahead: Lookahead, channels: Block) -> None:
        self.packer.announce_columns(em, ahead, Block(em.fn.integer(0), em.fn.integer(self.depth)), channels)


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

    def stage(self, em: Emitter, columns: Block, out: Pointer) -> None:
        """Copy the elements of a line to [depth][pitch], from where every chunk broadcasts them."""
        axes = self.depth_axes
        depth = flatten(tuple(axis.index for axis in axes), tuple(axis.extent for axis in axes))
        # With the channels innermost, the masks for the padding are made once for all.
        with (
            em.vectors(Span(self.x, columns.start, columns.stop, -columns.start), aligned=False) as column,
            em.whole_nest(axes[::-1], [self.element]) as channels,
            em.steps(channels),
        ):
            assert em.mask is not None
            (out + em.index(depth) * self.pitch + column).store(em.fn.select(em.mask, em(self.element), 0))
            em.prefetch(substitute(self.element, self.y, self.y.index + 1))

    def multiply(
        self,
        em: Emitter,
        channels: Block,
        columns: Block,
        staged: Pointer,
        weights: Pointer,
        out: Pointer,
        fetch: Callable[[], None],
    ) -> None:
        """It writes whole tiles, and calls `fetch` all along their depth."""
        fn, lanes, words = em.fn, em.fn.target.lanes, self.chunks.words
        most = 1 if fn.target.has_avx512 else _AVX2_ROUND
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
                self.chunks.finish(em, self.value, channels.after(lane), self.x, columns.after(first), sums, place)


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
        em: Emitter,
        channels: Block,
        pixels: Block,
        line: Callable[[Value], Pointer],
        weights: Pointer,
        out: Pointer,
    ) -> None:
        """`line` finds the padded input for a row of the window. Whole tiles are read and written."""
        fn, lanes, words, x = em.fn, em.fn.target.lanes, self.chunks.words, self.x
        offsets = range(0, x.reach, x.dilation)
        with fn.loop(0, pixels.length, self.pixels) as first, fn.loop(0, channels.length, lanes) as lane:
            sums = [Variable(fn.constant(0, "float", lanes)) for _ in range(self.pixels)]
            with fn.loop(0, em.index(self.y.tap.extent)) as row:
                inputs = line(row) + first * (x.stride * words) + lane
                for tap, offset in enumerate(offsets):
                    weight = (weights + (row * len(offsets) + tap) * words + lane).load(lanes)
                    for pixel, total in enumerate(sums):
                        total.set((inputs + (pixel * x.stride + offset) * words).load(lanes).fma(weight, total.get()))
            place = out + first * words + lane
            self.chunks.finish(em, self.value, channels.after(lane), self.pixel, pixels.after(first), sums, place)


@dataclass(frozen=True)
class Projection:
    """The pointwise convolution, whose sums are [pixel][pitch]. A chunk's channels are a part of its depth."""

    chunks: Chunks
    weights: Packer
    filters: int
    pitch: int

    helper = Multiply(Scalars.F32, Unit.DEPTH)

    def pack(self, em: Emitter, channels: Block, out: Pointer) -> None:
        filters = Block(em.fn.integer(0), em.fn.integer(self.filters))
        self.weights.pack(em, channels, filters, Panels.of(out, filters.length, channels.length))

    def multiply(
        self, channels: Block, pixels: Value, lines: Pointer, weights: Pointer, sums: Pointer, ahead: Lookahead
    ) -> None:
        """It adds to the sums, unless the chunk is the first."""
        fn, filters = pixels.fn, pixels.fn.integer(self.filters)
        left = lines, self.chunks.words, 1, pixels
        right = weights, Panels.of(weights, filters, channels.length).pitch, filters.ceil_div(fn.target.lanes)
        self.helper.call(fn, *left, *right, channels.length, sums, self.pitch, channels.start, *ahead.arguments())
