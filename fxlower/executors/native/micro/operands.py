"""What microkernels are called with. Strides, pitches and depths count words."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register


class Unit(Enum):
    """Which stride of the broadcast operand is known to be 1. Knowing frees registers."""

    DEPTH = auto()
    ROWS = auto()
    NEITHER = auto()
    RUNS = auto()
    """The depth is runs of `depth_stride` words. A row is a list of their addresses, and `stride` counts those."""


class Rows(NamedTuple):
    """Some rows of the broadcast operand."""

    start: Pointer
    stride: Register
    depth_stride: Register
    length: Register

    @staticmethod
    def declare(fn: FunctionBuilder, word: str) -> Rows:
        return Rows(fn.pointer_parameter(word), *fn.integer_parameters(3))


class PackedBlock(NamedTuple):
    """Panels, with whole vectors of columns."""

    start: Pointer
    pitch: Register
    panel_depth: Register
    """The depth that a panel has room for."""
    vectors: Register
    depth: Register

    @staticmethod
    def declare(fn: FunctionBuilder, word: str) -> PackedBlock:
        return PackedBlock(fn.pointer_parameter(word), *fn.integer_parameters(4))


class Columns(NamedTuple):
    """A few of the packed operand's, each consecutive along the depth."""

    start: Pointer
    pitch: Register
    length: Register
    depth: Register

    @staticmethod
    def declare(fn: FunctionBuilder, word: str) -> Columns:
        return Columns(fn.pointer_parameter(word), *fn.integer_parameters(3))


class Sums(NamedTuple):
    start: Pointer
    pitch: Register
    accumulate: Register
    """Unless this is 0, the new sums are added to those that are there."""

    @staticmethod
    def declare(fn: FunctionBuilder, word: str) -> Sums:
        return Sums(fn.pointer_parameter(word), *fn.integer_parameters(2))
