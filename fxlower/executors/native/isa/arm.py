"""AArch64 with NEON."""

from dataclasses import dataclass

from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import Isa

_WHOLE_SYSTEM = 15


@dataclass(frozen=True)
class Neon(Isa):
    """A vector is two registers, which keeps more of a core's pipes busy.

    There is no masked access. A whole vector is moved plainly, and any other lane by lane.
    """

    name = "NEON"
    architecture = "aarch64"
    required = ("neon",)
    lanes = 8
    register_bits = 128
    registers = 16
    vector_constraint = "w"

    def pause(self, fn: FunctionBuilder) -> None:
        """Most cores take no time over `yield`."""
        fn.call("llvm.aarch64.isb", "void", [fn.constant(_WHOLE_SYSTEM, "i32")])

    def ticks_per_second(self, fn: FunctionBuilder) -> Register:
        """The counter's rate: from 24 million to a billion, by the processor."""
        return fn.define('call i64 @llvm.read_volatile_register.i64(metadata !{!"cntfrq_el0"})', "i64")

    def float_mode(self, fn: FunctionBuilder) -> Register:
        return fn.call("llvm.aarch64.get.fpcr", "i64", [])

    def set_float_mode(self, mode: Register) -> None:
        mode.fn.call("llvm.aarch64.set.fpcr", "void", [mode])

    def first_lanes(self, count: Register, lanes: int) -> Register:
        mask = super().first_lanes(count, lanes)
        count.fn.known["is partial", mask] = count < lanes  # Quicker than looking at the lanes.
        return mask

    def _is_partial(self, mask: Register) -> Register:
        known = mask.fn.known
        if ("is partial", mask) not in known:
            known["is partial", mask] = (~mask).any()
        return known["is partial", mask]

    def masked_load(self, place: Pointer, mask: Register) -> Register:
        fn, is_partial = mask.fn, self._is_partial(mask)
        result = Variable(fn.constant(0, place.element, mask.lanes))
        with fn.when(~is_partial):
            result.set(place.load(mask.lanes))
        with fn.when(is_partial):
            wanted, found = fn.allocate("i8", mask.lanes), fn.allocate(place.element, mask.lanes)
            wanted.store(mask.convert("zext", "i8"))
            found.store(result.get())
            with fn.loop(0, mask.lanes) as lane, fn.when((wanted + lane).load().ne(0)):
                (found + lane).store((place + lane).load())
            result.set(found.load(mask.lanes))
        return result.get()

    def masked_store(self, place: Pointer, value: Register, mask: Register) -> None:
        place.store_in_parts(value, mask, self._is_partial(mask))


BASELINE = Neon("generic", Neon.required)
"""ARMv8.0, such as a Cortex-A53."""
NEOVERSE_N1 = Neon("generic", ("neon", "lse", "dotprod"), l2_bytes=1 << 20)
NEOVERSE_V2 = Neon("generic", ("neon", "lse", "dotprod", "i8mm", "bf16"), l2_bytes=1 << 20)
