"""Where threads must wait for earlier kernels to finish."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Access(NamedTuple):
    """A kernel's, to slots of memory."""

    written: Sequence[int]
    read: Sequence[int]


def barriers(accesses: Sequence[Access]) -> Iterator[bool]:
    """For each kernel, whether one since the last barrier may still be using its memory in a way that conflicts."""
    written, read = set[int](), set[int]()
    for access in accesses:
        conflicts = not (written.isdisjoint([*access.written, *access.read]) and read.isdisjoint(access.written))
        yield conflicts
        if conflicts:
            written, read = set(), set()
        written.update(access.written)
        read.update(access.read)
