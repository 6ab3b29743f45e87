"""Where threads must wait for earlier kernels to finish."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Access(NamedTuple):
    """A kernel's, to slots of memory."""

    written: Sequence[int]
    read: Sequence[int]
    is_check: bool = False
    updates_input: bool = False
    ends_loop: bool = False
    is_unshared: bool = False


def barriers(accesses: Sequence[Access]) -> Iterator[bool]:
    """For each kernel, whether one since the last barrier may still be using its memory in a way that conflicts."""
    written, read, is_checking = set[int](), set[int](), False
    for access, kernels in _on_one_thread_together(accesses):
        conflicts = not (written.isdisjoint([*access.written, *access.read]) and read.isdisjoint(access.written))
        conflicts |= (is_checking and access.updates_input) or access.ends_loop
        yield from [conflicts, *[False] * (kernels - 1)]
        if conflicts:
            written, read, is_checking = set(), set(), False
        is_checking |= access.is_check
        written.update(access.written)
        read.update(access.read)


def _on_one_thread_together(accesses: Sequence[Access]) -> Iterator[tuple[Access, int]]:
    """Kernels that one thread runs in a row need no barrier between them, and count as one. Also gives their number."""
    for are_joined, group in itertools.groupby(accesses, lambda x: x.is_unshared and not (x.is_check or x.ends_loop)):
        if not are_joined:
            yield from ((each, 1) for each in group)
            continue
        written, read, _, updates, *_ = zip(*group, strict=True)
        yield Access([*itertools.chain(*written)], [*itertools.chain(*read)], updates_input=any(updates)), len(read)
