"""Writes the program that the dispatcher follows."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator, Sequence

from fxlower.executors.native.loader import table as layout
from fxlower.executors.native.loader.artifact import KernelCall
from fxlower.runtime.errors import Failure


class Launches:
    """The order of a run's kernels.

    Each call is launched for each request, or once if it is shared. Nothing waits between two requests.
    """

    def __init__(self, calls: Sequence[KernelCall], codes: Sequence[int], sections: Sequence[int], shared: int) -> None:
        """`codes` are the calls' addresses. `sections` and `shared` are where those start in the table."""
        order = list(_in_order(calls, sections, shared))
        lengths = (layout.ARGUMENTS + len(calls[at].arguments) for at, _ in order)
        starts = list(itertools.accumulate(lengths, initial=0))
        following = dict(zip(order, starts[1:], strict=True))
        looped = {each for at, call in enumerate(calls) for each in range(at + 1, (call.other_end or 0) + 1)}
        self.starts = starts
        """Where each launch is in the program."""
        self.words, self._failures = array("q"), dict[int, Failure]()
        for start, (at, section) in zip(starts, order, strict=False):
            call = calls[at]
            waits = call.waits and (section in (sections[0], shared) or at in looped)
            flags = (
                layout.WAITS * waits | layout.IS_CHECK * bool(call.failure) | layout.UPDATES_INPUT * call.updates_input
            )
            jump = starts[-1] * call.may_stop if call.other_end is None else following[call.other_end, section]
            self.words.extend([codes[at], flags, following[at, section], jump, section])
            self.words.extend(section + layout.SIZES + each for each in call.arguments)
            if call.failure:
                self._failures[start] = call.failure
        self.words.append(0)

    def failure(self, table: array[int], section: int) -> Exception | None:
        """After a run: what the first check that failed for a request raises."""
        has_failed = table[section + layout.FAILED_TIME] >= 0
        return self._failures[table[section + layout.FAILED_LAUNCH]].exception() if has_failed else None


def _in_order(calls: Sequence[KernelCall], sections: Sequence[int], shared: int) -> Iterator[tuple[int, int]]:
    """Each launch's call and section. A request finishes a loop before the next one begins it."""
    at = 0
    while at < len(calls):
        stop = (calls[at].other_end or at) + 1
        for section in [shared] if calls[at].is_shared else sections:
            yield from ((each, section) for each in range(at, stop))
        at = stop
