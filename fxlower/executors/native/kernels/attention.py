"""Fused attention. It holds only a block of the score matrix, and reads keys and values in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen import vector_math
from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import Pointer, Register, Variable, concatenate
from fxlower.executors.native.codegen.isa import MOST_LANES
from fxlower.executors.native.codegen.lookahead import Lookahead
from fxlower.executors.native.codegen.vector_math import softmax_weight
from fxlower.executors.native.expr.elements import Load
from fxlower.executors.native.expr.index import ONE, Index, Var, number
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.packing import Epilogue, Matrix, Packer, Panels, Staged
from fxlower.executors.native.kernels.tasks import Block, Worker, even_blocks
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.operands import Rows, Sums, Unit
from fxlower.executors.native.micro.table import widening

_SOFTMAX_WORK = 32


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
    causal: bool

    def work(self, queries: Index) -> Index:
        return self.head.extent * queries * self.keys * (self.features + self.value_features + _SOFTMAX_WORK)

    def announce(self, ev: Evaluator, ahead: Lookahead, keys: Block, *, values: bool) -> None:
        """List the memory of some keys, or of their values."""
        matrix, width = (self.value, self.value_features) if values else (self.key, self.features)
        stride = matrix.depth_stride if values else matrix.row_stride
        with ev.fn.loop(keys.start, keys.stop) as key:
            ahead.add(ev.address(matrix.first) + key * ev.index(stride), ev.index(width) * matrix.dtype.itemsize)


class _Panel(NamedTuple):
    """Some queries, one in each lane, and what they keep in scratch memory from one block of keys to the next."""

    queries: Block
    pitch: Register
    peaks: Pointer
    totals: Pointer
    packed: Pointer
    sums: Pointer


class _Operand(NamedTuple):
    """Keys, or the features of their values, as the rows that a microkernel broadcasts."""

    micro: Microkernel
    unit: Unit
    rows: Rows

    def first(self, count: Register) -> _Operand:
        return self._replace(rows=self.rows._replace(length=count))


@dataclass(frozen=True)
class Narrowed:
    """Values as words of two 16-bit floats, which a thread makes once for each head that it meets."""

    micro: Microkernel
    values: Packer
    """A word holds one feature of two keys."""


@dataclass(frozen=True)
class TiledAttention(Kernel):
    """Queries lie in the lanes, so softmax needs no work across them. Panels of queries share each block of keys."""

    heads: Heads
    query: Packer
    mask: Packer | None
    epilogue: Epilogue
    staged_keys: Staged | None
    staged_values: Staged | None
    """Keys and values that are narrower than f32 are widened into scratch memory, a block at a time."""
    narrowed: Narrowed | None = None
    normalizers: Load | None = None
    """The load of a head's first normalizer, if those are wanted."""

    @property
    def work(self) -> Index:
        return self.heads.work(self.heads.queries + tuning.STREAMING_WORK)

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        """For each query its scores, peak, total, features and sums, and then any copies of keys and values.

        Transposes take whole squares.
        """
        rows = number(tuning.KEY_BLOCK), ONE, ONE, self.heads.features, self.heads.value_features
        key_copies = self.heads.features * (4 * tuning.KEY_BLOCK * bool(self.staged_keys))
        value_copies = self.heads.value_features * (
            (self.heads.keys + 1) * 2 if self.narrowed else 4 * tuning.KEY_BLOCK * bool(self.staged_values)
        )
        by_query = ((each + MOST_LANES * (each != ONE)) * (4 * tuning.QUERY_BLOCK) for each in rows)
        return *by_query, key_copies, value_copies

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        lanes, queries = ev.fn.isa.lanes, ev.index(self.heads.queries)
        vectors, together = queries.ceil_div(lanes), tuning.QUERY_BLOCK // lanes
        held = Variable(ev.fn.integer(-1))
        with (
            worker.tasks(ev.index(self.heads.head.extent) * vectors, step=vectors.min(together).max(1)) as chunk,
            even_blocks(chunk, vectors, together) as (head, own),
            ev.bind({self.heads.head: head}),
        ):
            if self.narrowed:
                with ev.fn.when(held.get().ne(head)):
                    self._narrow_values(ev, self.narrowed, worker.scratch[-1])
                    held.set(head)
            self._emit_block(ev, worker.scratch, own.scaled(lanes, queries))

    def _narrow_values(self, ev: Evaluator, narrowed: Narrowed, words: Pointer) -> None:
        zero, width = ev.fn.integer(0), ev.index(self.heads.value_features)
        pairs = Block(zero, ev.index(self.heads.keys).ceil_div(narrowed.micro.depth))
        narrowed.values.copy_columns(ev, Block(zero, width), pairs, words, width)

    def _emit_block(self, ev: Evaluator, scratch: Sequence[Pointer], queries: Block) -> None:
        fn, lanes, heads = ev.fn, ev.fn.isa.lanes, self.heads
        features, value_features = ev.index(heads.features), ev.index(heads.value_features)
        with self._panels(ev, scratch, queries) as panel:
            packed = Panels(widening(fn.isa), panel.packed, panel.pitch, features)
            self.query.pack(ev, Block(fn.integer(0), features), panel.queries, packed)
            with fn.loop(0, panel.pitch, lanes) as lane:
                (panel.peaks + lane).store(fn.constant(-math.inf, "float", lanes))
                (panel.totals + lane).store(fn.constant(0, "float", lanes))
        with fn.loop(0, self._visible(ev, queries).max(1), tuning.KEY_BLOCK) as key:
            by_key, by_feature = self._operands(ev, self._block_of_keys(ev, key, queries), *scratch[-2:])
            with self._panels(ev, scratch, queries) as panel:
                keys = self._block_of_keys(ev, key, panel.queries)
                with fn.when(key.eq(0) | (keys.length > 0)):  # Even without keys, the sums must be cleared.
                    self._attend(ev, panel, keys, scratch[0], by_key.first(keys.length), by_feature)
        with self._panels(ev, scratch, queries) as (own, pitch, peaks, totals, _, sums):
            with fn.loop(0, pitch, lanes) as lane:
                _scale_rows(sums + lane, pitch, value_features, reciprocal((totals + lane).load(lanes)))
                if self.normalizers is not None:
                    peak, total = ((each + lane).load(lanes) for each in (peaks, totals))
                    normalizer = fn.select(total.eq(0), 0, peak + vector_math.apply("log", total))
                    (ev.address(self.normalizers) + own.start + lane).store(
                        normalizer, fn.first_lanes(own.length - lane)
                    )
            with fn.blocks(0, value_features, tuning.CHUNK_ROWS) as (row, height):
                self.epilogue.store(ev, Block(row, height), own, sums + row * pitch, pitch)

    @contextmanager
    def _panels(self, ev: Evaluator, scratch: Sequence[Pointer], queries: Block) -> Iterator[_Panel]:
        isa, (_, peaks, totals, packed, sums, *_) = ev.fn.isa, scratch
        with ev.fn.blocks(0, queries.length, widening(isa).columns) as (first, count):
            packed += first * (ev.index(self.heads.features) + MOST_LANES)
            sums += first * (ev.index(self.heads.value_features) + MOST_LANES)
            own = Block(queries.start + first, count)
            yield _Panel(own, count.round_up(isa.lanes), peaks + first, totals + first, packed, sums)

    def _visible(self, ev: Evaluator, queries: Block) -> Register:
        """How many keys the last of the queries sees."""
        keys = ev.index(self.heads.keys)
        return keys.min(queries.stop) if self.heads.causal else keys

    def _block_of_keys(self, ev: Evaluator, first: Register, queries: Block) -> Block:
        return Block(first, (self._visible(ev, queries) - first).min(tuning.KEY_BLOCK))

    def _attend(
        self, ev: Evaluator, panel: _Panel, keys: Block, scores: Pointer, by_key: _Operand, by_feature: _Operand
    ) -> None:
        fn, lanes, heads, (queries, pitch, peaks, totals, packed, sums) = ev.fn, ev.fn.isa.lanes, self.heads, panel

        def multiply(
            micro: Microkernel, unit: Unit, left: Rows, depth: Register, right: Pointer, out: Sums, then: Block
        ) -> None:
            ahead = Lookahead(fn)
            if not (self.narrowed or self.staged_keys):
                with fn.when(queries.length < tuning.FEWEST_UNHURRIED_QUERIES):
                    heads.announce(ev, ahead, then, values=out.start is scores)
            words = depth.ceil_div(micro.depth)
            block = Panels(micro, right, pitch, words).block(pitch // lanes, words)
            MultiplyBlock(micro, unit).call(fn, left, block, out, ahead.wanted())

        if self.mask is not None:
            self.mask.pack(ev, keys, queries, Panels(widening(fn.isa), scores, pitch, keys.length))
        multiply(
            *by_key, ev.index(heads.features), packed, Sums(scores, pitch, fn.integer(self.mask is not None)), keys
        )
        with fn.loop(0, pitch, lanes) as lane:
            if heads.causal:
                hide_later_keys(scores + lane, pitch, keys, queries.start + lane)
            places = scores + lane, peaks + lane, totals + lane
            correction = _advance_softmax(*places, pitch, keys.length, in_pairs=self.narrowed is not None)
            with fn.when(keys.start > 0):
                _scale_rows(sums + lane, pitch, ev.index(heads.value_features), correction)
        multiply(*by_feature, keys.length, scores, Sums(sums, pitch, keys.start), Block(keys.stop, keys.length))

    def _operands(
        self, ev: Evaluator, keys: Block, key_copies: Pointer, value_copies: Pointer
    ) -> tuple[_Operand, _Operand]:
        """A block of keys, and their values."""
        fn, heads, zero, one, wide = ev.fn, self.heads, ev.fn.integer(0), ev.fn.integer(1), widening(ev.fn.isa)
        features, value_features = (Block(zero, ev.index(each)) for each in (heads.features, heads.value_features))

        def in_place(matrix: Matrix, rows: Block, start: Register) -> _Operand:
            return _Operand(micro := widening(fn.isa, matrix.dtype), matrix.unit, matrix.rows(ev, micro, rows, start))

        def copied_values(micro: Microkernel, first: Pointer) -> _Operand:
            return _Operand(micro, Unit.ROWS, Rows(first, one, value_features.length, value_features.length))

        if self.staged_keys:
            by_key = _Operand(wide, Unit.DEPTH, self.staged_keys.stage(ev, wide, keys, features, key_copies))
        else:
            by_key = in_place(heads.key, keys, zero)
        if self.narrowed:
            micro = self.narrowed.micro
            words = keys.start // micro.depth * value_features.length
            return by_key, copied_values(micro, value_copies.to(micro.broadcast_word) + words)
        if self.staged_values:
            self.staged_values.stage(ev, wide, keys, value_features, value_copies)
            return by_key, copied_values(wide, value_copies)
        return by_key, in_place(heads.value, value_features, keys.start)


def hide_later_keys(scores: Pointer, pitch: Register, keys: Block, first_query: Register) -> None:
    fn, lanes = pitch.fn, pitch.fn.isa.lanes
    with fn.loop((first_query + 1).max(keys.start), keys.stop) as key:
        place = scores + (key - keys.start) * pitch
        place.store(fn.select(fn.first_lanes(key - first_query), -math.inf, place.load(lanes)))


def _advance_softmax(
    scores: Pointer, peak: Pointer, total: Pointer, pitch: Register, keys: Register, *, in_pairs: bool
) -> Register:
    """Turn a block of scores into weights relative to the peak so far. Returns the factor for earlier weights."""
    fn, lanes = pitch.fn, pitch.fn.isa.lanes
    old_peak = peak.load(lanes)

    def rows(first: Register) -> list[Pointer]:
        return [scores + (first + n) * pitch for n in range(tuning.KEYS_AT_ONCE)]

    for row in rows(keys)[:-1]:  # The last group is filled up with keys of no weight.
        row.store(fn.constant(-math.inf, "float", lanes))
    highest = Variable(old_peak)
    with fn.loop(0, keys, tuning.KEYS_AT_ONCE) as key:
        highest.set(functools.reduce(Register.max, [row.load(lanes) for row in rows(key)], highest.get()))
    peak.store(highest.get())
    shift = finite_peak(highest.get())
    correction = softmax_weight(old_peak - shift)
    added = Variable(fn.constant(0, "float", lanes))
    with fn.loop(0, keys, tuning.KEYS_AT_ONCE) as key:
        together = softmax_weight(concatenate([row.load(lanes) - shift for row in rows(key)]))
        weights = [together.shuffle(range(start, start + lanes)) for start in range(0, together.lanes, lanes)]
        added.set(sum(weights, added.get()))
        words = list(map(_bfloat16_pair, weights[::2], weights[1::2])) if in_pairs else weights
        for row, word in zip(rows(key >> int(in_pairs)), words, strict=False):
            row.store(word)
    total.store(total.load(lanes).fma(correction, added.get()))
    return correction


def _bfloat16_pair(low: Register, high: Register) -> Register:
    """Ties round up, which is quicker. A NaN need not survive, since it is in the total too."""
    low, high = (each.bitcast("i32") + 0x8000 for each in (low, high))
    return (low.binary("lshr", 16) | high & -0x10000).bitcast("float")


def _scale_rows(rows: Pointer, pitch: Register, count: Register, factor: Register) -> None:
    with pitch.fn.loop(0, count) as row:
        (rows + row * pitch).store((rows + row * pitch).load(factor.lanes) * factor)


def finite_peak(peak: Register) -> Register:
    """A query that sees no key gets weights of zero rather than NaN."""
    return peak.fn.select(peak.eq(-math.inf), 0, peak)


def reciprocal(total: Register) -> Register:
    return total.fn.select(total.eq(0), 0, 1 / total)
