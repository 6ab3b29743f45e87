"""What all kernels share: how they get their arguments and their scratch memory."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer
from fxlower.executors.native.codegen.routine import Routine
from fxlower.executors.native.expr.elements import Load
from fxlower.executors.native.expr.index import ZERO, Index, Size
from fxlower.executors.native.expr.terms import Term, find, terms_in
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.tasks import State, Worker
from fxlower.executors.native.loader import table as layout


class Kernel(Routine):
    """Every thread calls it. Its arguments are its sizes, the buffers that it writes, and those that it reads."""

    @abstractmethod
    def emit_body(self, ev: Evaluator, worker: Worker) -> None: ...

    @property
    @abstractmethod
    def work(self) -> Index:
        """An estimate, in the units of `tuning`."""

    @functools.cached_property
    def is_unshared(self) -> bool:
        """Whether the first thread does all its work, whatever the sizes."""
        return (work := self.work.constant) is not None and work < tuning.LEAST_SHARED_WORK

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        """The size of each buffer that a thread needs for itself."""
        return ()

    @property
    def shared_bytes(self) -> Index:
        """What it needs of the memory that all threads see, for each thread."""
        return ZERO

    @functools.cached_property
    def sizes(self) -> list[Size]:
        return find(Size, terms_in(self))

    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        return fn.pointer_parameter("i64"), fn.pointer_parameter("i64")

    def emit(self, fn: FunctionBuilder, thread: Pointer, places: Pointer) -> None:
        state = State.at(thread)

        def argument(position: int) -> Pointer:
            return state.header + (places + position).load()

        words: dict[Term, Pointer] = {size: argument(n) for n, size in enumerate(self.sizes)}
        sizes = {size: word.load() for size, word in words.items()}
        buffer_count = 1 + max((load.buffer for load in find(Load, terms_in(self))), default=-1)
        ev = Evaluator(fn, [argument(len(sizes) + n).follow("i8") for n in range(buffer_count)], sizes)
        addresses = state.part_of(state.number.load()) + layout.SCRATCH
        scratch = [(addresses + n).follow("float") for n in range(len(self.scratch_bytes))]
        self.emit_body(ev, Worker(state, ev.index(self.work), scratch, self.is_unshared, words))


@dataclass(frozen=True)
class Choice(Kernel):
    """One of two kernels, by a size that is known only at run time."""

    size: Index
    limit: int
    small: Kernel
    """The kernel for a size up to the limit."""
    large: Kernel

    @property
    def work(self) -> Index:
        return self.large.work

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return *self.large.scratch_bytes, *self.small.scratch_bytes

    @property
    def shared_bytes(self) -> Index:
        return self.large.shared_bytes + self.small.shared_bytes

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        is_small, count = ev.index(self.size) <= self.limit, len(self.large.scratch_bytes)
        with ev.fn.when(is_small):
            self.small.emit_body(ev, replace(worker, work=ev.index(self.small.work), scratch=worker.scratch[count:]))
        with ev.fn.when(~is_small):
            self.large.emit_body(ev, replace(worker, scratch=worker.scratch[:count]))
