"""`ops.Topk`. Elements become integer keys, which are filtered if few are wanted, and then sorted stably."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fxlower.executors.native.codegen.evaluator import Evaluator, horizontal
from fxlower.executors.native.codegen.function import BITS, FunctionBuilder, Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import MOST_LANES
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.expr.elements import Apply, Expr, Load, literal
from fxlower.executors.native.expr.index import ONE, Index, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Worker
from fxlower.ir import DType

_SHORT_DIGIT, _LONG_DIGIT = 8, 11
"""The lengths of a digit in bits. Long ones save a pass, if the keys far outnumber their buckets."""


def key_of(x: Expr, *, descending: bool) -> Expr:
    """A signed integer in the elements' order: the zeros are equal, and so are the NaNs, which are the largest."""
    dtype = DType.I64 if x.dtype.itemsize == 8 else DType.I32
    key = x.cast(dtype)
    if x.dtype.is_float:
        bits = Apply("bitcast", dtype, [x + 0.0])
        flipped = bits.map("xor", bits.map("shift_right", 8 * dtype.itemsize - 1).map("and", dtype.highest))
        key = x.map("eq", x).where(flipped, literal(dtype.highest, dtype))
    return key.map("not") if descending else key


class _Entries(NamedTuple):
    """The arrays that are sorted together. Each has room for whole vectors."""

    keys: Pointer
    places: Pointer

    @staticmethod
    def declare(fn: FunctionBuilder, key: str) -> _Entries:
        return _Entries(fn.pointer_parameter(key), fn.pointer_parameter("i64"))


@dataclass(frozen=True)
class Sort(Kernel):
    """For each `line`, `out` at each `rank` is the `step` of the key of that rank."""

    line: Var
    step: Var
    rank: Var
    out: Load
    key: Expr

    @property
    def work(self) -> Index:
        return self.line.extent * (self.step.extent * tuning.FILTER_WORK + self.rank.extent * tuning.SORT_WORK)

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return [(self.step.extent + MOST_LANES) * size for size in (self.key.dtype.itemsize, 8)] * 2

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, key = ev.fn, f"i{8 * self.key.dtype.itemsize}"
        entries, spare = (_Entries(worker.scratch[at].to(key), worker.scratch[at + 1].to("i64")) for at in (0, 2))
        with (
            worker.tasks(ev.index(self.line.extent)) as own,
            fn.loop(own.start, own.stop) as line,
            ev.bind({self.line: line}, [self.key, self.out.offset]),
        ):
            with ev.streaming(self.line), ev.whole_nest([self.step], []) as span, ev.vectors(span) as step:
                (entries.keys + step).store(ev(self.key).splat(ev.lanes))
            _Order(key).call(fn, entries, spare, ev.index(self.step.extent), ev.index(self.rank.extent))
            is_dense = self.out.offset.stride(self.rank) == ONE
            with ev.whole_nest([self.rank], []) as span, (ev.vectors if is_dense else ev.steps)(span) as rank:
                ev.store(self.out, (spare.places + rank).load(ev.lanes))


@dataclass(frozen=True)
class _Order(Routine):
    """Leaves in `spare.places` the positions of the `wanted` smallest keys, in order. All else is overwritten."""

    key: str

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return _Entries.declare(fn, self.key), _Entries.declare(fn, self.key), *fn.integer_parameters(2)

    def emit(self, fn: FunctionBuilder, entries: _Entries, spare: _Entries, length: Register, wanted: Register) -> None:
        lanes, count = fn.isa.lanes, Variable(length)
        groups = wanted.max(1).round_up(lanes)
        is_filtered = length >= groups * tuning.FEWEST_IN_GROUP
        with fn.when(is_filtered):
            count.set(_keep_up_to(entries, length, _threshold(entries.keys, length, groups, spare.keys)))
        with fn.when(~is_filtered), fn.loop(0, length, lanes) as first:
            (entries.places + first).store(fn.vector(range(lanes), "i64") + first)
        is_short = count.get() <= tuning.LONGEST_COUNTED_SORT * lanes
        with fn.when(is_short):
            _sort_by_counting(entries, spare.places, count.get())
        with fn.when(~is_short):
            _sort_by_digits(entries, spare, count.get())


def _threshold(keys: Pointer, length: Register, groups: Register, least: Pointer) -> Register:
    """The largest of the smallest keys of some groups. At least as many keys as groups are no larger."""
    fn, lanes = length.fn, length.fn.isa.lanes
    with fn.loop(0, groups, lanes) as group:
        (least + group).store((keys + group).load(lanes))
    with fn.loop(groups, length - groups + 1, groups) as first, fn.loop(0, groups, lanes) as group:
        (least + group).store((least + group).load(lanes).min((keys + first + group).load(lanes)))
    largest = Variable(least.load(lanes))
    with fn.loop(lanes, groups, lanes) as group:
        largest.set(largest.get().max((least + group).load(lanes)))
    return horizontal(largest.get(), Register.max)


def _keep_up_to(entries: _Entries, length: Register, threshold: Register) -> Register:
    """Moves those keys to the front, and returns their number."""
    fn, lanes = length.fn, length.fn.isa.lanes
    count = Variable(fn.integer(0))
    with (
        fn.blocks(0, length, lanes) as (first, width),
        fn.when(((entries.keys + first).load(lanes) <= threshold).any()),
        fn.loop(first, first + width) as place,
    ):
        key = (entries.keys + place).load()
        (entries.keys + count.get()).store(key)
        (entries.places + count.get()).store(place)
        count.set(count.get() + (key <= threshold).convert("zext", "i64"))
    return count.get()


def _sort_by_counting(entries: _Entries, out: Pointer, count: Register) -> None:
    """A key's rank is the number that come before it. That is quadratic, but has no branch."""
    fn, lanes, key = count.fn, count.fn.isa.lanes, entries.keys.element
    ranks = fn.allocate(key, lanes)
    with fn.blocks(0, count, lanes) as (first, width):
        own, before = (entries.keys + first).load(lanes), Variable(fn.constant(0, key, lanes))
        with fn.loop(0, count) as other:
            rival, is_earlier = (entries.keys + other).load(), ~fn.first_lanes((other - first + 1).max(0))
            before.set(before.get() - ((rival < own) | rival.eq(own) & is_earlier).convert("sext", key))
        ranks.store(before.get())
        with fn.loop(0, width) as lane:
            (out + _as_i64((ranks + lane).load())).store((entries.places + first + lane).load())


def _sort_by_digits(entries: _Entries, spare: _Entries, count: Register) -> None:
    """Sorts from the lowest digit up, skipping those that all keys share."""
    fn, lanes, key = count.fn, count.fn.isa.lanes, entries.keys.element
    differing, starts = Variable(fn.constant(0, key, lanes)), fn.allocate("i64", 1 << _LONG_DIGIT)
    with fn.blocks(0, count, lanes) as (first, width):
        found = fn.select(fn.first_lanes(width), (entries.keys + first).load(lanes) ^ entries.keys.load(), 0)
        differing.set(differing.get() | found)
    varying, is_in_spare = _as_i64(horizontal(differing.get(), Register.__or__)), Variable(fn.constant(0, "i1"))
    bits = fn.select(count >= 16 << _LONG_DIGIT, _LONG_DIGIT, _SHORT_DIGIT)
    digits = fn.integer(1) << bits
    with fn.loop(0, BITS[key], bits) as shift, fn.when((varying >> shift & digits - 1).ne(0)):
        source = _Entries(*map(functools.partial(fn.choose, is_in_spare.get()), spare, entries))
        target = _Entries(*map(functools.partial(fn.choose, is_in_spare.get()), entries, spare))

        def bucket(at: Register) -> Pointer:
            return starts + (_as_i64((source.keys + at).load() ^ 1 << BITS[key] - 1) >> shift & digits - 1)

        with fn.loop(0, digits, lanes) as digit:
            (starts + digit).store(fn.constant(0, "i64", lanes))
        with fn.loop(0, count) as at:
            (tally := bucket(at)).store(tally.load() + 1)
        total = Variable(fn.integer(0))
        with fn.loop(0, digits) as digit:
            size = (starts + digit).load()
            (starts + digit).store(total.get())
            total.set(total.get() + size)
        with fn.loop(0, count) as at:
            (tally := bucket(at)).store((place := tally.load()) + 1)
            for old, new in zip(source, target, strict=True):
                (new + place).store((old + at).load())
        is_in_spare.set(~is_in_spare.get())
    with fn.when(~is_in_spare.get()), fn.loop(0, count, lanes) as first:
        (spare.places + first).store((entries.places + first).load(lanes))


def _as_i64(x: Register) -> Register:
    return x if x.element == "i64" else x.convert("sext", "i64")
