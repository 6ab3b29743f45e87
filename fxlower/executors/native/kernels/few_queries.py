"""Fused attention for decoding, which is bound by reading the keys and values."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from fxlower.executors.native.codegen.evaluator import Evaluator, Span, horizontal
from fxlower.executors.native.codegen.function import Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import MOST_LANES
from fxlower.executors.native.codegen.vector_math import softmax_weight
from fxlower.executors.native.expr.elements import Expr, Load, substitute
from fxlower.executors.native.expr.index import Index, Var, number, variable
from fxlower.executors.native.expr.terms import Rewriter, Term
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.attention import Heads, finite_peak, reciprocal
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Block, Worker, equal_part
from fxlower.executors.native.micro.gemv import MOST_COLUMNS, DotProducts, WeightedSums
from fxlower.executors.native.micro.operands import Columns, Sums
from fxlower.executors.native.micro.table import widening


@dataclass(frozen=True)
class FewQueryAttention(Kernel):
    """Two matrix-vector products for each few queries, with the keys in the lanes.

    With too few queries for the threads, the keys are split too, and a second phase merges the parts.
    A query's part is its weighted sums, its peak and its total weight.
    """

    heads: Heads
    position: Var
    feature: Var
    query: Expr
    key: Var
    mask: Expr
    value_feature: Var
    out: Load
    key_scale: Expr | None
    value_scale: Expr | None
    """The factors of a key's stored elements, and of its value's. They are applied to its score and its weight."""
    members: int = 1
    """The heads that share their keys. They count as one head, whose queries are theirs in turn."""

    def sharing_keys(self, members: int) -> FewQueryAttention:
        """The same attention, reading the keys and values once for that many heads."""
        heads = self.heads
        group, first = variable("g", heads.head.extent // number(members))
        position, place = variable("p", heads.queries * members)
        head, query = first * members + place % number(members), place // number(members)
        moved = Rewriter(dict[Term, Term]({heads.head: head, self.position: query}).get)
        scaled, mask, out = moved(self.query), moved(self.mask), moved(self.out)
        shared = heads.key, heads.value
        key, value = (replace(x, first=substitute(x.first, heads.head, first * members)) for x in shared)
        scales = self.key_scale, self.value_scale
        key_scale, value_scale = (x and substitute(x, heads.head, first * members) for x in scales)
        heads = replace(heads, head=group, queries=position.extent, key=key, value=value)
        shared_heads = replace(self, heads=heads, key_scale=key_scale, value_scale=value_scale, members=members)
        return replace(shared_heads, position=position, query=scaled, mask=mask, out=out)

    @property
    def work(self) -> Index:
        return self.heads.work(self.heads.queries) * tuning.STREAMING_WORK

    @property
    def _part_words(self) -> Index:
        return self.heads.value_features + 2 * MOST_LANES

    @property
    def _together(self) -> int:
        return min(self.heads.queries.constant or MOST_COLUMNS, MOST_COLUMNS)

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        lengths = self.heads.features, self.heads.keys + MOST_LANES, self._part_words
        return [each * (4 * self._together) for each in lengths]

    @property
    def shared_bytes(self) -> Index:
        return self._part_words * (4 * self._together * 2 * tuning.TASKS_FOR_EACH_THREAD)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, keys, words = ev.fn, ev.index(self.heads.keys), ev.index(self._part_words * self._together)
        count = ev.index(self.heads.head.extent) * ev.index(self.heads.queries).ceil_div(self._together)
        wanted = fn.select(worker.threads > 1, worker.threads * tuning.TASKS_FOR_EACH_THREAD, 1)
        splits = wanted.ceil_div(count.max(1)).min(keys // tuning.FEWEST_SPLIT_KEYS).max(1)
        vectors, scores, own_parts = worker.scratch
        with fn.when(splits > 1):
            worker.barrier()
        with (
            worker.tasks(count * splits) as chunk,
            fn.loop(chunk.start, chunk.stop) as task,
            self._at(ev, task // splits) as queries,
        ):
            visible = keys.min(queries.stop.ceil_div(self.members)) if self.heads.causal else keys
            parts = fn.choose(splits > 1, worker.shared + task * words, own_parts)
            self._attend(ev, queries, equal_part(visible, task % splits, splits, MOST_LANES), vectors, scores, parts)
            with fn.when(splits.eq(1)), self._each(ev, queries) as n:
                self._merge(ev, parts + n * ev.index(self._part_words), splits)
        with fn.when(splits > 1):
            worker.barrier()
            with (
                worker.tasks(count, work=count * splits * words) as chunk,
                fn.loop(chunk.start, chunk.stop) as task,
                self._at(ev, task) as queries,
                self._each(ev, queries) as n,
            ):
                self._merge(ev, worker.shared + task * splits * words + n * ev.index(self._part_words), splits)

    @contextmanager
    def _at(self, ev: Evaluator, task: Register) -> Iterator[Block]:
        """Binds the head, and gives the queries."""
        queries = ev.index(self.heads.queries)
        groups = queries.ceil_div(self._together)
        with ev.bind({self.heads.head: task // groups}):
            yield equal_part(queries, task % groups, groups)

    @contextmanager
    def _each(self, ev: Evaluator, queries: Block) -> Iterator[Register]:
        with ev.fn.loop(0, queries.length) as n, ev.bind({self.position: queries.start + n}):
            yield n

    def _attend(
        self, ev: Evaluator, queries: Block, keys: Block, vectors: Pointer, scores: Pointer, parts: Pointer
    ) -> None:
        fn, heads, zero = ev.fn, self.heads, ev.fn.integer(0)
        features, pitch, words = map(ev.index, (heads.features, heads.keys + MOST_LANES, self._part_words))
        with self._each(ev, queries) as n, ev.whole_nest([self.feature], []) as span, ev.vectors(span) as feature:
            ev.write(vectors + n * features + feature, ev(self.query))
        micro, columns = widening(fn.isa, heads.key.first.dtype), Columns(vectors, features, queries.length, features)
        DotProducts(micro).call(fn, heads.key.rows(ev, micro, keys, 0), columns, Sums(scores, pitch, zero))
        with self._each(ev, queries) as n:
            self._weigh(ev, keys, scores + n * pitch, parts + n * words)
        micro, weights = widening(fn.isa, heads.value.first.dtype), Columns(scores, pitch, queries.length, keys.length)
        values = heads.value.rows(ev, micro, Block(zero, ev.index(heads.value_features)), keys.start)
        WeightedSums(micro).call(fn, values, weights, Sums(parts + 2, words, zero))

    def _weigh(self, ev: Evaluator, keys: Block, scores: Pointer, part: Pointer) -> None:
        """Turns one query's scores into weights, and stores their peak and total."""
        fn, lanes = ev.fn, ev.fn.isa.lanes
        highest = Variable(fn.constant(-math.inf, "float", lanes))
        seen = keys.stop.min(ev.index(self.position.index) // self.members + 1) if self.heads.causal else keys.stop
        span = Span(self.key, keys.start, keys.stop, -keys.start)
        with ev.vectors(span, aligned=False) as key:
            is_seen = fn.first_lanes((seen - keys.start - key).max(0))
            score = (scores + key).load(lanes)
            if self.key_scale is not None:  # An infinite scale gives NaN, as it does in the key's own elements.
                score = score * (scale := ev(self.key_scale)) + (scale - scale)
            masked = fn.select(is_seen, score + ev(self.mask), -math.inf)
            (scores + key).store(masked)
            highest.set(highest.get().max(masked))
        peak = horizontal(highest.get(), Register.max)
        total = Variable(fn.constant(0, "float", lanes))
        with fn.loop(0, keys.length, lanes) as key:
            weights = softmax_weight((scores + key).load(lanes) - finite_peak(peak))
            (scores + key).store(weights)
            total.set(total.get() + weights)
        if self.value_scale is not None:
            with ev.vectors(span, aligned=False) as key:
                (scores + key).store((scores + key).load(lanes) * ev(self.value_scale))
        part.store(peak)
        (part + 1).store(horizontal(total.get(), operator.add))

    def _merge(self, ev: Evaluator, parts: Pointer, count: Register) -> None:
        fn, lanes, words = ev.fn, ev.fn.isa.lanes, ev.index(self._part_words * self._together)
        peak, total = Variable(parts.load()), Variable(fn.constant(0, "float"))
        with fn.loop(0, count * words, words) as at:
            peak.set(peak.get().max((parts + at).load()))
        with fn.loop(0, count * words, words) as at:  # Each peak gives way to its part's weight.
            (parts + at).store(softmax_weight((parts + at).load() - finite_peak(peak.get())))
            total.set((parts + at).load().fma((parts + at + 1).load(), total.get()))
        with ev.whole_nest([self.value_feature], []) as span, ev.vectors(span) as feature:
            sums = Variable(fn.constant(0, "float", lanes))
            with fn.loop(0, count * words, words) as at:
                sums.set((parts + at + 2 + feature).load(lanes).fma((parts + at).load(), sums.get()))
            ev.store(self.out, sums.get() * reciprocal(total.get()))
