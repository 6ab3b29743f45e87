"""Convolutions in which each output channel reads one input channel.

A band of rows is copied to scratch memory with its padding, and with one plane for each phase of the strides. Every
tap is then a fixed distance from its output, so the sums run over the band as one flat line, without masks.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from fxlower.executors.native.builder import Pointer, Value, Variable
from fxlower.executors.native.emitter import Emitter
from fxlower.executors.native.expr import Accumulator, Expr, Load
from fxlower.executors.native.index import Index, Var
from fxlower.executors.native.kernel import Kernel, Worker
from fxlower.executors.native.packing import Block
from fxlower.executors.native.terms import find

_BAND_WORDS = 3072
_FEWEST_OWN_ROWS = 24
_GROUP = 4
"""Vectors that are summed together, to hide the latency of each."""
_SLACK = _GROUP * 16


@dataclass(frozen=True)
class Depthwise(Kernel):
    plane: Var
    """Over the batch and the output channels."""
    padded_y: Var
    column: Var
    phase: Var
    element: Expr
    """Of the padded input, at `column` * stride + `phase`; zero anywhere outside it."""
    tap: Var
    weight: Expr
    y: Var
    x: Var
    out: Load
    value: Expr
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def is_serial(self) -> bool:
        return False

    @property
    def scratch_bytes(self) -> Index:
        plane_words = self._pitch * (self._halo(0) + 1) + _BAND_WORDS + _SLACK
        return plane_words * (4 * (math.prod(self.strides) + 1))

    def _halo(self, axis: int) -> int:
        return (self.window[axis] - 1) * self.dilations[axis] // self.strides[axis]

    @property
    def _pitch(self) -> Index:
        return self.x.extent + self._halo(1)

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        fn, lanes, phases = em.fn, em.fn.target.lanes, math.prod(self.strides)
        height, pitch = em.index(self.y.extent), em.index(self._pitch).max(1)
        band_rows = (fn.integer(_BAND_WORDS // phases) // pitch).min(height).max(1)
        plane_words = (band_rows + self._halo(0)) * pitch
        sums, padded = worker.scratch, worker.scratch + (band_rows * pitch).round_up(_GROUP * lanes)
        # The last sums read a little too far. They are dropped, but stale bits could be denormals, which are slow.
        with fn.loop(0, plane_words * phases + _SLACK, lanes) as word:
            (padded + word).store(fn.constant(0, "float", lanes))

        distances = fn.allocate("i64", math.prod(self.window))
        reaches = (range(0, size * step, step) for size, step in zip(self.window, self.dilations, strict=True))
        for tap, (dy, dx) in enumerate(itertools.product(*reaches)):
            (row, phase_y), (column, phase_x) = divmod(dy, self.strides[0]), divmod(dx, self.strides[1])
            (distances + tap).store(plane_words * (phase_y * self.strides[1] + phase_x) + pitch * row + column)

        # Tall images are shared by rows, as the products around this are, so that each core finds its part in cache.
        by_rows, planes = height >= worker.count * _FEWEST_OWN_ROWS, em.index(self.plane.extent)
        (first, last), (top, bottom) = worker.share(planes), worker.share(height)
        with (
            fn.loop(fn.select(by_rows, 0, first), fn.select(by_rows, planes, last)) as plane,
            em.bind({self.plane: plane}, [self.value, self.element]),
            fn.blocks(fn.select(by_rows, top, 0), fn.select(by_rows, bottom, height), band_rows) as rows,
        ):
            band = Block(*rows)
            self._copy_band(em, band, padded, pitch, plane_words)
            self._sum_taps(em, padded, distances, sums, band.length * pitch)
            self._store_band(em, band, sums, pitch)

    def _copy_band(self, em: Emitter, band: Block, padded: Pointer, pitch: Value, plane_words: Value) -> None:
        fn = em.fn
        with (
            fn.loop(0, self.strides[1]) as phase_x,
            fn.loop(0, pitch, fn.target.lanes) as column,
            em.bind({self.phase: phase_x}),
            em.vector(self.column, column, fn.first_lanes(pitch - column)),
        ):
            em.hoist([self.element])
            with (
                fn.loop(0, self.strides[0]) as phase_y,
                fn.loop(0, band.length + self._halo(0)) as row,
                em.bind({self.padded_y: (band.start + row) * self.strides[0] + phase_y}),
            ):
                plane = padded + (phase_y * self.strides[1] + phase_x) * plane_words
                em.write(plane + column + row * pitch, em(self.element))

    def _sum_taps(self, em: Emitter, padded: Pointer, distances: Pointer, sums: Pointer, length: Value) -> None:
        fn, lanes = em.fn, em.fn.target.lanes
        with fn.loop(0, length, _GROUP * lanes) as start:
            totals = [Variable(fn.constant(0, "float", lanes)) for _ in range(_GROUP)]
            with em.whole_nest([self.tap], []) as taps, em.steps(taps) as tap:
                weight, source = em(self.weight).splat(lanes), padded + start + (distances + tap).load()
                for n, total in enumerate(totals):
                    total.set((source + n * lanes).load(lanes).fma(weight, total.get()))
            for n, total in enumerate(totals):
                (sums + start + n * lanes).store(total.get())

    def _store_band(self, em: Emitter, band: Block, sums: Pointer, pitch: Value) -> None:
        with (
            em.fn.loop(0, band.length) as row,
            em.bind({self.y: band.start + row}),
            em.whole_nest([self.x], [self.out.offset, self.value]) as span,
            em.vectors(span) as x,
        ):
            result = (sums + row * pitch + x).load(em.fn.target.lanes)
            with em.bind(dict.fromkeys(find(Accumulator, [self.value]), result)):
                em.store(self.out, em(self.value))
