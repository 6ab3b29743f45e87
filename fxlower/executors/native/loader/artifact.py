"""A compiled run as plain data and object code. It holds no address."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from numpy.typing import NDArray

from fxlower.runtime import artifact
from fxlower.runtime.errors import Failure
from fxlower.runtime.formulas import Formula


@dataclass(frozen=True, eq=False)
class ObjectCode:
    key: str
    """Names the code: equal keys mean equal code."""
    symbol: str
    callees: tuple[ObjectCode, ...]
    imports: tuple[str, ...]
    """What it needs of the host."""
    image: bytes


class Entries(NamedTuple):
    """The routines that the loader calls."""

    dispatch: ObjectCode
    lead: ObjectCode
    help: ObjectCode
    note_mode: ObjectCode


class KernelCall(NamedTuple):
    code: ObjectCode
    arguments: tuple[int, ...]
    """Places among the sizes, slots, parts, constants, inputs and outputs, in that order."""
    waits: bool
    updates_input: bool
    failure: Failure | None
    """What a check raises."""
    other_end: int | None = None
    """For an end of a loop, the position of the other among the calls."""
    is_shared: bool = False
    """Whether in a batch it runs once, on all requests' rows."""
    may_stop: bool = False
    """Whether it may jump to the end of the run."""


class Count(NamedTuple):
    """The number of a mask's true elements. The call that lists them stops the run if they exceed their room."""

    symbol: str
    room_symbol: str
    place: int
    room_place: int
    """With `place`, where the two are among the sizes."""
    call: int
    kind: int
    """Counts of one kind get the same room."""


@dataclass(frozen=True)
class NativeArtifact:
    entries: Entries
    calls: tuple[KernelCall, ...]
    sizes: tuple[Formula, ...]
    slot_bytes: tuple[Formula, ...]
    constants: tuple[NDArray[Any], ...]
    scratch_bytes: tuple[Formula, ...]
    shared_bytes: Formula
    """Like the scratch buffers, this is for each thread."""
    spare_work: Formula
    """Positive if there is enough to be worth more threads than the caller's."""
    parts: tuple[tuple[int, Formula], ...] = ()
    """The slot and the bytes of values that do not start where their slot does.

    In a batch, these are the values whose rows lie end to end over the requests. Otherwise each lies in the middle.
    """
    totals: tuple[tuple[str, Formula], ...] = ()
    """The symbols that count a batch's rows, each with one request's share."""
    counts: tuple[Count, ...] = ()
    """The symbols that the run binds. No slot or buffer shrinks as one of them grows."""

    is_plain_data: ClassVar[bool] = True

    def load(self) -> artifact.Executable:
        from fxlower.executors.native.loader.batches import BatchExecutable
        from fxlower.executors.native.loader.counting import CountingExecutable
        from fxlower.executors.native.loader.executable import NativeExecutable

        return (BatchExecutable if self.totals else CountingExecutable if self.counts else NativeExecutable)(self)
