"""Transposes squares in registers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from fxlower.executors.native.codegen.function import FunctionBuilder, Integer, Pointer, Register
from fxlower.executors.native.codegen.routine import Routine

_GROUP = 4
"""Lanes within which a shuffle is cheapest."""


class Squares(NamedTuple):
    start: Pointer
    pitch: Integer
    step: Integer
    """The distance from one square to the next."""

    @staticmethod
    def declare(fn: FunctionBuilder, element: str) -> Squares:
        return Squares(fn.pointer_parameter(element), *fn.integer_parameters(2))


@dataclass(frozen=True)
class TransposeSquares(Routine):
    """out[n, lane] = source[lane, n], in whole squares with the side of a vector."""

    element: str = "float"

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return Squares.declare(fn, self.element), Squares.declare(fn, self.element), fn.integer_parameter()

    def emit(self, fn: FunctionBuilder, source: Squares, out: Squares, count: Register) -> None:
        lanes = fn.isa.lanes
        with fn.loop(0, count) as square:
            rows = [(source.start + square * source.step + source.pitch * n).load(lanes) for n in range(lanes)]
            for n, column in enumerate(transposed(rows)):
                (out.start + square * out.step + out.pitch * n).store(column)


def transposed(rows: list[Register]) -> list[Register]:
    """A square of vectors. Groups of four lanes change places, and then each square of groups is interleaved twice."""
    lanes, rows = len(rows), list(rows)
    block = lanes // 2
    while block >= _GROUP:
        upper = [lane + lanes - block if lane & block else lane for lane in range(lanes)]
        lower = [lane + block for lane in upper]
        for top in (n for n in range(lanes) if not n & block):
            a, b = rows[top], rows[top + block]
            rows[top], rows[top + block] = a.shuffle(upper, b), a.shuffle(lower, b)
        block //= 2
    for _ in range(2):
        rows = [half for top in range(lanes) if not top & 2 for half in interleaved(rows[top], rows[top + 2])]
    return rows


def interleaved(a: Register, b: Register, run: int = 1) -> tuple[Register, Register]:
    """The low and the high halves of each group of lanes, with `a` and `b` taking turns after `run` lanes."""
    order = [0, a.lanes, 1, a.lanes + 1] if run == 1 else [0, 1, a.lanes, a.lanes + 1]
    low = [start + each for start in range(0, a.lanes, _GROUP) for each in order]
    return a.shuffle(low, b), a.shuffle([lane + _GROUP // 2 for lane in low], b)
