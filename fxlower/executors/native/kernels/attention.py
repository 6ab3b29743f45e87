"""Fused attention. Neither form holds more than a block of the score matrix, and both read keys and values in place."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen.evaluator import Emitter, horizontal
from fxlower.executors.native.codegen.function import Pointer, Value, Variable, concatenate
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.codegen.target import Target
from fxlower.executors.native.codegen.vector_math import softmax_weight
from fxlower.executors.native.expr.elements import Expr, Load
from fxlower.executors.native.expr.index import Index, Var
from fxlower.executors.native.kernels.gemm import Matrix
from fxlower.executors.native.kernels.kernel import Kernel, Worker, even_blocks
from fxlower.executors.native.kernels.packing import Block, Epilogue, Packer, Panels
from fxlower.executors.native.micro.gemm import CHUNK_ROWS, Combine, Dot, Transpose

_KEY_BLOCK = 128
_QUERY_BLOCK = 64
_KEYS_AT_ONCE = 4
"""An exponential is one long chain of dependent steps, so several are interleaved."""
_WIDEST_PANEL = 64
_SLACK = 16
"""Transposes and vector loops round their work up to this."""
_SCORES_WORDS = (_KEY_BLOCK + _SLACK) * _WIDEST_PANEL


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


class _Panel(NamedTuple):
    """Some queries, one in each lane, and what they keep in scratch memory from one block of keys to the next."""

    queries: Block
    pitch: Value
    peaks: Pointer
    totals: Pointer
    packed: Pointer
    sums: Pointer


@dataclass(frozen=True)
class TiledAttention(Kernel):
    """Queries lie in the lanes, so softmax needs no work across them. Panels of queries share each block of keys."""

    heads: Heads
    query: Packer
    mask: Packer | None
    epilogue: Epilogue
    causal: bool

    @property
    def is_serial(self) -> bool:
        return False

    @property
    def _query_words(self) -> Index:
        """What a panel keeps for each query."""
        return self.heads.features + self.heads.value_features + 2 * _SLACK + 2

    @property
    def scratch_bytes(self) -> Index:
        return (self._query_words * _QUERY_BLOCK + _SCORES_WORDS) * 4

    def helpers(self, target: Target) -> Sequence[Routine]:
        return [Transpose(), self.heads.key.multiply(), self.heads.value.multiply()]

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        lanes, queries = em.fn.target.lanes, em.index(self.heads.queries)
        vectors = queries.ceil_div(lanes)
        first, last = worker.share(em.index(self.heads.head.extent) * vectors)
        with (
            even_blocks(first, last, vectors, _QUERY_BLOCK // lanes) as (head, vector, taken),
            em.bind({self.heads.head: head}),
        ):
            start = vector * lanes
            self._emit_block(em, worker.scratch, Block(start, (taken * lanes).min(queries - start)))

    def _emit_block(self, em: Emitter, scratch: Pointer, queries: Block) -> None:
        fn, lanes, heads = em.fn, em.fn.target.lanes, self.heads
        features, value_features = em.index(heads.features), em.index(heads.value_features)
        with self._panels(em, scratch, queries) as panel:
            packed = Panels(panel.packed, panel.pitch, features)
            self.query.pack(em, Block(fn.integer(0), features), panel.queries, packed)
            with fn.loop(0, panel.pitch, lanes) as lane:
                (panel.peaks + lane).store(fn.constant(-math.inf, "float", lanes))
                (panel.totals + lane).store(fn.constant(0, "float", lanes))
        with (
            fn.loop(0, self._visible(em, queries).max(1), _KEY_BLOCK) as key,
            self._panels(em, scratch, queries) as panel,
        ):
            keys = Block(key, (self._visible(em, panel.queries) - key).min(_KEY_BLOCK))
            with fn.when(key.eq(0) | (keys.length > 0)):  # Even without keys, the sums must be cleared.
                self._attend(em, panel, keys, scratch)
        with self._panels(em, scratch, queries) as (own, pitch, _, totals, _, sums):
            with fn.loop(0, pitch, lanes) as lane:
                _scale_rows(sums + lane, pitch, value_features, _reciprocal((totals + lane).load(lanes)))
            with fn.blocks(0, value_features, CHUNK_ROWS) as (row, height):
                self.epilogue.store(em, Block(row, height), own, sums + row * pitch, pitch)

    @contextmanager
    def _panels(self, em: Emitter, scratch: Pointer, queries: Block) -> Iterator[_Panel]:
        target = em.fn.target
        with em.fn.blocks(0, queries.length, target.tile_vectors * target.lanes) as (first, count):
            peaks, pitch = scratch + _SCORES_WORDS + first * em.index(self._query_words), count.round_up(target.lanes)
            packed = peaks + 2 * pitch
            sums = packed + pitch * (em.index(self.heads.features) + _SLACK)
            yield _Panel(Block(queries.start + first, count), pitch, peaks, peaks + pitch, packed, sums)

    def _visible(self, em: Emitter, queries: Block) -> Value:
        """How many keys the last of the queries sees."""
        keys = em.index(self.heads.keys)
        return keys.min(queries.stop) if self.causal else keys

    def _attend(self, em: Emitter, panel: _Panel, keys: Block, scores: Pointer) -> None:
        fn, lanes, heads, (queries, pitch, peaks, totals, packed, sums) = em.fn, em.fn.target.lanes, self.heads, panel
        features, value_features = em.index(heads.features), em.index(heads.value_features)

        def multiply(
            matrix: Matrix, skip: Value, rows: Value, right: Pointer, depth: Value, *out: Pointer | Value
        ) -> None:
            left = em.address(matrix.first) + skip, em.index(matrix.row_stride), em.index(matrix.depth_stride), rows
            matrix.multiply().call(fn, *left, right, pitch, pitch // lanes, depth, *out, *Lookahead(fn).arguments())

        if self.mask is not None:
            self.mask.pack(em, keys, queries, Panels(scores, pitch, keys.length))
        has_mask = fn.integer(self.mask is not None)
        skip = keys.start * em.index(heads.key.row_stride)
        multiply(heads.key, skip, keys.length, packed, features, scores, pitch, has_mask)
        with fn.loop(0, pitch, lanes) as lane:
            if self.causal:
                _hide_later_keys(scores + lane, pitch, keys, queries.start + lane)
            correction = _advance_softmax(scores + lane, pitch, keys.length, peaks + lane, totals + lane)
            with fn.when(keys.start > 0):
                _scale_rows(sums + lane, pitch, value_features, correction)
        skip = keys.start * em.index(heads.value.depth_stride)
        multiply(heads.value, skip, value_features, scores, keys.length, sums, pitch, keys.start)


def _hide_later_keys(scores: Pointer, pitch: Value, keys: Block, first_query: Value) -> None:
    fn, lanes = pitch.fn, pitch.fn.target.lanes
    with fn.loop((first_query + 1).max(keys.start), keys.stop) as key:
        place = scores + (key - keys.start) * pitch
        place.store(fn.select(fn.first_lanes(key - first_query), -math.inf, place.load(lanes)))


def _advance_softmax(scores: Pointer, pitch: Value, keys: Value, peak: Pointer, total: Pointer) -> Value:
    """Turn a block of scores into weights relative to the peak so far. Returns the factor for earlier weights."""
    fn, lanes = pitch.fn, pitch.fn.target.lanes
    old_peak = peak.load(lanes)

    def rows(first: Value) -> list[Pointer]:
        return [scores + (first + n) * pitch for n in range(_KEYS_AT_ONCE)]

    for row in rows(keys)[:-1]:  # The last group is filled up with keys of no weight.
        row.store(fn.constant(-math.inf, "float", lanes))
    highest = Variable(old_peak)
    with fn.loop(0, keys, _KEYS_AT_ONCE) as key:
        highest.set(functools.reduce(Value.max, [row.load(lanes) for row in rows(key)], highest.get()))
    peak.store(highest.get())
    shift = _finite_peak(highest.get())
    correction = softmax_weight(old_peak - shift)
    added = Variable(fn.constant(0, "float", lanes))
    with fn.loop(0, keys, _KEYS_AT_ONCE) as key:
        together = softmax_weight(concatenate([row.load(lanes) - shift for row in rows(key)]))
        for n, row in enumerate(rows(key)):
            weights = together.shuffle(range(n * lanes, (n + 1) * lanes))
            row.store(weights)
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
