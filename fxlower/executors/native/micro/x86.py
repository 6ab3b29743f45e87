"""The microkernels for AVX2 and AVX-512. Six rows leave just enough registers for the operands."""

from dataclasses import replace

from fxlower.executors.native.codegen.function import Register
from fxlower.executors.native.isa.x86 import Avx2, Avx512
from fxlower.executors.native.micro.descriptor import Microkernel, Unrolling
from fxlower.ir import DType

F16, BF16, F32 = DType.F16, DType.BF16, DType.F32


def _dot_bf16(broadcast: Register, packed: Register, total: Register) -> Register:
    pairs = [x.bitcast("bfloat") for x in (packed, broadcast)]
    return total.fn.call("llvm.x86.avx512bf16.dpbf16ps.512", "float", [total, *pairs], total.lanes)


_AVX2 = Microkernel(
    "f32_6x16_avx2", Avx2, (), F32, F32, F32, 6, 2, Unrolling((16, 16), (4, 4), fetches_every_row=False), Register.fma
)
_AVX512 = Microkernel(
    "f32_6x64_avx512", Avx512, (), F32, F32, F32, 6, 4, Unrolling((8, 4, 2, 2), (8, 4, 2, 2), True), Register.fma
)

MICROKERNELS = [
    replace(
        _AVX512,
        name="bf16_6x64x2_avx512",
        features=("avx512bf16",),
        broadcast=BF16,
        packed=BF16,
        multiply_add=_dot_bf16,
    ),
    replace(_AVX512, name="bf16_f32_6x64_avx512", broadcast=BF16),
    replace(_AVX512, name="f16_f32_6x64_avx512", broadcast=F16),
    _AVX512,
    replace(_AVX2, name="bf16_f32_6x16_avx2", broadcast=BF16),
    replace(_AVX2, name="f16_f32_6x16_avx2", broadcast=F16),
    _AVX2,
]
