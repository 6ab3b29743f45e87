"""3x3 convolutions by Winograd's F(2x2, 3x3), which needs 16 products for a tile of four outputs instead of 36.

Its transforms only add, subtract and halve, so it rounds about as little as the direct sum. The filters are transformed
a block at a time on every call, which keeps the rule that weights are read in place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from fxlower.executors.native.builder import Function, Pointer, Value
from fxlower.executors.native.emitter import Emitter, Span
from fxlower.executors.native.expr import Expr, Load, split_folds
from fxlower.executors.native.index import Index, Var
from fxlower.executors.native.jit import Routine
from fxlower.executors.native.kernel import Kernel, Worker, even_blocks
from fxlower.executors.native.lookahead import Lookahead
from fxlower.executors.native.packing import Block
from fxlower.executors.native.product import Matrix
from fxlower.executors.native.target import Target
from fxlower.executors.native.tiles import CHUNK_ROWS, Multiply, Scalars, Stragglers, most_stragglers

CHANNEL_MULTIPLE = 16
_TAPS, _PRODUCTS = 9, 16
_DEPTH = 128
"""Input channels whose filters are transformed at a time."""
_WIDEST_PANEL = 80
_STAGGER = 16
"""Words between the planes of the sixteen products, which would otherwise share cache sets."""
_PACKING_COST, _STREAMING_COST = 12, 6

_FILTER_PLANE = CHUNK_ROWS * _DEPTH + _STAGGER
_SUMS_PLANE = CHUNK_ROWS * _WIDEST_PANEL + _STAGGER
_MULTIPLY, _STRAGGLERS = Multiply(Scalars.F32, unit_depth=True), Stragglers(Scalars.F32)

Square = list[list[Value]]


def _both_ways(transform: Callable[..., list[Value]], square: Square) -> Square:
    """Apply a transform along the rows, and then down the columns."""
    columns = zip(*(transform(*row) for row in square), strict=True)
    return [list(row) for row in zip(*(transform(*column) for column in columns), strict=True)]


def _of_inputs(d0: Value, d1: Value, d2: Value, d3: Value) -> list[Value]:
    return [d0 - d2, d1 + d2, d2 - d1, d1 - d3]


def _of_filter(g0: Value, g1: Value, g2: Value) -> list[Value]:
    """The middle two are left doubled; `_of_products` halves them for free."""
    outer = g0 + g2
    return [g0, outer + g1, outer - g1, g2]


def _of_products(m0: Value, m1: Value, m2: Value, m3: Value) -> list[Value]:
    return [(m1 + m2).fma(0.5, m0), (m1 - m2).fma(0.5, -m3)]


def _every_third(a: Value, b: Value, c: Value) -> list[Value]:
    """Of the elements of three vectors, those at 0, 1 and 2 modulo 3."""
    lanes, phases = a.lanes, []
    for phase in range(3):
        sources = range(phase, 3 * lanes, 3)
        early = a.shuffle([source % (2 * lanes) for source in sources], b)
        phases.append(early.shuffle([n if s < 2 * lanes else s - lanes for n, s in enumerate(sources)], c))
    return phases


@dataclass(frozen=True)
class TransformFilters(Routine):
    """From [row][channel][3][3] to [16][row][channel]."""

    def emit(self, fn: Function) -> None:
        filters, row_stride = fn.pointer_parameter("float"), fn.integer_parameter()
        rows, channels = fn.integer_parameter(), fn.integer_parameter()
        out, lanes = fn.pointer_parameter("float"), fn.target.lanes
        with fn.loop(0, rows) as row, fn.loop(0, channels, lanes) as channel:
            taps = [(filters + row * row_stride + channel * _TAPS + n * lanes).load(lanes) for n in range(_TAPS)]
            by_column = zip(*(_every_third(*taps[n : n + 3]) for n in range(0, _TAPS, 3)), strict=True)
            square = [list(row) for row in zip(*(_every_third(*column) for column in by_column), strict=True)]
            for n, value in enumerate(value for line in _both_ways(_of_filter, square) for value in line):
                (out + n * _FILTER_PLANE + row * channels + channel).store(value)


@dataclass(frozen=True)
class Windows:
    """A 3x3 convolution, whose result is at [image, filter, y, x]."""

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


@dataclass(frozen=True)
class Winograd(Kernel):
    """The tiles of an image are the columns of sixteen products, taken a panel at a time."""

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
        inputs = self.conv.channel.extent * _WIDEST_PANEL * 2 + _STAGGER
        return (inputs + _FILTER_PLANE + _SUMS_PLANE) * (4 * _PRODUCTS)

    def helpers(self, target: Target) -> Sequence[Routine]:
        return [TransformFilters(), _MULTIPLY, _STRAGGLERS]

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        fn, lanes = em.fn, em.fn.target.lanes
        across = em.index(self.conv.x.extent).ceil_div(2)
        tiles = across * em.index(self.conv.y.extent).ceil_div(2)
        spare = tiles % lanes
        stragglers = fn.select((tiles > lanes) & (spare <= most_stragglers(fn.target)), spare, 0)
        vectors = (tiles - stragglers).ceil_div(lanes)
        units, rows = em.index(self.conv.image.extent) * vectors, em.index(self.conv.filter.extent)
        (first, last), (top, bottom) = worker.share_grid(units, rows, 2, _PACKING_COST, _STREAMING_COST, stragglers)
        with (
            fn.when(top < bottom),
            even_blocks(first, last, vectors, fn.target.tile_vectors) as (image, vector, taken),
        ):
            is_last = (vector + taken).eq(vectors)
            block = Block(vector * lanes, fn.select(is_last, tiles - vector * lanes, taken * lanes))
            with em.bind({self.conv.image: image}):
                self._emit_panel(em, worker.scratch, Block(top, bottom - top), block, taken, across)

    def _emit_panel(self, em: Emitter, sums: Pointer, rows: Block, tiles: Block, vectors: Value, across: Value) -> None:
        fn, lanes = em.fn, em.fn.target.lanes
        channels, row_stride = em.index(self.conv.channel.extent), em.index(self.filters.row_stride)
        pitch, stragglers = tiles.length.round_up(lanes), (tiles.length - vectors * lanes).max(0)
        transformed = sums + _PRODUCTS * _SUMS_PLANE
        inputs, plane = transformed + _PRODUCTS * _FILTER_PLANE, channels * pitch + _STAGGER
        spare = inputs + plane * _PRODUCTS
        self._transform_inputs(em, tiles, across, inputs, pitch, plane)
        with fn.loop(0, _PRODUCTS) as n, fn.loop(0, stragglers) as column, fn.loop(0, channels) as channel:
            source = inputs + n * plane + channel * pitch + vectors * lanes + column
            first = channel // _DEPTH * _DEPTH
            place = (n * channels + first) * stragglers + column * (channels - first).min(_DEPTH) + channel - first
            (spare + place).store(source.load())

        with fn.blocks(rows.start, rows.stop, CHUNK_ROWS) as (row, height):
            with fn.blocks(0, channels, _DEPTH) as (k, depth):
                filters = em.address(self.filters.first) + row * row_stride + k * _TAPS
                TransformFilters().call(fn, filters, row_stride, height, depth, transformed)
                is_last = k + depth >= channels
                upcoming = filters + fn.select(is_last, height * row_stride - k * _TAPS, depth * _TAPS)
                with fn.loop(0, _PRODUCTS) as n:
                    ahead, panel = Lookahead(fn), inputs + n * plane + k * pitch
                    with fn.loop(n * (CHUNK_ROWS // _PRODUCTS), (n + 1) * (CHUNK_ROWS // _PRODUCTS)) as line:
                        ahead.add(upcoming + line * row_stride, depth * (_TAPS * 4))
                    left, out = (transformed + n * _FILTER_PLANE, depth, 1, height), sums + n * _SUMS_PLANE
                    _MULTIPLY.call(fn, *left, panel, pitch, vectors, depth, out, pitch, k, *ahead.arguments())
                    right = spare + (n * channels + k) * stragglers, stragglers, depth
                    _STRAGGLERS.call(fn, *left, *right, out + vectors * lanes, pitch, k)
            with fn.loop(0, height) as n, em.bind({self.conv.filter: row + n}, [self.value]):
                self._store(em, tiles, across, sums + n * pitch)

    def _transform_inputs(
        self, em: Emitter, tiles: Block, across: Value, out: Pointer, pitch: Value, plane: Value
    ) -> None:
        fn, lanes = em.fn, em.fn.target.lanes
        channels = em.index(self.conv.channel.extent)
        # Spare lanes are computed and dropped, but stale bits in them could be denormals, which are slow.
        with fn.when(tiles.length < pitch), fn.loop(0, _PRODUCTS) as n, fn.loop(0, channels) as channel:
            (out + n * plane + (channel + 1) * pitch + -lanes).store(fn.constant(0, "float", lanes))

        def read(y: Value, x: Value) -> Value:
            with em.bind({self.conv.padded_y: y}), em.vector(self.conv.padded_x, x, None):
                return em(self.conv.element).splat(lanes)

        with (
            _runs(tiles, across) as (y, run),
            fn.loop(run.start, run.stop, lanes) as x,
            fn.loop(0, channels) as channel,
            em.bind({self.conv.channel: channel}),
        ):
            # Four vectors of each line hold, at their even and odd places, the four columns of the tiles.
            lines = [[read(2 * y + dy, 2 * x + dx) for dx in (0, lanes, 2, lanes + 2)] for dy in range(4)]
            mixed = zip(*(_of_inputs(*column) for column in zip(*lines, strict=True)), strict=True)
            place, mask = out + channel * pitch + (y * across + x - tiles.start), fn.first_lanes(run.stop - x)
            for row, (a, b, c, d) in enumerate(mixed):
                columns = (p.shuffle(range(odd, 2 * lanes, 2), q) for p, q in ((a, b), (c, d)) for odd in (0, 1))
                for column, value in enumerate(_of_inputs(*columns)):
                    (place + plane * (4 * row + column)).store(value, mask)

    def _store(self, em: Emitter, tiles: Block, across: Value, sums: Pointer) -> None:
        """Finish one output channel."""
        fn, lanes = em.fn, em.fn.target.lanes
        line_words = 2 * _WIDEST_PANEL + lanes
        staged = fn.allocate("float", 2 * line_words)
        with fn.loop(0, tiles.length, lanes) as tile:
            products = [[(sums + (4 * i + j) * _SUMS_PLANE + tile).load(lanes) for j in range(4)] for i in range(4)]
            for line, (even, odd) in enumerate(_both_ways(_of_products, products)):
                pixels = even.shuffle([n // 2 + n % 2 * lanes for n in range(2 * lanes)], odd)
                (staged + line * line_words + 2 * tile).store(pixels)
        height, width = em.index(self.conv.y.extent), em.index(self.conv.x.extent)
        with (
            _runs(tiles, across) as (row, run),
            fn.loop(2 * row, (2 * row + 2).min(height)) as y,
            em.bind({self.conv.y: y}),
            em.vectors(
                Span(self.conv.x, 2 * run.start, (2 * run.stop).min(width), 2 * (row * across - tiles.start)),
                aligned=False,
            ) as place,
        ):
            em.finish(self.out, self.value, (staged + (y & 1) * line_words + place).load(lanes))


@contextmanager
def _runs(tiles: Block, across: Value) -> Iterator[tuple[Value, Block]]:
    """Loop over the rows of tiles that a block touches, with the block's part of each."""
    with across.fn.loop(tiles.start // across, tiles.stop.ceil_div(across)) as row:
        start = (tiles.start - row * across).max(0)
        yield row, Block(start, (tiles.stop - row * across).min(across) - start)
