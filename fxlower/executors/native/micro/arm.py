"""The microkernels for NEON. A tile's sums take up to 24 of the 32 registers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fxlower.executors.native.codegen.function import Register, by_register
from fxlower.executors.native.isa.arm import Neon
from fxlower.executors.native.micro.descriptor import Microkernel, Unrolling
from fxlower.ir import DType

I8, I16, I32, F16, BF16, F32 = DType.I8, DType.I16, DType.I32, DType.F16, DType.BF16, DType.F32


def _instruction(name: str, element: str) -> Callable[[Register, Register, Register], Register]:
    """An instruction that takes the sums, and then words of the rows and of the columns, read as this element."""

    def apply(rows: Register, columns: Register, total: Register) -> Register:
        operands = [total, rows.bitcast(element), columns.bitcast(element)]
        return total.fn.call(f"llvm.aarch64.neon.{name}", total.element, operands, total.lanes)

    return partial(by_register, apply)


def _swapped(function: Callable[..., Register]) -> Callable[[Register, Register, Register], Register]:
    """The instruction with its factors swapped.

    Only an instruction's last operand can be one lane of a register, which saves broadcasting it.
    """
    return lambda broadcast, packed, total: function(packed, broadcast, total)


def _halves(words: Register) -> list[Register]:
    return [words.bitcast("i16").shuffle(range(half, 2 * words.lanes, 2)) for half in range(2)]


def _add_products(lefts: list[Register], rights: list[Register], total: Register) -> Register:
    def add(left: Register, right: Register, total: Register) -> Register:
        return (total + total.fn.call("llvm.aarch64.neon.smull.v4i32", "i32", [left, right], total.lanes)).pinned()

    for left, right in zip(lefts, rights, strict=True):
        total = by_register(add, left, right, total)
    return total


def _dot_pairs(broadcast: Register, packed: Register, total: Register) -> Register:
    return _add_products(_halves(packed), _halves(broadcast), total)


def _dot_pair_in_lane(words: Register, lane: int, packed: Register, total: Register) -> Register:
    pair = [words.bitcast("i16").shuffle([2 * lane + half] * total.lanes) for half in range(2)]
    return _add_products(_halves(packed), pair, total)


_dot_bf16 = _swapped(_instruction("bfdot.v4f32.v8bf16", "bfloat"))


def _dot_bf16_in_lane(words: Register, lane: int, packed: Register, total: Register) -> Register:
    """The fence keeps LLVM from shuffling the words as integers, which this instruction's pattern does not match."""
    halves = words.fn.intrinsic("arithmetic.fence", words.bitcast("bfloat"))
    pair = halves.shuffle([2 * lane, 2 * lane + 1] * words.lanes)
    return by_register(partial(_dot_bf16, pair), packed, total)


_F32 = Microkernel(
    "f32_6x16_neon", Neon, (), F32, F32, F32, 6, 2, Unrolling((8, 8), (4, 4), False), Register.fma, words_by_lane=4
)
_BYTES: dict[str, Any] = {"broadcast": I8, "packed": I8, "accumulator": I32}
_SDOT = replace(
    _F32,
    name="i8_6x16x4_neon",
    features=("dotprod",),
    multiply_add=_swapped(_instruction("sdot.v4i32.v16i8", "i8")),
    **_BYTES,
)
_BFDOT = replace(
    _F32,
    name="bf16_6x16x2_neon",
    features=("bf16",),
    broadcast=BF16,
    packed=BF16,
    multiply_add=_dot_bf16,
    multiply_lane=_dot_bf16_in_lane,
)

MICROKERNELS = [
    replace(
        _SDOT,
        name="i8_6x16x8_neon",
        features=("dotprod", "i8mm"),
        multiply_pairs=_instruction("smmla.v4i32.v16i8", "i8"),
    ),
    _SDOT,
    replace(
        _F32,
        name="i16_4x16x2_neon",
        broadcast=I16,
        packed=I16,
        accumulator=I32,
        rows=4,
        multiply_add=_dot_pairs,
        multiply_lane=_dot_pair_in_lane,
    ),
    replace(_BFDOT, multiply_pairs=_instruction("bfmmla", "bfloat")),
    replace(_F32, name="bf16_f32_6x16_neon", broadcast=BF16),
    replace(_F32, name="f16_f32_6x16_neon", broadcast=F16),
    _F32,
]
