"""Pools, and convolutions in narrow groups such as depthwise ones, whose channels come last.

A tile is a few neighbouring pixels by a vector of channels. Its sums stay in registers, and share each load.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Register, Variable
from fxlower.executors.native.expr.elements import Expr, Load
from fxlower.executors.native.expr.index import Index, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.depthwise import Sliding, with_tap
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Worker, even_blocks


@dataclass(frozen=True)
class ChannelTaps:
    """The sum over `tap`, x.tap and `member` of element * weight; or, without a weight, the largest element."""

    line: Var
    """Over the batch and all places but the last."""
    tap: Var
    """Over all axes of the window but the last."""
    x: Sliding
    channel: Var
    member: Var
    """Over the channels of a group, which a shuffle brings to all its lanes in turn."""
    element: Expr
    """Of the padded input, at any x.padded."""
    weight: Expr | None


@dataclass(frozen=True)
class ChannelStencil(Kernel):
    taps: ChannelTaps
    out: Load
    value: Expr

    @property
    def work(self) -> Index:
        taps = self.taps
        results = taps.line.extent * taps.x.place.extent * taps.channel.extent
        return results * (taps.tap.extent * taps.x.tap.extent * taps.member.extent + 1) * tuning.ELEMENT_WORK

    @property
    def _pixels(self) -> int:
        """Of a tile. A known width is cut into equal ones."""
        width = self.taps.x.place.extent.constant or tuning.MOST_STENCIL_PIXELS
        return math.ceil(width / math.ceil(width / tuning.MOST_STENCIL_PIXELS))

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, taps, width = ev.fn, self.taps, ev.index(self.taps.x.place.extent)
        tiles = width.ceil_div(self._pixels)
        with (
            worker.tasks(ev.index(taps.line.extent) * tiles) as chunk,
            even_blocks(chunk, tiles, tiles) as (line, own),
            ev.bind({taps.line: line}, [self.value, taps.element]),
            fn.loop(own.start * self._pixels, own.stop * self._pixels, self._pixels) as left,
            ev.streaming(taps.line),
            ev.whole_nest([taps.channel], []) as channels,
            ev.vectors(channels),
        ):
            nothing = fn.constant(-math.inf if taps.weight is None else 0, "float", ev.lanes)
            totals = [Variable(nothing) for _ in range(self._pixels)]
            with fn.loop(0, ev.index(taps.tap.extent)) as tap, ev.bind({taps.tap: tap}, [taps.element]):
                self._add_row(ev, left * taps.x.stride, totals)
            ev.hoist([self.value])
            for pixel, total in enumerate(totals):
                with fn.when(left + pixel < width), ev.bind({taps.x.place: left + pixel}):
                    ev.finish(self.out, self.value, total.get())

    def _add_row(self, ev: Evaluator, left: Register, totals: list[Variable]) -> None:
        taps, x, readers = self.taps, self.taps.x, defaultdict(list)
        for tap, reach in enumerate(range(0, x.reach, x.dilation)):
            for pixel, total in enumerate(totals):
                readers[pixel * x.stride + reach].append((tap, total))
        members, loaded = taps.member.extent.constant or 1, {}
        for column in sorted(readers):
            with ev.bind({x.padded: left + column}):
                loaded[column] = ev(taps.element).splat(ev.lanes)
        for member in range(members):
            weights = []
            for tap in range(x.tap.extent.constant or 0):
                with ev.bind({x.tap: ev.fn.integer(tap), taps.member: ev.fn.integer(member)}):
                    weights.append(None if taps.weight is None else ev(taps.weight).splat(ev.lanes))
            for column, vector in loaded.items():
                inputs = vector.shuffle([lane - lane % members + member for lane in range(ev.lanes)])
                for tap, total in readers[column]:
                    total.set(with_tap(total.get(), inputs, weights[tap]))
