"""Products whose packed weights stay in the cache, while many rows pass by once.

Such products are shallow or narrow, so what surrounds the multiply-adds counts. The tile is therefore made for the
sizes at hand: its strides are constants, its shape wastes few lanes, and its epilogue follows it at once.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Pointer, Register
from fxlower.executors.native.expr.elements import Expr, Load, split_axis, substitute
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Var, flatten, number, product
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Worker
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.totals import Totals

_WORDS_AT_ONCE = 4
_INDEPENDENT_SUMS = 10
"""With fewer sums, a tile waits for the latency of its multiply-adds."""


class Axes(NamedTuple):
    row: Var
    group: Var
    column: Var
    depth: Var


@dataclass(frozen=True)
class ResidentGemm(Kernel):
    micro: Microkernel
    lines: tuple[Var, ...]
    row: Var
    """Runs along a line, which has at least `height` rows."""
    group: Var
    column: Var
    runs: tuple[Var, ...]
    """The depth is runs of consecutive words, as the rows of a window are."""
    words: int
    """The words of a run."""
    left: Load
    """The start of a row's run."""
    weights: Load
    out: Load
    value: Expr
    height: int
    width: int
    """A tile's width in vectors."""

    @staticmethod
    def of(micro: Microkernel, axes: Axes, left: Load, weights: Load, out: Load, value: Expr) -> ResidentGemm | None:
        """The kernel, or None unless a line's rows are evenly spaced, and the runs are whole words."""
        (*runs, element), (left,) = split_axis(axes.depth, [left])
        rows, (left,) = split_axis(axes.row, [left])
        words, rest = divmod(element.extent.constant or 0, micro.depth)
        if rest or left.offset.stride(element) != ONE or left.offset.stride(rows[-1]) is None:
            return None
        place = flatten(tuple(axis.index for axis in rows), tuple(axis.extent for axis in rows))
        left = substitute(left, element, ZERO)
        out, value = substitute(out, axes.row, place), substitute(value, axes.row, place)
        height, width = _tile_shape(micro, rows[-1].extent.constant, _vectors(micro, axes.column))
        loops = rows[:-1], rows[-1], axes.group, axes.column, tuple(runs)
        return ResidentGemm(micro, *loops, words, left, weights, out, value, height, width)

    @property
    def work(self) -> Index:
        results = product(axis.extent for axis in (*self.lines, self.row, self.group, self.column))
        return results * (self._depth + tuning.ELEMENT_WORK)

    @property
    def _depth(self) -> Index:
        return product(axis.extent for axis in self.runs) * self.words

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, vectors = ev.fn, ev.fn.isa.lanes, _vectors(self.micro, self.column)
        tile = Var("tile", (self.row.extent + (self.height - 1)) // self.height)
        panel = Var("panel", number(math.ceil(vectors / self.width)))
        axes = *self.lines, tile, self.group, panel
        sums = fn.allocate(self.micro.sum_word, self.height * self.width * lanes)
        with (
            worker.tasks(ev.index(product(axis.extent for axis in axes))) as chunk,
            ev.nest(axes, chunk.start, chunk.stop, [self.left.offset]) as span,
            ev.steps(span),
        ):
            # The last tiles overlap their neighbours, and store some of the same values again.
            top = ev.index(tile.index * self.height).min(ev.index(self.row.extent - self.height))
            strip = ev.index(panel.index * self.width).min(vectors - self.width)
            for n, total in enumerate(self._multiply(ev, top, ev.index(self.group.step * vectors) + strip).by_rows()):
                (sums + n * lanes).store(total.get())
            self._store(ev, top, strip * lanes, sums)

    def _multiply(self, ev: Evaluator, top: Register, strip: Register) -> Totals:
        fn, micro, lanes, stride = ev.fn, self.micro, ev.fn.isa.lanes, self.left.offset.stride(self.row)
        assert stride is not None
        totals, strip_words = Totals(fn, micro, self.height, self.width), ev.index(self._depth * lanes)
        strips = ev.address(self.weights).to(micro.packed_word) + strip * strip_words
        runs, whole = self.runs or (Var("run", ONE),), self.words - self.words % _WORDS_AT_ONCE
        with ev.bind({self.row: top}), ev.whole_nest(runs, []) as span, ev.steps(span):
            run = ev.index(flatten(tuple(axis.index for axis in runs), tuple(axis.extent for axis in runs)))
            rows = [(ev.address(self.left) + ev.index(stride * n)).to(micro.broadcast_word) for n in range(self.height)]

            def steps(k: Register, count: int) -> None:
                rights = [strips + strip_words * n + (run * self.words + k) * lanes for n in range(self.width)]
                totals.add([row + k for row in rows], rights, lanes, count)

            with fn.loop(0, whole, _WORDS_AT_ONCE) as k:
                steps(k, _WORDS_AT_ONCE)
            steps(fn.integer(whole), self.words - whole)
        return totals

    def _store(self, ev: Evaluator, top: Register, left: Register, sums: Pointer) -> None:
        fn, lanes = ev.fn, ev.fn.isa.lanes
        masks: list[Register | None] = [None] * self.width
        if (self.column.extent.constant or 0) % lanes:
            masks[-1] = fn.first_lanes(ev.index(self.column.extent) - left - (self.width - 1) * lanes)
        with (
            fn.loop(0, self.height) as row,
            ev.bind({self.row: top + row}, [self.value]),
            ev.streaming(self.row),
            ev.descending(self.row),
        ):
            for n, mask in enumerate(masks):
                with ev.vector(self.column, left + n * lanes, mask):
                    ev.finish(self.out, self.value, (sums + (row * self.width + n) * lanes).load(lanes))


def _vectors(micro: Microkernel, column: Var) -> int:
    assert column.extent.constant
    return math.ceil(column.extent.constant / micro.isa.lanes)


def _tile_shape(micro: Microkernel, rows: int | None, vectors: int) -> tuple[int, int]:
    """The height and width that cover so many rows and vectors in the least time."""
    tallest = micro.rows * (2 if micro.words_by_lane == 1 else 1)  # Otherwise each row takes a register.
    shapes = itertools.product(range(1, min(tallest, rows or tallest) + 1), range(1, min(micro.vectors, vectors) + 1))

    def cost(shape: tuple[int, int]) -> float:
        height, width = shape
        tiles = (math.ceil(rows / height) if rows else 1 / height) * math.ceil(vectors / width)
        return tiles * (max(height * width, _INDEPENDENT_SUMS) + (height + width) / 2)

    return min((shape for shape in shapes if math.prod(shape) <= micro.rows * micro.vectors), key=cost)
