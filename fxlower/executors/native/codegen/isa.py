"""What the generator asks of an instruction set. The defaults are LLVM's portable forms."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register

MOST_LANES = 16
"""The most lanes of any instruction set. Scratch memory is sized for it."""
CACHE_LINE = 64
SMALLEST_L2 = 256 * 1024


@dataclass(frozen=True)
class Isa(ABC):
    """An instruction set, as one processor has it."""

    cpu: str
    features: tuple[str, ...]
    l2_bytes: int = SMALLEST_L2
    absent: tuple[str, ...] = ()
    """Features to switch off, since a hypervisor may hide what the processor's name implies."""

    name: ClassVar[str]
    architecture: ClassVar[str]
    required: ClassVar[tuple[str, ...]]
    """The features without which it cannot be used."""
    lanes: ClassVar[int]
    """Elements in a vector, of any dtype. A vector of f32 is one register, or two narrow ones."""
    register_bits: ClassVar[int]
    registers: ClassVar[int]
    """The vectors of f32 that they hold together."""
    vector_constraint: ClassVar[str]
    """How inline assembly asks for a vector register."""
    can_permute: ClassVar[bool] = False

    def has(self, *features: str) -> bool:
        return set(features) <= set(self.features)

    def __str__(self) -> str:
        return f"{self.cpu}, {self.name}, {self.l2_bytes // 1024} KiB of L2"

    def first_lanes(self, count: Register, lanes: int) -> Register:
        """The mask of the first `count` lanes, for a count from 0 to `lanes`."""
        return count.fn.vector(range(lanes), "i32") < count.convert("trunc", "i32")

    def masked_load(self, place: Pointer, mask: Register) -> Register:
        fn = mask.fn
        zero = fn.constant(0, place.element, mask.lanes)
        return fn.call(f"llvm.masked.load.{zero.mangled}.p0", place.element, [place, mask, zero], mask.lanes)

    def masked_store(self, place: Pointer, value: Register, mask: Register) -> None:
        """The mask switches off only the last lanes."""
        value.fn.call(f"llvm.masked.store.{value.mangled}.p0", "void", [value, place, mask])

    def scaled(self, x: Register, power: Register) -> Register | None:
        """x * 2^power for any whole power, if one instruction does that."""
        return None

    def permuted(self, low: Register, high: Register, places: Register) -> Register:
        """Lanes of two vectors of f32, by places that wrap around. Only where `can_permute`."""
        raise NotImplementedError

    def rounded_to_bf16(self, x: Register) -> tuple[Register, Register] | None:
        """The bits of each lane's bfloat16 if one instruction gives them, and the lanes in which it may be wrong."""
        return None

    def ticks(self, fn: FunctionBuilder) -> Register:
        return fn.call("llvm.readcyclecounter", "i64", [])

    @abstractmethod
    def ticks_per_second(self, fn: FunctionBuilder) -> Register:
        """Roughly."""

    @abstractmethod
    def float_mode(self, fn: FunctionBuilder) -> Register:
        """The thread's control word, which says whether denormals are flushed to zero."""

    @abstractmethod
    def set_float_mode(self, mode: Register) -> None: ...

    @abstractmethod
    def pause(self, fn: FunctionBuilder) -> None:
        """Tell the core that it is in a loop that waits."""
