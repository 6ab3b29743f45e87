"""Pools, and convolutions in narrow groups such as depthwise ones, whose channels come last.

A tile is a few neighbouring pixels by a vector of channels. Its sums stay in registers, and share each load.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Variable
from fxlower.executors.native.expr.elements import Expr, Load, guarded, substitute
from fxlower.executors.native.expr.index import UNBOUNDED, Index, Var
from fxlower.executors.native.expr.terms import find
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.depthwise import Sliding, with_tap
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Worker


@dataclass(frozen=True)
class ChannelTaps:
    """The sum over `tap`, x.tap and `member` of element * weight; or, without a weight, the largest element."""

    line: Var
    """Runs over the batch and all places but the last."""
    tap: Var
    """Runs over all axes of the window but the last."""
    x: Sliding
    channel: Var
    member: Var
    """Runs over the channels of a group, which a shuffle brings to all its lanes in turn."""
    has_row: Expr
    """Whether the tap's row lies in the input. If not, it is all padding."""
    element: Expr
    """An element of such a row, padded, at any x.padded."""
    weight: Expr | None
    padding: Expr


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
        """The pixels of a tile. A known width is cut into equal ones."""
        width = self.taps.x.place.extent.constant or tuning.MOST_STENCIL_PIXELS
        return math.ceil(width / math.ceil(width / tuning.MOST_STENCIL_PIXELS))

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, taps, pixels, width = ev.fn, self.taps, self._pixels, self.taps.x.place.extent
        # The last tile of a known width overlaps its neighbour, so only the padding's columns need a test.
        is_known = width.constant is not None
        left = Var("left", width - pixels + 1 if is_known else UNBOUNDED)
        reach = (pixels - 1) * taps.x.stride + taps.x.reach
        columns = [substitute(taps.element, taps.x.padded, left.step * taps.x.stride + n) for n in range(reach)]
        hoisted = [guarded(taps.has_row, each, taps.padding) for each in columns]
        tile = Var("tile", (width + (pixels - 1)) // pixels)
        with (
            worker.tasks(ev.index(taps.line.extent * tile.extent)) as chunk,
            ev.nest([taps.line, tile], chunk.start, chunk.stop, [self.value, *hoisted]) as span,
            ev.steps(span),
            ev.bind({left: ev.index(tile.index * pixels).min(ev.index(left.largest))}, hoisted),
            ev.whole_nest([taps.channel], []) as channels,
            ev.vectors(channels),
        ):
            totals = [Variable(ev(taps.padding).splat(ev.lanes)) for _ in range(pixels)]
            with fn.loop(0, ev.index(taps.tap.extent)) as tap, ev.bind({taps.tap: tap}):
                with fn.when(ev(taps.has_row)):
                    self._add_row(ev, columns, totals)
                if taps.weight is not None and find(Load, [taps.weight]):  # One that is not finite makes padding count.
                    with fn.when(~ev(taps.has_row)):
                        self._add_row(ev, [taps.padding] * reach, totals)
            ev.hoist([self.value])
            for pixel, total in enumerate(totals):
                place = ev.index(left.index + pixel)
                is_inside = (place < ev.index(width)) | int(is_known)
                with fn.when(is_inside), ev.bind({taps.x.place: place}), ev.streaming(taps.line):
                    ev.finish(self.out, self.value, total.get())

    def _add_row(self, ev: Evaluator, columns: list[Expr], totals: list[Variable]) -> None:
        taps, x, readers = self.taps, self.taps.x, defaultdict(list)
        for tap, reach in enumerate(range(0, x.reach, x.dilation)):
            for pixel, total in enumerate(totals):
                readers[pixel * x.stride + reach].append((tap, total))
        members = taps.member.extent.constant or 1
        for member in range(members):
            weights = []
            for tap in range(x.tap.extent.constant or 0):
                with ev.bind({x.tap: ev.fn.integer(tap), taps.member: ev.fn.integer(member)}):
                    weights.append(None if taps.weight is None else ev(taps.weight).splat(ev.lanes))
            picks = [lane - lane % members + member for lane in range(ev.lanes)]
            for column in sorted(readers):
                inputs = ev(columns[column]).splat(ev.lanes).shuffle(picks)
                for tap, total in readers[column]:
                    total.set(with_tap(total.get(), inputs, weights[tap]))
