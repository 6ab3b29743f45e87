"""A shallow convolution that feeds a depthwise one, as in an inverted residual block.

Both do little work for each element, so what lies between them would cost more to move than to compute. Here it is
made a tile at a time, in scratch memory, and never leaves the core that needs it:

    for each band of rows that is this thread's:
        pack the band of the input
        for each few channels:
            multiply into the tile, run the first epilogue there, and convolve it
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from fxlower.executors.native import index as ix
from fxlower.executors.native.builder import Pointer, Value
from fxlower.executors.native.depthwise import Depthwise, Taps
from fxlower.executors.native.emitter import Emitter
from fxlower.executors.native.expr import SCRATCH, Expr, Load
from fxlower.executors.native.index import ONE, UNBOUNDED, Index, Var, number
from fxlower.executors.native.jit import Routine
from fxlower.executors.native.kernel import Kernel, Worker, equal_part, even_blocks
from fxlower.executors.native.packing import Block
from fxlower.executors.native.product import Factors, Product
from fxlower.executors.native.target import Target
from fxlower.executors.native.terms import Rewriter, Term
from fxlower.executors.native.tiles import CHUNK_ROWS, TILE_ROWS

_MOST_INPUT_ROWS = 32
_GRANULE = 2
"""Channels, as a product's tiles take them."""
_TILE_WORDS = 8192
"""A tile fits in L1, unless its fewest channels need more."""
_DEEPEST = 256
_MOST_REPEATED_DEPTH = 8
"""The rows that two bands share are computed twice. This bounds the products that it adds for each element."""
_ROUNDING = 64
"""The most that whole panels or transposed squares add to an axis."""

_IMAGE, _FIRST_CHANNEL, _FIRST_PLANE, _FIRST_ROW, _ROWS, _PITCH = (
    Var(name, UNBOUNDED) for name in ("image", "first_channel", "first_plane", "first_row", "rows", "pitch")
)
"""The tile in hand. Its rows are those of the depthwise input, and its pitch is from one channel to the next."""


def fits(factors: Factors, written: Index, taps: Taps, read: Load) -> bool:
    """Whether the product's rows are the planes that the depthwise convolution reads, given where both find them."""
    axes, y, x = (factors.batch, factors.row, factors.column), taps.y, taps.x
    return (
        written == ix.flatten(tuple(axis.step for axis in axes), tuple(axis.extent for axis in axes))
        and read.dtype.itemsize <= 4  # Each element takes the place of its sum.
        and read.offset == (taps.plane.step * y.length + y.source) * x.length + x.source
        and factors.batch.extent * factors.row.extent == taps.plane.extent
        and factors.column.extent == y.length * x.length
        and not factors.transposed
    )


def pays(factors: Factors, taps: Taps) -> bool:
    depth, own_rows = factors.depth.extent.constant, _band_rows(taps) * taps.y.stride
    shared_rows = 0 if _is_one_band(taps) else taps.y.reach - taps.y.stride
    return depth is not None and depth <= _DEEPEST and depth * shared_rows <= _MOST_REPEATED_DEPTH * own_rows


def _band_rows(taps: Taps) -> int:
    """The most that a band has, of the result."""
    tiles = max(_MOST_INPUT_ROWS // (taps.tile_rows * taps.y.stride), 1)
    return tiles * taps.tile_rows


def _is_one_band(taps: Taps) -> bool:
    return taps.y.place.extent.constant in range(_band_rows(taps) + 1)


@dataclass(frozen=True)
class Expansion(Kernel):
    images: Index
    product: Product
    """Fills the tile. Its columns are the pixels of the band."""
    depthwise: Depthwise
    """Reads the tile."""

    @staticmethod
    def of(target: Target, factors: Factors, element: Expr, depthwise: Depthwise) -> Expansion:
        """`element` is the product's, after its epilogue. `depthwise` loads it as if scratch memory held it whole."""
        taps = depthwise.taps
        pitch, width = _PITCH.index, taps.x.length
        top, rows = (ix.ZERO, taps.y.length) if _is_one_band(taps) else (_FIRST_ROW.index, _ROWS.index)
        row, column = factors.row, Var("n", rows * width)
        places: dict[Term, Term] = {factors.batch: _IMAGE.index, factors.column: top * width + column.index}
        in_band = Rewriter(places.get)
        part = Factors(Var("b", ONE), row, column, factors.depth, in_band(factors.scalars), in_band(factors.vectors))
        out = Load(SCRATCH, element.dtype, (row.index - _FIRST_CHANNEL.index) * pitch + column.index)

        plane = taps.plane.step
        shift = (plane - _FIRST_PLANE.index) * pitch - (plane * taps.y.length + top) * width

        def moved(term: Term) -> Term | None:
            if isinstance(term, Load) and term.buffer == SCRATCH:
                return Load(SCRATCH, term.dtype, term.offset + shift)
            return None

        reading = replace(depthwise, taps=replace(taps, element=Rewriter(moved)(taps.element)))
        return Expansion(factors.batch.extent, Product.of(target, part, out, in_band(element)), reading)

    @property
    def is_serial(self) -> bool:
        return False

    @property
    def _band_pixels(self) -> Index:
        """The most that a band has, of the depthwise input."""
        taps, y = self.depthwise.taps, self.depthwise.taps.y
        return (y.length if _is_one_band(taps) else number((_band_rows(taps) - 1) * y.stride + y.reach)) * taps.x.length

    @property
    def scratch_bytes(self) -> Index:
        """The tile, the stragglers and the panels."""
        pixels, depth = self._band_pixels + _ROUNDING, self.product.depth + _ROUNDING
        return (pixels * TILE_ROWS + _TILE_WORDS + depth * _ROUNDING + depth * pixels) * 4

    def helpers(self, target: Target) -> Sequence[Routine]:
        return self.product.helpers(target)

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        fn, taps, y = em.fn, self.depthwise.taps, self.depthwise.taps.y
        height, channels = em.index(y.place.extent), em.index(self.product.rows)
        bands, granules = height.ceil_div(_band_rows(taps)), channels.ceil_div(_GRANULE)
        share = worker.share(em.index(self.images) * bands * granules)
        with even_blocks(*share, granules, granules) as (unit, granule, taken):
            top, bottom = equal_part(height, unit % bands, bands, taps.tile_rows)
            first_row = (top * y.stride - y.padding).max(0)
            last_row = ((bottom - 1) * y.stride + y.reach - y.padding).min(em.index(y.length))
            band: dict[Term, Value] = {
                _IMAGE: unit // bands,
                _FIRST_ROW: first_row,
                _ROWS: (last_row - first_row).max(0),
                _PITCH: em.index(self._band_pixels).round_up(fn.target.lanes),
            }
            own = Block(granule * _GRANULE, (taken * _GRANULE).min(channels - granule * _GRANULE))
            with em.bind(band):
                self._emit_band(em, worker.scratch, own, Block(top, bottom - top))

    def _emit_band(self, em: Emitter, tile: Pointer, channels: Block, band: Block) -> None:
        fn, product, pitch = em.fn, self.product, em.index(_PITCH.index)
        depth, pixels = (Block(fn.integer(0), n) for n in (product.depth_words(em), em.index(product.columns)))
        spare = tile + pitch * TILE_ROWS + _TILE_WORDS
        panels, stragglers = spare + depth.length * fn.target.lanes, product.straggling(pixels.length, depth.length)
        packed = product.pack(em, depth, pixels, panels, stragglers, spare, narrow=fn.constant(0, "i1"))
        most = (fn.integer(_TILE_WORDS // TILE_ROWS) // pitch.max(1)).max(1) * TILE_ROWS
        with fn.blocks(channels.start, channels.stop, most.min(CHUNK_ROWS)) as (channel, count):
            chunk, planes = Block(channel, count), Block(em.index(_IMAGE.index * product.rows) + channel, count)
            with em.bind({_FIRST_CHANNEL: channel, _FIRST_PLANE: planes.start}):
                product.multiply(em, chunk, packed, tile, pitch, partial(self.depthwise.writes, em, planes, band))
                product.epilogue.store(em, chunk, pixels, tile, pitch)
                self.depthwise.emit_part(em, planes, band)
