"""Convolutions in which each output channel reads one input channel, and pooling, with the channels first.

The sums of a few rows, one vector wide, stay in registers from the first tap to the epilogue. Each vector of the input
is read once for all the rows that need it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from fxlower.executors.native.codegen import arithmetic
from fxlower.executors.native.codegen.evaluator import WIDE, Evaluator
from fxlower.executors.native.codegen.function import Register, Variable
from fxlower.executors.native.expr.elements import Expr, Load, bounded, literal
from fxlower.executors.native.expr.index import Index, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Block, Worker, equal_part, even_blocks
from fxlower.ir import DType


@dataclass(frozen=True)
class Sliding:
    """One spatial axis of a convolution."""

    place: Var
    """The position in the result."""
    padded: Var
    """The position in the padded input."""
    tap: Var
    stride: int
    dilation: int
    padding: int
    """The zeros before the input."""
    length: Index
    """The length of the input."""

    @property
    def source(self) -> Index:
        """The place in the input, which may be outside it."""
        return self.padded.step - self.padding

    @property
    def reach(self) -> int:
        """The distance from the window's first element to just past its last."""
        assert self.tap.extent.constant
        return (self.tap.extent.constant - 1) * self.dilation + 1


@dataclass(frozen=True)
class Stencil:
    """The sum over y.tap and x.tap of element * weight; or, without a weight, the largest element."""

    plane: Var
    """Runs over the batch and the output channels."""
    y: Sliding
    x: Sliding
    inside: Expr
    """An element of the padded input that is not padding."""
    weight: Expr | None

    @property
    def identity(self) -> float:
        return -math.inf if self.weight is None else 0

    @property
    def element(self) -> Expr:
        axes = self.y, self.x
        return bounded(
            [axis.source for axis in axes],
            [axis.length for axis in axes],
            self.inside,
            literal(self.identity, DType.F32),
        )

    @property
    def tile_rows(self) -> int:
        """A known height is cut into equal tiles, and an even number of them, which threads can share."""
        height = self.y.place.extent.constant or tuning.MOST_DEPTHWISE_ROWS
        return (
            height
            if height <= tuning.MOST_DEPTHWISE_ROWS
            else math.ceil(height / (2 * math.ceil(height / (2 * tuning.MOST_DEPTHWISE_ROWS))))
        )


@dataclass(frozen=True)
class Depthwise(Kernel):
    taps: Stencil
    out: Load
    value: Expr

    @property
    def work(self) -> Index:
        y, x = self.taps.y, self.taps.x
        places = self.taps.plane.extent * y.place.extent * x.place.extent
        return places * (y.tap.extent * x.tap.extent + 1) * tuning.ELEMENT_WORK

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        planes, height = ev.index(self.taps.plane.extent), ev.index(self.taps.y.place.extent)
        # Tall images are shared by rows, as the products around this are, so that each core finds its part in cache.
        bands = (height // tuning.FEWEST_BAND_ROWS).min(worker.threads).max(1)
        with worker.tasks(bands * planes) as chunk, even_blocks(chunk, planes, planes) as (band, own):
            self._emit_part(ev, own, equal_part(height, band, bands, self.taps.tile_rows))

    def _emit_part(self, ev: Evaluator, planes: Block, band: Block) -> None:
        fn, taps, lanes = ev.fn, self.taps, self._tile_lanes(ev.fn.isa.lanes)
        with (
            fn.loop(planes.start, planes.stop) as plane,
            ev.bind({taps.plane: plane}, [self.value, taps.element]),
            fn.blocks(band.start, band.stop, taps.tile_rows) as (top, height),
            fn.blocks(0, ev.index(taps.x.place.extent), lanes) as (left, width),
        ):
            self._prefetch_next_plane(ev, top, left, lanes)
            totals = [Variable(fn.constant(taps.identity, "float", lanes)) for _ in range(taps.tile_rows)]
            with fn.loop(0, ev.index(taps.x.tap.extent)) as tap, ev.bind({taps.x.tap: tap}):
                self._add_column(ev, top * taps.y.stride, left * taps.x.stride + tap * taps.x.dilation, totals, lanes)
            with ev.vector(taps.x.place, left, fn.first_lanes(width, lanes), lanes):
                for row, total in enumerate(totals):
                    with fn.when(height > row), ev.bind({taps.y.place: top + row}):
                        ev.finish(self.out, self.value, total.get())

    def _prefetch_next_plane(self, ev: Evaluator, top: Register, left: Register, lanes: int) -> None:
        """A tile reads a little of many rows, which the processor does not see as a stream."""
        taps, y, x = self.taps, self.taps.y, self.taps.x
        with ev.vector(x.padded, left * x.stride, None, lanes * x.stride):
            for row in range(taps.tile_rows * y.stride):
                with ev.bind({y.padded: top * y.stride + row}):
                    ev.prefetch_later(taps.inside, taps.plane, 1)

    def _tile_lanes(self, register: int) -> int:
        width = self.taps.x.place.extent.constant
        if width is not None and width <= tuning.FEWEST_DEPTHWISE_LANES:
            return tuning.FEWEST_DEPTHWISE_LANES
        # A lone row needs several registers to hide the latency of each.
        is_long_line = self.taps.tile_rows == 1 and (width is None or width > 2 * register)
        return register * WIDE if is_long_line else register

    def _add_column(self, ev: Evaluator, top: Register, left: Register, totals: list[Variable], lanes: int) -> None:
        """Adds one column of the window, whose first element is at (top, left) of the padded input."""
        y, x, element = self.taps.y, self.taps.x, self.taps.element
        readers = defaultdict(list)
        for tap, reach in enumerate(range(0, y.reach, y.dilation)):
            with ev.bind({y.tap: ev.fn.integer(tap)}):
                weight = None if self.taps.weight is None else ev(self.taps.weight).splat(lanes)
            for row, total in enumerate(totals):
                readers[row * y.stride + reach].append((weight, total))
        span = lanes * x.stride
        with ev.vector(x.padded, left, None, span):
            ev.hoist([element])
            for row in sorted(readers):
                with ev.bind({y.padded: top + row}):
                    inputs = ev(element).splat(span).shuffle(range(0, span, x.stride))
                for weight, total in readers[row]:
                    total.set(with_tap(total.get(), inputs, weight))


def with_tap(total: Register, inputs: Register, weight: Register | None) -> Register:
    return (
        arithmetic.apply("maximum", DType.F32, DType.F32, total, inputs)
        if weight is None
        else inputs.fma(weight, total)
    )
