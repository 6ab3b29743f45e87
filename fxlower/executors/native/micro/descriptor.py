"""A microkernel as data. The GEMM and GEMV around it know nothing else.

A product has two operands. One is read where it lies, with any strides, and *broadcast* a word at a time: this is why
weights need no packing. The other is *packed* into panels of 32-bit words, laid out [panel][depth][pitch].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fxlower.executors.native.codegen import arithmetic
from fxlower.executors.native.codegen.arithmetic import MEMORY
from fxlower.executors.native.codegen.function import Register
from fxlower.executors.native.codegen.isa import Isa
from fxlower.ir import DType


class Unrolling(NamedTuple):
    """Steps along the depth for one round of prefetches, by the width of the tile in vectors."""

    dense: tuple[int, ...]
    strided: tuple[int, ...]
    """The steps where the broadcast operand's stride is not known to be 1. Each then takes a register."""
    fetches_every_row: bool
    """Whether each tile prefetches all the next rows, and not just its share.

    That suits tiles that are few and wide.
    """


@dataclass(frozen=True, repr=False)
class Microkernel:
    name: str
    """Stands for the whole microkernel in the names of routines."""
    isa: type[Isa]
    features: tuple[str, ...]
    """The processor's features that it needs beside the instruction set's own."""
    broadcast: DType
    packed: DType
    accumulator: DType
    rows: int
    vectors: int
    """The tile's width. Its columns must be a power of two, and fill a cache line."""
    unrolling: Unrolling
    multiply_add: Callable[[Register, Register, Register], Register]
    """Takes a vector of broadcast words, one of packed words, and the sums so far."""
    words_by_lane: int = 1
    """How many of a row's words to load at once, if the instruction can broadcast one lane of a register for free."""
    multiply_lane: Callable[[Register, int, Register, Register], Register] | None = None
    """`multiply_add` on one of those words, where LLVM would not find that instruction by itself."""
    multiply_pairs: Callable[[Register, Register, Register], Register] | None = None
    """A faster one for prepacked weights, if any. In each four lanes it has two words of each of two rows, two of each
    of two columns, and those rows' sums for those columns."""
    slow_with: tuple[str, ...] = ()
    """Features that mark the processors on which it runs, but is slower than the next one in the table."""

    def __repr__(self) -> str:
        return self.name

    @property
    def columns(self) -> int:
        """The columns of a tile, and of a panel."""
        return self.vectors * self.isa.lanes

    @property
    def depth(self) -> int:
        """The neighbours along the depth that a word holds, and that one instruction sums."""
        return 4 // self.packed.itemsize

    @property
    def packed_word(self) -> str:
        return MEMORY[self.packed] if self.depth == 1 else "i32"

    @property
    def broadcast_word(self) -> str:
        return MEMORY[self.broadcast] if self.depth == 1 else "i32"

    @property
    def sum_word(self) -> str:
        return MEMORY[self.accumulator]

    @property
    def least_isa(self) -> Isa:
        """A processor with just what it needs."""
        return self.isa("generic", (*self.isa.required, *self.features))

    def runs_on(self, isa: Isa) -> bool:
        return isinstance(isa, self.isa) and isa.has(*self.features)

    def accumulate(self, broadcast: Register, packed: Register, total: Register) -> Register:
        return self.multiply_add(self.widened(broadcast), packed, total)

    def accumulate_lane(self, words: Register, lane: int, packed: Register, total: Register) -> Register:
        if self.multiply_lane:
            return self.multiply_lane(words, lane, packed, total)
        return self.multiply_add(words.shuffle([lane] * total.lanes), packed, total)

    def widened(self, broadcast: Register) -> Register:
        return arithmetic.cast(broadcast, self.broadcast, self.packed) if self.depth == 1 else broadcast
