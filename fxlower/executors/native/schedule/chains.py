"""Finds the chains of convolutions that are better run as one expansion, and states them in common variables."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Generic

from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.elements import SCRATCH, Accumulator, Expr, Load, split_axis, substitute
from fxlower.executors.native.expr.index import Index, Var
from fxlower.executors.native.expr.terms import Rewriter, Term
from fxlower.executors.native.kernels.depthwise import Stencil
from fxlower.executors.native.kernels.expansion import Expansion, Patches, whole_squares
from fxlower.executors.native.kernels.gemm import Factors, Forms
from fxlower.executors.native.kernels.lines import Chunks, Projection, Weights, Widening, Window, tile_pixels
from fxlower.executors.native.kernels.packing import Epilogue, Packer
from fxlower.executors.native.schedule.templates import Contraction, Operands, Sketch, result

_DEEPEST = 256
_LONGEST_REACH = 32
_MOST_REPEATED_DEPTH = 8
"""The lines that two patches share are computed twice. This bounds the products that it adds for each element."""
_MOST_FILTERS = 128
_FEWEST_PROJECTED_ROWS = 24
"""Threads cannot share a projection's channels, so there must be rows enough for them."""


@dataclass(frozen=True)
class _Link(Generic[Operands]):
    """One convolution of a chain. It reads the one before as if scratch memory held that whole."""

    operands: Operands
    var: Var
    epilogue: Expr
    """Its value at each offset `var`."""

    def at(self, batch: Var, channel: Var, *pixel: Var) -> tuple[Load, Expr]:
        """The place of an element, and its value."""
        offset = _row_major(batch, channel, *pixel)
        sums = Accumulator(ix.total([axis.index for axis in (channel, *pixel)]))
        value = Rewriter(lambda term: sums if isinstance(term, Accumulator) else None)(self.epilogue)
        return result(value.dtype, offset), substitute(value, self.var, offset)


def joined(producer: Sketch, reader: Sketch, read: Load) -> Sketch | None:
    """One kernel for both, if that pays. The reader uses the producer's result only as `read`."""
    match (*producer.arguments, *reader.arguments):
        case Contraction(operands=Forms(Factors() as factors, None)) as first, isa, var, epilogue, Contraction(
            operands=Stencil() as taps
        ), _, *rest:
            if (
                _is_planar(factors, first.offset)
                and _reads_planes(taps, factors, read)
                and _widening_pays(factors, taps)
            ):
                return Sketch(_expansion, (isa, _Link(factors, var, epilogue), _Link(taps, *rest)))
        case _, _Link() as first, _Link() as second, Contraction(
            operands=Forms(Factors() as factors, None)
        ) as third, _, *rest:
            if _is_planar(factors, third.offset) and _can_project(first.operands, second.operands, factors, read):
                return Sketch(_expansion, (*producer.arguments, _Link(factors, *rest)))
    return None


def _row_major(*axes: Var) -> Index:
    return ix.flatten(tuple(axis.step for axis in axes), tuple(axis.extent for axis in axes))


def _is_planar(factors: Factors, written: Index) -> bool:
    return written == _row_major(factors.batch, factors.row, factors.column) and not factors.transposed


def _reads_planes(taps: Stencil, factors: Factors, read: Load) -> bool:
    """Whether the planes that the depthwise convolution reads are the product's rows."""
    y, x = taps.y, taps.x
    return (
        read.offset == (taps.plane.step * y.length + y.source) * x.length + x.source
        and factors.batch.extent * factors.row.extent == taps.plane.extent
        and factors.column.extent == y.length * x.length
    )


def _widening_pays(factors: Factors, taps: Stencil) -> bool:
    y, x, depth = taps.y, taps.x, factors.depth.extent.constant
    if taps.weight is None or not depth or depth > _DEEPEST or max(y.reach, x.reach) > _LONGEST_REACH:
        return False
    rows = Patches.of(y, x, depth).rows
    shared_lines = 0 if rows == y.place.extent.constant else y.reach - y.stride
    return rows > 0 and depth * shared_lines <= _MOST_REPEATED_DEPTH * rows * y.stride


def _can_project(first: Factors, taps: Stencil, last: Factors, read: Load) -> bool:
    """Whether the last product only mixes the channels of each pixel, into few enough filters."""
    axes, height = (last.batch, last.depth, last.column), taps.y.place.extent
    return (
        [axis.extent for axis in axes] == [first.batch.extent, first.row.extent, height * taps.x.place.extent]
        and read.offset == _row_major(*axes)
        and last.row.extent.constant in range(_MOST_FILTERS + 1)
        and height.constant not in range(_FEWEST_PROJECTED_ROWS)
    )


def _expansion(
    isa: Isa, first: _Link[Factors], second: _Link[Stencil], third: _Link[Factors] | None = None
) -> Expansion:
    factors, taps = first.operands, second.operands
    batch, channel, chunks = factors.batch, factors.row, Chunks.of(isa, factors.row)
    pixel, out_channel = Var("pixel", taps.y.place.extent * taps.x.place.extent), channel
    out, value = second.at(batch, channel, pixel)
    projection = None
    convolved: Expr = Accumulator(channel.index + pixel.index)
    if third is not None:
        last, out_channel = third.operands, Var("filter", third.operands.row.extent)
        renamed = _placing(
            {last.batch: batch.step, last.row: out_channel.step, last.depth: channel.step, last.column: pixel.step}
        )
        weights, filters = _transposing(renamed(last.broadcast), channel, out_channel), _known(out_channel)
        projection = Projection(chunks, weights, filters, whole_squares(filters))
        convolved = _reading(renamed(last.packed).widened(), value)
        out, value = third.at(batch, out_channel, pixel)

    patches = Patches.of(taps.y, taps.x, _known(factors.depth), projection.filters if projection else 0)
    widening = _widening(isa, first, taps, chunks, patches.pitch)
    window = _window(isa, taps, batch, chunks, pixel, convolved)
    epilogue = replace(Epilogue.of(out, value, pixel, out_channel, transposed=True), aligned=False)
    return Expansion(batch, patches, widening, window, projection, epilogue)


def _widening(isa: Isa, first: _Link[Factors], taps: Stencil, chunks: Chunks, pitch: int) -> Widening:
    factors, y, x = first.operands, Var("iy", taps.y.length), Var("ix", taps.x.length)
    placed = _placing(
        {
            factors.column: _row_major(y, x),
            taps.plane: _row_major(factors.batch, factors.row),
            taps.y.padded: y.step + taps.y.padding,
            taps.x.padded: x.step + taps.x.padding,
        }
    )
    depth_axes, (element,) = split_axis(factors.depth, [placed(factors.packed).widened()])
    weights = Weights(_transposing(factors.broadcast, factors.depth, factors.row), _known(factors.depth))
    _, value = first.at(factors.batch, factors.row, y, x)
    value, pixels = _reading(placed(taps.inside), value), tile_pixels(isa, x.extent.constant)
    return Widening(chunks, y, x, depth_axes, element, weights, value, pixels, pitch)


def _window(isa: Isa, taps: Stencil, batch: Var, chunks: Chunks, pixel: Var, value: Expr) -> Window:
    assert taps.weight is not None
    y, x, tap = taps.y, taps.x, Var("tap", taps.y.tap.extent * taps.x.tap.extent)
    row, column = ix.unflatten(tap.step, (y.tap.extent, x.tap.extent))
    weight = _placing({taps.plane: _row_major(batch, chunks.channel), y.tap: row, x.tap: column})(taps.weight)
    weights = Weights(_transposing(weight, tap, chunks.channel), _known(tap))
    return Window(chunks, y, x, pixel, weights, value, tile_pixels(isa, x.place.extent.constant))


def _known(axis: Var) -> int:
    assert axis.extent.constant is not None
    return axis.extent.constant


def _placing(places: dict[Term, Term]) -> Rewriter:
    return Rewriter(places.get)


def _transposing(weight: Expr, depth: Var, column: Var) -> Packer:
    return Packer.of(weight.widened(), depth, column, along_depth=True)


def _reading(operand: Expr, element: Expr) -> Expr:
    """The operand, with the element in place of its load from scratch memory."""
    return Rewriter(lambda term: element if isinstance(term, Load) and term.buffer == SCRATCH else None)(operand)
