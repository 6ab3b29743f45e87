"""Where threads must wait for earlier kernels to finish."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Access(NamedTuple):
    """A kernel's, to slots of memory."""

    written: Sequence[int]
    read: Sequence[int]
    is_check: bool = False
    updates_input: bool = False
    ends_loop: bool = False


def barriers(accesses: Sequence[Access]) -> Iterator[bool]:
    """For each kernel, whether one since the last barrier may still be using its memory in a way that conflicts."""
    written, read, is_checking = set[int](), set[int](), False
    for access in accesses:
        conflicts = not (written.isdisjoint([*access.written, *access.read]) and read.isdisjoint(access.written))
        conflicts |= (is_checking and access.updates_input) or access.ends_loop
        yield conflicts
        if conflicts:
            written, read, is_checking = set(), set(), False
        is_checking |= access.is_check
        written.update(access.written)
        read.update(access.read)
