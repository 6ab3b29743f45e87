"""Fused attention. Neither form holds more than a block of the score matrix, and both read keys and values in place."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from fxlower.executors.native.builder import Pointer, Value, Variable
from fxlower.executors.native.emitter import Emitter, horizontal
from fxlower.executors.native.expr import Expr, Load
from fxlower.executors.native.index import Index, Var
from fxlower.executors.native.jit import Routine
from fxlower.executors.native.kernel import Kernel, Worker, even_blocks
from fxlower.executors.native.lookahead import Lookahead
from fxlower.executors.native.packing import Block, Epilogue, Packer, Panels
from fxlower.executors.native.product import Matrix
from fxlower.executors.native.target import Target
from fxlower.executors.native.tiles import CHUNK_ROWS, Combine, Dot, Transpose
from fxlower.executors.native.vector_math import softmax_weight

_KEY_BLOCK = 128
_WIDEST_PANEL = 64
_SLACK = 16
"""Transposes and vector loops round their work up to this."""


@dataclass(frozen=True)
class Heads:
    """What both forms know. `head` runs over the batch and the heads."""

    head: Var
    queries: Index
    keys: Index
    features: Index
    value_features: Index
    key: Matrix
    """Rows are keys; the depth is the features."""
    value: Matrix
    """Rows are features; the depth is the keys."""


@dataclass(frozen=True)
class TiledAttention(Kernel):
    """Takes a panel of queries at a time, one in each lane, so that softmax needs no work across lanes."""

    heads: Heads
    query: Packer
    mask: Packer | None
    epilogue: Epilogue
    causal: bool

    @property
    def is_serial(self) -> bool:
        return False

    @property
    def scratch_bytes(self) -> Index:
        return (self.heads.features + self.heads.value_features + _KEY_BLOCK + 3 * _SLACK + 2) * (4 * _WIDEST_PANEL)

    def helpers(self, target: Target) -> Sequence[Routine]:
        return [Transpose(), self.heads.key.multiply(), self.heads.value.multiply()]

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        target, queries = em.fn.target, em.index(self.heads.queries)
        vectors = queries.ceil_div(target.lanes)
        first, last = worker.share(em.index(self.heads.head.extent) * vectors)
        with even_blocks(first, last, vectors, target.tile_vectors) as (head, vector, taken):
            start = vector * target.lanes
            with em.bind({self.heads.head: head}):
                self._emit_panel(em, worker.scratch, Block(start, (taken * target.lanes).min(queries - start)), taken)

    def _emit_panel(self, em: Emitter, scratch: Pointer, queries: Block, vectors: Value) -> None:
        fn, lanes, heads = em.fn, em.fn.target.lanes, self.heads
        features, value_features, keys = map(em.index, (heads.features, heads.value_features, heads.keys))
        pitch = vectors * lanes
        peaks, totals, scores = scratch, scratch + _WIDEST_PANEL, scratch + 2 * _WIDEST_PANEL
        packed = scores + pitch * (_KEY_BLOCK + _SLACK)
        sums = packed + pitch * (features + _SLACK)

        def multiply(
            matrix: Matrix, skip: Value, rows: Value, panel: Pointer, depth: Value, *out: Pointer | Value
        ) -> None:
            strides = em.index(matrix.row_stride), em.index(matrix.depth_stride)
            corner = em.address(matrix.first) + skip
            matrix.multiply().call(
                fn, corner, *strides, rows, panel, pitch, vectors, depth, *out, *Lookahead(fn).arguments()
            )

        self.query.pack(em, Block(fn.integer(0), features), queries, Panels(packed, pitch, features))
        with fn.loop(0, pitch, lanes) as lane:
            (peaks + lane).store(fn.constant(-math.inf, "float", lanes))
            (totals + lane).store(fn.constant(0, "float", lanes))
        visible = keys.min(queries.stop) if self.causal else keys
        with fn.loop(0, visible.max(1), _KEY_BLOCK) as key:  # Even without keys, the sums must be cleared.
            block = Block(key, (visible - key).min(_KEY_BLOCK))
            if self.mask is not None:
                self.mask.pack(em, block, queries, Panels(scores, pitch, block.length))
            has_mask = fn.integer(self.mask is not None)
            skip = key * em.index(heads.key.row_stride)
            multiply(heads.key, skip, block.length, packed, features, scores, pitch, has_mask)
            with fn.loop(0, pitch, lanes) as lane:
                if self.causal:
                    _hide_later_keys(scores + lane, pitch, block, queries.start + lane)
                correction = _advance_softmax(scores + lane, pitch, block.length, peaks + lane, totals + lane)
                with fn.when(key > 0):
                    _scale_rows(sums + lane, pitch, value_features, correction)
            skip = key * em.index(heads.value.depth_stride)
            multiply(heads.value, skip, value_features, scores, block.length, sums, pitch, key)
        with fn.loop(0, pitch, lanes) as lane:
            _scale_rows(sums + lane, pitch, value_features, _reciprocal((totals + lane).load(lanes)))
        with fn.blocks(0, value_features, CHUNK_ROWS) as (row, height):
            self.epilogue.store(em, Block(row, height), queries, sums + row * pitch, pitch)


def _hide_later_keys(scores: Pointer, pitch: Value, keys: Block, first_query: Value) -> None:
    fn, lanes = pitch.fn, pitch.fn.target.lanes
    with fn.loop((first_query + 1).max(keys.start), keys.stop) as key:
        place = scores + (key - keys.start) * pitch
        place.store(fn.select(fn.first_lanes(key - first_query), -math.inf, place.load(lanes)))


def _advance_softmax(scores: Pointer, pitch: Value, keys: Value, peak: Pointer, total: Pointer) -> Value:
    """Turn a block of scores into weights relative to the peak so far. Returns the factor for earlier weights."""
    fn, lanes = pitch.fn, pitch.fn.target.lanes
    old_peak = peak.load(lanes)
    highest = Variable(old_peak)
    with fn.loop(0, keys) as key:
        highest.set(highest.get().max((scores + key * pitch).load(lanes)))
    peak.store(highest.get())
    shift = _finite_peak(highest.get())
    correction = softmax_weight(old_peak - shift)
    added = Variable(fn.constant(0, "float", lanes))
    with fn.loop(0, keys) as key:
        weights = softmax_weight((scores + key * pitch).load(lanes) - shift)
        (scores + key * pitch).store(weights)
        added.set(added.get() + weights)
    total.store(total.load(lanes).fma(correction, added.get()))
    return correction


def _scale_rows(rows: Pointer, pitch: Value, count: Value, factor: Value) -> None:
    with pitch.fn.loop(0, count) as row:
        (rows + row * pitch).store((rows + row * pitch).load(factor.lanes) * factor)


def _finite_peak(peak: Value) -> Value:
    """A query that sees no key gets weights of zero rather than NaN."""
    return peak.fn.select(peak.eq(-math.inf), 0, peak)


def _reciprocal(total: Value) -> Value:
    return total.fn.select(total.eq(0), 0, 1 / total)


@dataclass(frozen=True)
class SingleQueryAttention(Kernel):
    """For decoding: two matrix-vector products for each head, with the keys in the lanes."""

    heads: Heads
    feature: Var
    query: Expr
    key: Var
    mask: Expr
    value_feature: Var
    out: Load

    @property
    def is_serial(self) -> bool:
        return False

    @property
    def scratch_bytes(self) -> Index:
        return (self.heads.features + self.heads.value_features + self.heads.keys + 6 * _SLACK) * 4

    def helpers(self, target: Target) -> Sequence[Routine]:
        return [Dot(self.heads.key.scalars), Combine(self.heads.value.scalars)]

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        with em.nest([self.heads.head], *worker.share(em.index(self.heads.head.extent)), []) as span, em.steps(span):
            self._emit_head(em, worker.scratch)

    def _emit_head(self, em: Emitter, query: Pointer) -> None:
        fn, lanes, heads = em.fn, em.fn.target.lanes, self.heads
        features, value_features, keys = map(em.index, (heads.features, heads.value_features, heads.keys))
        sums = query + features.round_up(_SLACK)
        scores = sums + value_features.round_up(_SLACK)

        with em.whole_nest([self.feature], []) as span, em.vectors(span) as feature:
            em.write(query + feature, em(self.query))
        key_matrix = em.address(heads.key.first), em.index(heads.key.row_stride), 1
        Dot(heads.key.scalars).call(fn, *key_matrix, keys, query, 0, 1, features, scores, 0, 0)

        highest = Variable(fn.constant(-math.inf, "float", lanes))
        with em.whole_nest([self.key], []) as span, em.vectors(span) as key:
            masked = (scores + key).load(lanes) + em(self.mask)
            masked = masked if em.mask is None else fn.select(em.mask, masked, -math.inf)
            (scores + key).store(masked)
            highest.set(highest.get().max(masked))
        shift = _finite_peak(horizontal(highest.get(), Value.max))
        total = Variable(fn.constant(0, "float", lanes))
        with fn.loop(0, keys, lanes) as key:
            weights = softmax_weight((scores + key).load(lanes) - shift)
            (scores + key).store(weights)
            total.set(total.get() + weights)

        value_matrix = em.address(heads.value.first), 1, em.index(heads.value.depth_stride)
        Combine(heads.value.scalars).call(fn, *value_matrix, value_features, scores, 0, 1, keys, sums, 0, 0)
        factor = _reciprocal(horizontal(total.get(), operator.add))
        with em.whole_nest([self.value_feature], []) as span, em.vectors(span) as feature:
            em.store(self.out, (sums + feature).load(lanes) * factor)
