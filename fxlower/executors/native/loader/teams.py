"""The threads that a run is offered to: PyTorch's where it has them, and otherwise a team of fxlower's own."""

from __future__ import annotations

import collections
import ctypes
import functools
import threading
from array import array
from typing import Any

from fxlower.executors.native.loader import table as layout
from fxlower.executors.native.loader.artifact import Entries
from fxlower.executors.native.loader.linker import Linked, link
from fxlower.host import HOST, openmp

# ctypes releases the GIL for these calls.
_TAKES_ONE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_TAKES_TWO = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_PARALLEL_REGION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class Launcher:
    def __init__(self, entries: Entries) -> None:
        self._entries, self._dispatch = entries, link(entries.dispatch)
        self._alone = _TAKES_ONE(self._dispatch.address)

    def __call__(self, table: int, threads: int) -> None:
        if threads == 1:
            self._alone(table)
        elif library := openmp.runtime():
            _parallel_region(library)(self._dispatch.address, table, threads, 0)
        else:
            idle = _idle_teams[threads]
            try:
                team = idle.pop()
            except IndexError:
                team = Team(self._entries, threads)
            try:
                team.run(table)
            finally:
                idle.append(team)


@functools.cache
def _parallel_region(library: ctypes.CDLL) -> Any:
    return _PARALLEL_REGION(("GOMP_parallel", library))


class Team:
    """Python threads that wait for runs in a generated loop, and sleep when that has seen none for a while.

    It serves one caller at a time, and lasts as long as the process. Its threads are daemons that hold their own code,
    so the interpreter can exit whatever they are doing.
    """

    def __init__(self, entries: Entries, threads: int) -> None:
        self._code: tuple[Linked, Linked] = link(entries.lead), link(entries.help)
        self._lead, self._help = _TAKES_TWO(self._code[0].address), _TAKES_ONE(self._code[1].address)
        self._words = array("q", [0] * layout.MAILBOX_WORDS)
        self._words[layout.GATE] = layout.CLOSED
        self._mailbox = self._words.buffer_info()[0]
        self._is_running, self._wanted = False, threading.Condition()
        with openmp.unpinned():
            for number in range(1, threads):
                threading.Thread(target=self._serve, name=f"fxlower-{number}", daemon=True).start()

    def run(self, table: int) -> None:
        with self._wanted:
            self._is_running = True
            self._wanted.notify_all()
        try:
            self._lead(self._mailbox, table)
        finally:
            self._is_running = False

    def _serve(self) -> None:
        while True:
            self._help(self._mailbox)
            with self._wanted:
                if not self._is_running:
                    self._wanted.wait()


_idle_teams: collections.defaultdict[int, list[Team]] = collections.defaultdict(list)
HOST.at_fork(after_in_child=_idle_teams.clear)
