"""A tile's sums in registers, and the steps of a microkernel that add to them."""

from __future__ import annotations

import itertools

from fxlower.executors.native.codegen.function import FunctionBuilder, Integer, Pointer, Variable
from fxlower.executors.native.micro.descriptor import Microkernel


class Totals:
    words = 1
    """The words of the depth that one step takes."""

    def __init__(self, fn: FunctionBuilder, micro: Microkernel, height: int, width: int) -> None:
        self._micro, self._lanes = micro, micro.isa.lanes
        zero = fn.constant(0, micro.sum_word, self._lanes)
        self._rows = [[Variable(zero) for _ in range(width)] for _ in range(height)]

    def add(
        self, lefts: list[Pointer], rights: list[Pointer], pitch: Integer, count: int, stride: Integer | None = None
    ) -> None:
        """So many words of the depth: a `pitch` apart in the vectors, and in the rows a `stride` if any."""
        at_once, done = self._micro.words_by_lane, 0
        while done < count:
            rows = [each + (done if stride is None else stride * done) for each in lefts]
            vectors = [each + pitch * done for each in rights]
            if stride is None and self.words == 1 and 1 < at_once <= count - done:
                self._steps_by_lane(rows, vectors, pitch)
                done += at_once
            else:
                self._step(rows, vectors)
                done += self.words

    def by_rows(self) -> list[Variable]:
        """Once all steps are done."""
        return list(itertools.chain(*self._rows))

    def _step(self, lefts: list[Pointer], rights: list[Pointer]) -> None:
        micro, vectors = self._micro, [right.load(self._lanes) for right in rights]
        for left, totals in zip(lefts, self._rows, strict=True):
            word = micro.widened(left.load().splat(self._lanes))
            for vector, total in zip(vectors, totals, strict=True):
                total.set(micro.multiply_add(word, vector, total.get()).pinned())

    def _steps_by_lane(self, lefts: list[Pointer], rights: list[Pointer], pitch: Integer) -> None:
        micro = self._micro
        rows = [micro.widened(left.load(micro.words_by_lane)) for left in lefts]
        for lane, (n, right) in itertools.product(range(micro.words_by_lane), enumerate(rights)):
            vector = (right + pitch * lane).load(self._lanes)
            for words, own in zip(rows, self._rows, strict=True):
                own[n].set(micro.accumulate_lane(words, lane, vector, own[n].get()).pinned())


class PairedTotals(Totals):
    """Of the two totals that two rows have for a vector, each holds both rows' sums for half of its columns."""

    words = 2

    def by_rows(self) -> list[Variable]:
        upper = [lane // 2 * 4 + lane % 2 for lane in range(self._lanes)]
        for first, second in zip(itertools.chain(*self._rows[::2]), itertools.chain(*self._rows[1::2]), strict=True):
            low, high = first.get(), second.get()
            first.set(low.shuffle(upper, high))
            second.set(low.shuffle([lane + 2 for lane in upper], high))
        return super().by_rows()

    def _step(self, lefts: list[Pointer], rights: list[Pointer]) -> None:
        lanes, multiply = self._lanes, self._micro.multiply_pairs
        assert multiply is not None
        pairs = [
            upper.load(2).shuffle([lane % 4 for lane in range(lanes)], lower.load(2))
            for upper, lower in zip(lefts[::2], lefts[1::2], strict=True)
        ]
        for (n, right), half in itertools.product(enumerate(rights), range(2)):
            columns = (right + half * lanes).load(lanes)
            for rows, own in zip(pairs, self._rows[half::2], strict=True):
                own[n].set(multiply(rows, columns, own[n].get()).pinned())
