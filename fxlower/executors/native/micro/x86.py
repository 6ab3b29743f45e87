"""The microkernels for AVX2 and AVX-512. Six rows leave just enough registers for the operands."""

from dataclasses import replace
from typing import Any

from fxlower.executors.native.codegen.function import Register
from fxlower.executors.native.isa.x86 import Avx2, Avx512
from fxlower.executors.native.micro.descriptor import Microkernel, Unrolling
from fxlower.ir import DType

U8, I8, I16, I32, F16, BF16, F32 = DType.U8, DType.I8, DType.I16, DType.I32, DType.F16, DType.BF16, DType.F32


def _dot_bf16(broadcast: Register, packed: Register, total: Register) -> Register:
    pairs = [x.bitcast("bfloat") for x in (packed, broadcast)]
    return total.fn.call("llvm.x86.avx512bf16.dpbf16ps.512", "float", [total, *pairs], total.lanes)


def _dot_bytes(signed: Register, unsigned: Register, total: Register) -> Register:
    operands = [total, unsigned.bitcast("i8"), signed.bitcast("i8")]
    return total.fn.call(f"llvm.x86.avx512.vpdpbusd.{32 * total.lanes}", "i32", operands, total.lanes)


def _dot_pairs(broadcast: Register, packed: Register, total: Register) -> Register:
    """Without VNNI, the instruction for bytes saturates. Making it exact would leave it no faster than this one."""
    name = "llvm.x86.avx2.pmadd.wd" if total.lanes == Avx2.lanes else "llvm.x86.avx512.pmaddw.d.512"
    return total + total.fn.call(name, "i32", [packed.bitcast("i16"), broadcast.bitcast("i16")], total.lanes)


_AVX2 = Microkernel(
    "f32_6x16_avx2", Avx2, (), F32, F32, F32, 6, 2, Unrolling((16, 16), (4, 4), fetches_every_row=False), Register.fma
)
_AVX512 = Microkernel(
    "f32_6x64_avx512", Avx512, (), F32, F32, F32, 6, 4, Unrolling((8, 4, 2, 2), (8, 4, 2, 2), True), Register.fma
)

_BYTES: dict[str, Any] = {"broadcast": I8, "packed": U8, "accumulator": I32, "multiply_add": _dot_bytes}
_SIGNED_WEIGHTS: dict[str, Any] = _BYTES | {
    "broadcast": U8,
    "packed": I8,
    "multiply_add": lambda broadcast, packed, total: _dot_bytes(packed, broadcast, total),
}
_PAIRS: dict[str, Any] = {"broadcast": I16, "packed": I16, "accumulator": I32, "multiply_add": _dot_pairs}

MICROKERNELS = [
    replace(_AVX512, name="i8_6x64x4_avx512", features=("avx512vnni",), **_BYTES),
    replace(_AVX512, name="u8_6x64x4_avx512", features=("avx512vnni",), **_SIGNED_WEIGHTS),
    replace(_AVX512, name="i16_6x64x2_avx512", **_PAIRS),
    replace(_AVX2, name="i8_6x16x4_avx2", features=("avxvnni",), **_BYTES),
    replace(_AVX2, name="u8_6x16x4_avx2", features=("avxvnni",), **_SIGNED_WEIGHTS),
    replace(_AVX2, name="i16_6x16x2_avx2", **_PAIRS),
    replace(
        _AVX512,
        name="bf16_6x64x2_avx512",
        features=("avx512bf16",),
        broadcast=BF16,
        packed=BF16,
        multiply_add=_dot_bf16,
        slow_with=("amx-bf16",),  # Intel's servers since Sapphire Rapids.
    ),
    replace(_AVX512, name="bf16_f32_6x64_avx512", broadcast=BF16),
    replace(_AVX512, name="f16_f32_6x64_avx512", broadcast=F16),
    _AVX512,
    replace(_AVX2, name="bf16_f32_6x16_avx2", broadcast=BF16),
    replace(_AVX2, name="f16_f32_6x16_avx2", broadcast=F16),
    _AVX2,
]
