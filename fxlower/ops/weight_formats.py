"""The formats that hold a row of 8-bit weights in 4 bits each, and how a row is fitted to them.

Each *group* of 32 weights has a step and an offset, and a code stands for the u8 code * step + offset. A group takes 16
bytes, whose low halves are its first 16 codes and whose high halves its last. A *block* is a few groups, and then 4
bytes that give their steps and offsets. Formats differ in those bytes alone.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from fxlower.ir import Dim, DType
from fxlower.ops.tensor import Tensor, concat

LARGEST = 127
BIAS = 128
"""The difference between an i8 and the u8 that stands for it."""
GROUP, LAST_CODE = 32, 15
_LONGEST_STEP = 16
_FEWEST_HALF_STEPS, _MOST_HALF_STEPS = 8, 23
_COVERED_RANGE = 0.97
"""Clipping a group's extremes a little costs less than the finer step gains."""


class Grid(NamedTuple):
    """The 16 values that a group's codes stand for. Both fields hold whole numbers, as floats."""

    step: Tensor
    half_steps: Tensor
    """The half steps from the lowest value up to 0."""

    @property
    def lowest(self) -> Tensor:
        return -(self.step * self.half_steps * 0.5).map("floor")

    def codes(self, x: Tensor) -> Tensor:
        return _clamped(((x - self.lowest) / self.step).map("round"), 0, LAST_CODE)

    @staticmethod
    def fitted(groups: Tensor, axis: int) -> "Grid":
        """Of the four grids around the one that just covers a group, that with the least squared error."""
        best: list[Tensor] = []
        for grid in Grid.candidates(groups, axis, range(2), range(2)):
            difference = grid.codes(groups) * grid.step + grid.lowest - groups
            found = [(difference * difference).reduce("sum", [axis]), *grid]
            best = [(found[0] < best[0]).where(a, b) for a, b in zip(found, best, strict=True)] if best else found
        return Grid(*best[1:])

    @staticmethod
    def candidates(
        groups: Tensor, axis: int, lengthenings: Iterable[Tensor | int], lowerings: Iterable[Tensor | int]
    ) -> "Iterator[Grid]":
        """Grids around the one that just covers a group, with so much added to its step and to its half steps."""
        low, high = groups.reduce("min", [axis]), groups.reduce("max", [axis])
        lopsided = high.map("maximum", -low) * (1 / (LAST_CODE - _FEWEST_HALF_STEPS / 2))
        covering = ((high - low) * (1 / LAST_CODE)).map("maximum", lopsided) * _COVERED_RANGE
        for longer, lower in itertools.product(lengthenings, lowerings):
            step = _clamped(covering.map("floor") + longer, 1, _LONGEST_STEP)
            yield Grid._within_a_byte(step, (LAST_CODE - (low + high) / step).map("floor") + lower)

    @staticmethod
    def _within_a_byte(step: Tensor, half_steps: Tensor) -> "Grid":
        reach = (2 * LARGEST / step).map("floor")
        half_steps = _clamped(half_steps, _FEWEST_HALF_STEPS, _MOST_HALF_STEPS)
        return Grid(step, _clamped(half_steps, 2 * LAST_CODE - reach, reach))


def _clamped(x: Tensor, low: Tensor | int, high: Tensor | int) -> Tensor:
    return x.map("maximum", low).map("minimum", high)


@dataclass(frozen=True, repr=False)
class WeightFormat(ABC):
    name: ClassVar[str]
    """The name that a saved file has for it."""
    groups: ClassVar[int]
    """The groups in a block."""

    def __repr__(self) -> str:
        return self.name

    @property
    def block(self) -> int:
        return self.groups * GROUP

    @property
    def block_bytes(self) -> int:
        return self.block // 2 + 4

    @abstractmethod
    def parameters(self, grid: Grid) -> list[Tensor]:
        """A group's share of the block's last bytes."""

    @abstractmethod
    def step_and_offset(self, *parameters: Any) -> tuple[Any, Any]:
        """Reads that share. It takes tensors, or a kernel's registers, of at least 16 bits."""

    def packed(self, codes: Tensor, grid: Grid) -> Tensor:
        """Rows of blocks, from codes [rows, groups, 32] and a grid [rows, groups, 1]."""
        rows, count = codes.shape[0], codes.shape[1] // self.groups
        low, high = (codes.slice(2, start, GROUP // 2).cast(DType.U8) for start in (0, GROUP // 2))
        pairs = low + high * 16
        parts = (
            pairs.reshape([rows, count, self.block // 2]),
            concat(self.parameters(grid), 2).reshape([rows, count, 4]),
        )
        return concat([each.cast(DType.U8) for each in parts], 2).reshape([rows, count * self.block_bytes])

    def unpacked(self, blocks: Tensor) -> Tensor:
        """The rows of u8 that rows of blocks stand for."""
        rows, count = blocks.shape[0], blocks.shape[1] // self.block_bytes
        blocks = blocks.reshape([rows, count, self.block_bytes])
        pairs, last = (
            blocks.slice(2, start, size).reshape([rows, count, self.groups, size // self.groups])
            for start, size in ((0, self.block // 2), (self.block // 2, 4))
        )
        parameters = (last.slice(3, at, 1).cast(DType.I32) for at in range(last.shape[3]))
        step, offset = (each.cast(DType.U8) for each in self.step_and_offset(*parameters))
        values: Tensor = concat([pairs & 15, pairs >> 4], 3) * step + offset
        return values.reshape([rows, count * self.block])


class _Bytes(WeightFormat):
    """4.5 bits for a weight. A group's step and its offset each have a byte."""

    name, groups = "int4_64", 2

    def parameters(self, grid: Grid) -> list[Tensor]:
        return [grid.step, grid.lowest + BIAS]

    def step_and_offset(self, *parameters: Any) -> tuple[Any, Any]:
        return parameters[0], parameters[1]


class _Nibbles(WeightFormat):
    """4.25 bits for a weight. A group's byte has its step in the low half, and its half steps in the high one."""

    name, groups = "int4_128", 4

    def parameters(self, grid: Grid) -> list[Tensor]:
        return [grid.step - 1 + (grid.half_steps - _FEWEST_HALF_STEPS) * 16]

    def step_and_offset(self, *parameters: Any) -> tuple[Any, Any]:
        step, half_steps = (parameters[0] & 15) + 1, (parameters[0] >> 4) + _FEWEST_HALF_STEPS
        return step, BIAS - ((step * half_steps) >> 1)


INT4_128, INT4_64 = _Nibbles(), _Bytes()
FORMATS = INT4_128, INT4_64
"""All formats, the smallest first."""


def smallest_format(depth: Dim) -> WeightFormat:
    """The format for rows of that many weights, which is a multiple of 64."""
    return next(each for each in FORMATS if depth % each.block == 0)
