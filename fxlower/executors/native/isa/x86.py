"""AVX2 and AVX-512."""

from dataclasses import dataclass

from fxlower.executors.native.codegen.function import BITS, FunctionBuilder, Pointer, Register, Variable, in_pieces
from fxlower.executors.native.codegen.isa import Isa

_CURRENT_ROUNDING = 4
_USUAL_BASE_CLOCK = 2_700_000_000
_DENORMALS_AND_NANS = 0b10100001


@dataclass(frozen=True)
class X86(Isa):
    architecture = "x86_64"
    vector_constraint = "v"
    can_permute = True

    def pause(self, fn: FunctionBuilder) -> None:
        fn.call("llvm.x86.sse2.pause", "void", [])

    def ticks_per_second(self, fn: FunctionBuilder) -> Register:
        return fn.integer(_USUAL_BASE_CLOCK)

    def float_mode(self, fn: FunctionBuilder) -> Register:
        fn.call("llvm.x86.sse.stmxcsr", "void", [word := fn.allocate("i32", 1)])
        return word.load().convert("zext", "i64")

    def set_float_mode(self, mode: Register) -> None:
        (word := mode.fn.allocate("i32", 1)).store(mode.convert("trunc", "i32"))
        mode.fn.call("llvm.x86.sse.ldmxcsr", "void", [word])


@dataclass(frozen=True)
class Avx2(X86):
    name = "AVX2"
    required = ("avx2", "fma", "f16c", "bmi2")
    lanes = 8
    register_bits = 256
    registers = 16

    def masked_load(self, place: Pointer, mask: Register) -> Register:
        if BITS[place.element] >= 32:
            return super().masked_load(place, self._hidden(mask))
        fn, partial = mask.fn, (~mask).any()  # Narrow elements are masked one by one.
        result = Variable(fn.constant(0, place.element, mask.lanes))
        with fn.when(partial):
            result.set(super().masked_load(place, mask))
        with fn.when(~partial):
            result.set(place.load(mask.lanes))
        return result.get()

    def permuted(self, low: Register, high: Register, places: Register) -> Register:
        picked = (places.fn.call("llvm.x86.avx2.permps", "float", [each, places], self.lanes) for each in (high, low))
        return places.fn.select((places & self.lanes).ne(0), *picked)

    def _hidden(self, mask: Register) -> Register:
        """LLVM drops a mask that it can see through where some lanes go unused, and then reads past a tensor's end."""
        if mask.lanes % self.lanes:
            return mask

        def opaque(words: Register) -> Register:
            return mask.fn.define(f'call {words.type} asm "", "=x,0"({words}) memory(none)', "i32", words.lanes)

        return in_pieces(opaque, [mask.convert("sext", "i32")], self.lanes) < 0

    def masked_store(self, place: Pointer, value: Register, mask: Register) -> None:
        """The instruction for it is slow on AMD's processors."""
        place.store_in_parts(value, mask, (~mask).any())


@dataclass(frozen=True)
class Avx512(X86):
    name = "AVX-512"
    required = (*Avx2.required, "avx512f", "avx512dq", "avx512bw", "avx512vl")
    lanes = 16
    register_bits = 512
    registers = 32

    def first_lanes(self, count: Register, lanes: int) -> Register:
        if lanes != self.lanes:
            return super().first_lanes(count, lanes)
        return ((count.fn.integer(1) << count) - 1).convert("trunc", f"i{lanes}").bitcast("i1")

    def permuted(self, low: Register, high: Register, places: Register) -> Register:
        return places.fn.call("llvm.x86.avx512.vpermi2var.ps.512", "float", [low, places, high], self.lanes)

    def rounded_to_bf16(self, x: Register) -> tuple[Register, Register] | None:
        if x.lanes != self.lanes or not self.has("avx512bf16"):
            return None
        rounded = x.fn.call("llvm.x86.avx512bf16.cvtneps2bf16.512", "bfloat", [x], x.lanes).bitcast("i16")
        kinds = x.fn.constant(_DENORMALS_AND_NANS, "i32")
        return rounded, x.fn.call("llvm.x86.avx512.fpclass.ps.512", "i1", [x, kinds], x.lanes)

    def scaled(self, x: Register, power: Register) -> Register | None:
        if (x.element, x.lanes) != ("float", self.lanes):
            return None
        every_lane, rounding = x.fn.constant(-1, "i16"), x.fn.constant(_CURRENT_ROUNDING, "i32")
        return x.fn.call("llvm.x86.avx512.mask.scalef.ps.512", "float", [x, power, x, every_lane, rounding], x.lanes)


HASWELL = Avx2("haswell", Avx2.required)
"""The least that is supported."""
ALDER_LAKE = Avx2("alderlake", (*Avx2.required, "avxvnni"), l2_bytes=1 << 20)
SKYLAKE = Avx512("skylake-avx512", Avx512.required, l2_bytes=1 << 20)
COOPER_LAKE = Avx512("cooperlake", (*Avx512.required, "avx512vnni", "avx512bf16"), l2_bytes=1 << 20)
