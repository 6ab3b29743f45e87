"""A shallow convolution that feeds a depthwise one, as in an inverted residual block.

Both do little work for each element, so what lies between them would cost more to move than to compute. Here it is
made a tile at a time, in scratch memory, and never leaves the core that needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fxlower.executors.native import index as ix
from fxlower.executors.native.builder import Value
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

_MOST_INPUT_ROWS = 32
_GRANULE = 2
"""Channels, as a product's tiles take them."""
_FEWEST_CHANNELS = 24
"""In a tile, each of which packs the input anew."""
_DEEPEST = 256
_MOST_REPEATED_DEPTH = 8
"""The rows that two bands share are computed twice. This bounds the products that it adds for each element."""
_ALIGNMENT = 64

_IMAGE, _FIRST_CHANNEL, _CHANNELS, _FIRST_PLANE, _FIRST_ROW, _ROWS = (
    Var(name, UNBOUNDED) for name in ("image", "first_channel", "channels", "first_plane", "first_row", "rows")
)
"""The tile in hand. Its rows are those of the depthwise input."""


def fits(factors: Factors, written: Index, taps: Taps, read: Index) -> bool:
    """Whether the product's rows are the planes that the depthwise convolution reads, given the offsets of both."""
    axes, y, x = (factors.batch, factors.row, factors.column), taps.y, taps.x
    return (
        written == ix.flatten(tuple(axis.step for axis in axes), tuple(axis.extent for axis in axes))
        and read == (taps.plane.step * y.length + y.source) * x.length + x.source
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


def _pitch(taps: Taps) -> Index:
    """From one channel of a tile to the next."""
    rows = taps.y.length if _is_one_band(taps) else number((_band_rows(taps) - 1) * taps.y.stride + taps.y.reach)
    return rows * taps.x.length


@dataclass(frozen=True)
class Expansion(Kernel):
    images: Index
    channels: Index
    product: Product
    """Fills the tile."""
    depthwise: Depthwise
    """Reads the tile."""
    usual_bytes: int
    """Of a tile, unless its fewest channels need more."""

    @staticmethod
    def of(target: Target, factors: Factors, element: Expr, depthwise: Depthwise) -> Expansion:
        """`element` is the product's, after its epilogue. `depthwise` loads it as if scratch memory held it whole."""
        taps = depthwise.taps
        pitch, width = _pitch(taps), taps.x.length
        top, rows = (ix.ZERO, taps.y.length) if _is_one_band(taps) else (_FIRST_ROW.index, _ROWS.index)
        batch, row, column = Var("b", ONE), Var("m", _CHANNELS.index), Var("n", rows * width)
        places: dict[Term, Term] = {
            factors.batch: _IMAGE.index,
            factors.row: _FIRST_CHANNEL.index + row.index,
            factors.column: top * width + column.index,
        }
        in_tile = Rewriter(places.get)
        part = Factors(batch, row, column, factors.depth, in_tile(factors.scalars), in_tile(factors.vectors))
        product = Product.of(
            target, part, Load(SCRATCH, element.dtype, row.index * pitch + column.index), in_tile(element)
        )

        plane = taps.plane.step
        shift = (plane - _FIRST_PLANE.index) * pitch - (plane * taps.y.length + top) * width

        def moved(term: Term) -> Term | None:
            if isinstance(term, Load) and term.buffer == SCRATCH:
                return Load(SCRATCH, term.dtype, term.offset + shift)
            return None

        reading = replace(depthwise, taps=replace(taps, element=Rewriter(moved)(taps.element)))
        return Expansion(factors.batch.extent, factors.row.extent, product, reading, target.l2_bytes // 2)

    @property
    def is_serial(self) -> bool:
        return False

    @property
    def _channel_bytes(self) -> Index:
        return _pitch(self.depthwise.taps) * self.product.epilogue.out.dtype.itemsize

    @property
    def _tile_bytes(self) -> Index:
        return self._channel_bytes * _FEWEST_CHANNELS + self.usual_bytes

    @property
    def scratch_bytes(self) -> Index:
        return self._tile_bytes + _ALIGNMENT + self.product.scratch_bytes

    def helpers(self, target: Target) -> Sequence[Routine]:
        return self.product.helpers(target)

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        fn, y = em.fn, self.depthwise.taps.y
        band_rows, height, channels = _band_rows(self.depthwise.taps), em.index(y.place.extent), em.index(self.channels)
        bands, granules = height.ceil_div(band_rows), channels.ceil_div(_GRANULE)
        most = (fn.integer(self.usual_bytes) // em.index(self._channel_bytes).max(1)).max(_FEWEST_CHANNELS)
        past_tile = worker.scratch.to("i8") + em.index(self._tile_bytes).round_up(_ALIGNMENT)
        alone = Worker(fn.integer(0), fn.integer(1), past_tile.to("float"), worker.failed)
        share = worker.share(em.index(self.images) * bands * granules)
        with even_blocks(*share, granules, most // _GRANULE) as (unit, granule, taken):
            image, channel = unit // bands, granule * _GRANULE
            top, bottom = equal_part(height, unit % bands, bands, self.depthwise.taps.tile_rows)
            band = Block(top, bottom - top)
            planes = Block(image * channels + channel, (taken * _GRANULE).min(channels - channel))
            first_row = (band.start * y.stride - y.padding).max(0)
            last_row = ((band.stop - 1) * y.stride + y.reach - y.padding).min(em.index(y.length))
            tile: dict[Term, Value] = {
                _IMAGE: image,
                _FIRST_CHANNEL: channel,
                _CHANNELS: planes.length,
                _FIRST_PLANE: planes.start,
                _FIRST_ROW: first_row,
                _ROWS: (last_row - first_row).max(0),
            }
            with em.bind(tile):
                self.product.emit_body(em, alone)
                self.depthwise.emit_part(em, planes, band)
