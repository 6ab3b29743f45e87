"""Microkernels for weights that were packed beforehand, in strips one vector wide: [strip][word of the depth][lane].

A *storage* says how a strip's bytes become the vectors that a microkernel multiplies.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fxlower.executors.native.codegen import arithmetic
from fxlower.executors.native.codegen.arithmetic import MEMORY
from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import CACHE_LINE
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.operands import Rows, Sums
from fxlower.ir import DType
from fxlower.ops.weight_formats import BIAS, GROUP, WeightFormat

_LOOKAHEAD_BYTES = 8192
_WORDS_AT_ONCE = 8


def most_streamed_rows(micro: Microkernel) -> int:
    """Half of the registers hold sums, so that no multiply-add waits. Up to so many rows, one needs no further one."""
    return micro.isa.registers // 2


@dataclass(frozen=True)
class Plain:
    """Elements as they are, perhaps narrower than the microkernel's."""

    micro: Microkernel
    dtype: DType
    words = 1
    """The words along the depth that are decoded together."""

    @property
    def bytes(self) -> int:
        """The bytes that those words of a strip take."""
        return self.micro.isa.lanes * self.micro.depth * self.dtype.itemsize

    @property
    def is_ready(self) -> bool:
        return self.dtype is self.micro.packed

    def decode(self, place: Pointer) -> Iterator[tuple[int, Register]]:
        """Each word's number and its vector."""
        elements = place.to(MEMORY[self.dtype]).load(self.micro.isa.lanes * self.micro.depth)
        yield 0, arithmetic.cast(elements, self.dtype, self.micro.packed).bitcast(self.micro.packed_word)


@dataclass(frozen=True)
class Compressed:
    """Blocks of 4-bit codes, which give biased integers unless the microkernel takes signed ones."""

    micro: Microkernel
    format: WeightFormat
    is_ready = False

    @property
    def words(self) -> int:
        return self.format.block // self.micro.depth

    @property
    def bytes(self) -> int:
        return self.micro.isa.lanes * self.format.block_bytes

    def decode(self, place: Pointer) -> Iterator[tuple[int, Register]]:
        lanes, depth, packed = self.micro.isa.lanes, self.micro.depth, self.micro.packed
        per_half = GROUP // 2 // depth

        def word(number: int) -> Register:
            return (place + number * lanes * depth).load(lanes * depth)

        def spread(vectors: list[Register], group: int, copies: int) -> Register:
            """The group's value, that many times in each lane."""
            return vectors[group // in_word].shuffle(
                [n // copies * in_word + group % in_word for n in range(lanes * copies)]
            )

        # A word has the parameters of several groups, so all of those are read at once.
        share, first = 4 // self.format.groups, self.format.block // 2 // depth
        in_word, steps, offsets = depth // share, [], []
        for last in (word(first + n).convert("zext", "i16") for n in range(4 // depth)):
            parameters = (last.shuffle(range(at, last.lanes, share)) for at in range(share))
            step, offset = (each.convert("trunc", "i8") for each in self.format.step_and_offset(*parameters))
            steps.append(step)
            offsets.append(offset)

        for group in range(self.format.groups):
            # No product passes 255, so bytes can be multiplied in pairs.
            step = spread(steps, group, 2).convert("zext", "i16")
            offset = arithmetic.cast(spread(offsets, group, depth), DType.U8, packed)
            offset = offset ^ BIAS if packed is DType.I8 else offset
            for number in range(per_half):
                pairs = arithmetic.cast(word(group * per_half + number), DType.U8, packed).bitcast("i16")
                for half, shifted in enumerate((pairs, pairs.binary("lshr", 4))):
                    scaled = ((shifted & 0x0F0F) * step).bitcast(offset.element)
                    yield (2 * group + half) * per_half + number, (scaled + offset).bitcast("i32")


Storage: TypeAlias = Plain | Compressed


class Strips(NamedTuple):
    start: Pointer
    stride: Register
    """The bytes from one strip to the next."""
    length: Register
    depth: Register

    @staticmethod
    def declare(fn: FunctionBuilder) -> Strips:
        return Strips(fn.pointer_parameter("i8"), *fn.integer_parameters(3))


@dataclass(frozen=True)
class DecodeStrips(Routine):
    """Writes them as the microkernel reads them, one after another, for many rows to use."""

    storage: Storage
    in_pairs: bool = False
    """Whether each two words of a column lie together, for `multiply_pairs`. The depth is then even."""

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return Strips.declare(fn), fn.pointer_parameter(self.storage.micro.packed_word)

    def emit(self, fn: FunctionBuilder, strips: Strips, out: Pointer) -> None:
        storage, lanes = self.storage, fn.isa.lanes
        blocks = 2 if self.in_pairs and storage.words == 1 else 1
        with fn.loop(0, strips.length) as strip, fn.loop(0, strips.depth // storage.words, blocks) as first:
            source = strips.start + strip * strips.stride + first * storage.bytes
            vectors = {n + word: x for n in range(blocks) for word, x in storage.decode(source + n * storage.bytes)}
            place = out + (strip * strips.depth + first * storage.words) * lanes
            for word, vector in vectors.items():
                if not self.in_pairs:
                    (place + word * lanes).store(vector)
                elif word % 2 == 0:
                    zipped = vector.shuffle([n // 2 + n % 2 * lanes for n in range(2 * lanes)], vectors[word + 1])
                    (place + word * lanes).store(zipped)


@dataclass(frozen=True)
class StreamStrips(Routine):
    """sums[row, column] = the product of a few rows and whole strips. Memory bounds it, so it reads in plain order."""

    storage: Storage
    height: int

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        micro = self.storage.micro
        return Rows.declare(fn, micro.broadcast_word), Strips.declare(fn), Sums.declare(fn, micro.sum_word)

    def emit(self, fn: FunctionBuilder, rows: Rows, strips: Strips, sums: Sums) -> None:
        storage, micro, lanes = self.storage, self.storage.micro, fn.isa.lanes
        starts = [rows.start + rows.stride * n for n in range(self.height)]
        chains = most_streamed_rows(micro) // self.height
        unrolled = max(_WORDS_AT_ONCE // storage.words, 1)
        blocks, zero = strips.depth // storage.words, fn.constant(0, micro.sum_word, lanes)

        def multiply(strip: Pointer, first: Register, count: int, totals: list[list[Variable]]) -> None:
            source, lefts = strip + first * storage.bytes, [start + first * storage.words for start in starts]
            for line in range(0, count * storage.bytes, CACHE_LINE):
                (source + (_LOOKAHEAD_BYTES + line)).prefetch()
            for block in range(count):
                for word, vector in storage.decode(source + block * storage.bytes):
                    k = block * storage.words + word
                    for left, row_totals in zip(lefts, totals, strict=True):
                        total = row_totals[k % chains]
                        total.set(micro.accumulate((left + k).load().splat(lanes), vector, total.get()).pinned())

        with fn.loop(0, strips.length) as number:
            strip, totals = (
                strips.start + number * strips.stride,
                [[Variable(zero) for _ in range(chains)] for _ in starts],
            )
            whole = blocks // unrolled * unrolled
            with fn.loop(0, whole, unrolled) as block:
                multiply(strip, block, unrolled, totals)
            if unrolled > 1:
                with fn.loop(whole, blocks) as block:
                    multiply(strip, block, 1, totals)
            for row, (first, *others) in enumerate(totals):
                (sums.start + sums.pitch * row + number * lanes).store(sum((x.get() for x in others), first.get()))
