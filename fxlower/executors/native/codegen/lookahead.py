"""A list of cache lines that a product will soon need, which its tiles fetch one by one behind their arithmetic.

Packing and epilogues touch short runs of many rows. Hardware prefetchers do not follow that, and a burst of prefetch
instructions stalls as the loads themselves would.
"""

from typing import NamedTuple

from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register, Variable
from fxlower.executors.native.codegen.isa import CACHE_LINE

_CAPACITY = 2048
_BATCH = 8


class Wanted(NamedTuple):
    entries: Pointer
    """Eight more follow, which are harmless to fetch again and again."""
    length: Register

    @staticmethod
    def declare(fn: FunctionBuilder) -> "Wanted":
        return Wanted(fn.pointer_parameter("ptr"), fn.integer_parameter())


class Lookahead:
    def __init__(self, fn: FunctionBuilder) -> None:
        self._fn = fn
        self._entries = fn.allocate("i64", _CAPACITY + _BATCH)
        self._count = Variable(fn.integer(0))

    def add(self, start: Pointer, size: Register) -> None:
        """Lines that do not fit in the list are left out."""
        fn, count = self._fn, self._count.get()
        first = start.address.convert("ptrtoint", "i64")
        lines = ((first & CACHE_LINE - 1) + size).ceil_div(CACHE_LINE).min(_CAPACITY - count)
        with fn.loop(0, lines, _BATCH) as line:
            steps = fn.vector(range(0, _BATCH * CACHE_LINE, CACHE_LINE), "i64")
            (self._entries + count + line).store(steps + (first + line * CACHE_LINE))
        self._count.set(count + lines)

    def wanted(self) -> Wanted:
        (self._entries + self._count.get()).store(self._entries.address.convert("ptrtoint", "i64").splat(_BATCH))
        return Wanted(self._entries.to("ptr"), self._count.get())
