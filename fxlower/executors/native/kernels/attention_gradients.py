"""`ops.AttentionGradients`. It computes the scores again, a block at a time, just as `TiledAttention` did.

for each head of keys, which is a task:
    for each panel of queries that uses it, and for each block of keys:
        weights = exp(keys * queries - normalizers)
        values' gradient += weights * grad
        scores' gradient = weights * (values * grad - expectations)
        keys' gradient += that * queries, and queries' gradient += keys * that
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Evaluator, Span
from fxlower.executors.native.codegen.function import Integer, Pointer, Register
from fxlower.executors.native.codegen.isa import MOST_LANES
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.codegen.vector_math import softmax_weight
from fxlower.executors.native.expr.elements import Expr
from fxlower.executors.native.expr.index import Index, Var, number
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.attention import hide_later_keys
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.packing import Epilogue, Matrix, Packer, Panels
from fxlower.executors.native.kernels.tasks import Block, Worker
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.operands import Rows, Sums, Unit
from fxlower.executors.native.micro.table import widening


@dataclass(frozen=True)
class Side:
    """The scaled queries with the keys, or the result's gradient with the values. The two have the same form."""

    width: Index
    by_feature: Packer
    """Of the one that has a row for each query. Its depth is the features."""
    by_query: Packer
    stored: Matrix
    """The one that has a row for each key."""
    gradient: Epilogue
    """Stores that one's."""

    @property
    def scratch_bytes(self) -> Index:
        return (self.width + tuning.QUERY_BLOCK) * (4 * tuning.QUERY_BLOCK)


class _Memory(NamedTuple):
    """A side's."""

    by_feature: Pointer
    by_query: Pointer
    products: Pointer
    """[key][query], for a block of keys."""
    gradient: Pointer


@dataclass(frozen=True)
class AttentionGradients(Kernel):
    group: Var
    """Runs over the batch and the heads of keys."""
    member: Var
    """Runs over the heads of queries in a group."""
    query: Var
    keys: Index
    scoring: Side
    weighting: Side
    mask: Packer | None
    normalizer: Expr
    expectation: Expr
    of_queries: Epilogue
    causal: bool

    @property
    def work(self) -> Index:
        scores = self.group.extent * self.member.extent * self.query.extent * self.keys
        return scores * (self.scoring.width * 3 + self.weighting.width * 2)

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        products = number(4 * (tuning.KEY_BLOCK + MOST_LANES) * tuning.QUERY_BLOCK)
        sides = [
            (side.scratch_bytes, side.scratch_bytes, products, self.keys * (side.width + MOST_LANES) * 4)
            for side in (self.scoring, self.weighting)
        ]
        return *sides[0], *sides[1], self.scoring.scratch_bytes, number(8 * tuning.QUERY_BLOCK)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes, keys = ev.fn, ev.fn.isa.lanes, Block(ev.fn.integer(0), ev.index(self.keys))
        sides = [(self.scoring, _Memory(*worker.scratch[:4])), (self.weighting, _Memory(*worker.scratch[4:8]))]
        with (
            worker.tasks(ev.index(self.group.extent)) as own,
            fn.loop(own.start, own.stop) as group,
            ev.bind({self.group: group}),
        ):
            for side, memory in sides:
                with fn.loop(0, keys.length * _pitch(ev, side), lanes) as word:
                    (memory.gradient + word).store(fn.constant(0, "float", lanes))
            with (
                fn.loop(0, ev.index(self.member.extent)) as member,
                ev.bind({self.member: member}),
                fn.blocks(0, ev.index(self.query.extent), widening(fn.isa).columns) as queries,
            ):
                self._emit_panel(ev, Block(*queries), sides, *worker.scratch[8:])
            for side, memory in sides:
                side.gradient.store_lines(ev, keys, _features(ev, side), memory.gradient, _pitch(ev, side))

    def _emit_panel(
        self, ev: Evaluator, queries: Block, sides: list[tuple[Side, _Memory]], sums: Pointer, statistics: Pointer
    ) -> None:
        fn, micro, pitch = ev.fn, widening(ev.fn.isa), queries.length.round_up(ev.fn.isa.lanes)
        for side, memory in sides:
            features, rows = (
                _features(ev, side),
                Panels.of(micro, memory.by_query, ev.index(side.width), queries.length),
            )
            side.by_feature.pack(ev, features, queries, Panels(micro, memory.by_feature, pitch, features.length))
            side.by_query.pack(ev, queries, features, _with_room(rows))
        with ev.vectors(Span(self.query, queries.start, queries.stop, -queries.start)) as lane:
            for at, statistic in enumerate((self.normalizer, self.expectation)):
                (statistics + at * tuning.QUERY_BLOCK + lane).store(ev(statistic).splat(ev.lanes))
        visible = ev.index(self.keys).min(queries.stop) if self.causal else ev.index(self.keys)
        with fn.loop(0, visible.max(1), tuning.KEY_BLOCK) as key:  # Even without keys, the sums must be cleared.
            self._emit_block(ev, queries, Block(key, (visible - key).min(tuning.KEY_BLOCK)), sides, sums, statistics)
        with fn.blocks(0, ev.index(self.scoring.width), tuning.CHUNK_ROWS) as (row, height):
            self.of_queries.store(ev, Block(row, height), queries, sums + row * pitch, pitch)

    def _emit_block(
        self,
        ev: Evaluator,
        queries: Block,
        keys: Block,
        sides: list[tuple[Side, _Memory]],
        sums: Pointer,
        statistics: Pointer,
    ) -> None:
        fn, micro, lanes = ev.fn, widening(ev.fn.isa), ev.fn.isa.lanes
        pitch, (scores, others) = queries.length.round_up(lanes), (memory.products for _, memory in sides)
        if self.mask is not None:
            self.mask.pack(ev, keys, queries, Panels(micro, scores, pitch, keys.length))
        for (side, memory), adds in zip(sides, (self.mask is not None, False), strict=True):
            left, depth = side.stored.rows(ev, micro, keys, 0), ev.index(side.width)
            _multiply(
                side.stored.unit,
                left,
                Panels(micro, memory.by_feature, pitch, depth),
                pitch,
                depth,
                memory.products,
                adds,
            )
        with fn.loop(0, pitch, lanes) as lane:
            if self.causal:
                hide_later_keys(scores + lane, pitch, keys, queries.start + lane)
            normalizer, expectation = ((statistics + at * tuning.QUERY_BLOCK + lane).load(lanes) for at in range(2))
            with fn.loop(lane, keys.length * pitch, pitch) as place:  # Each side gets the factor of its gradient.
                weights = softmax_weight((scores + place).load(lanes) - normalizer)
                (scores + place).store(weights * ((others + place).load(lanes) - expectation))
                (others + place).store(weights)
        for side, memory in sides:
            left, out = (
                Rows(memory.products, pitch, fn.integer(1), keys.length),
                memory.gradient + keys.start * _pitch(ev, side),
            )
            right = _with_room(Panels.of(micro, memory.by_query, ev.index(side.width), queries.length))
            _multiply(Unit.DEPTH, left, right, _pitch(ev, side), queries.length, out, True)
        by_feature = self.scoring.stored.transposed
        left = by_feature.rows(ev, micro, _features(ev, self.scoring), keys.start)
        _multiply(
            by_feature.unit, left, Panels(micro, scores, pitch, keys.length), pitch, keys.length, sums, keys.start
        )


def _features(ev: Evaluator, side: Side) -> Block:
    return Block(ev.fn.integer(0), ev.index(side.width))


def _pitch(ev: Evaluator, side: Side) -> Register:
    return ev.index(side.width).round_up(ev.fn.isa.lanes)


def _with_room(panels: Panels) -> Panels:
    """The size with room for a packer that transposes whole squares."""
    return Panels(panels.micro, panels.start, panels.pitch, panels.depth.round_up(MOST_LANES))


def _multiply(
    unit: Unit, left: Rows, right: Panels, columns: Register, depth: Register, out: Pointer, adds: Integer
) -> None:
    """`columns` is whole vectors, and the result's pitch too."""
    fn = depth.fn
    block, sums = right.block(columns // fn.isa.lanes, depth), Sums(out, columns, fn.integer(adds))
    MultiplyBlock(right.micro, unit).call(fn, left, block, sums, Lookahead(fn).wanted())
