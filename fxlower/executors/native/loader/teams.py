"""The threads that a run is offered to: PyTorch's where it has them, and otherwise a team of fxlower's own."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
import weakref
from array import array
from typing import Any

from fxlower.executors.native.loader import table as layout
from fxlower.executors.native.loader.artifact import Entries
from fxlower.executors.native.loader.linker import Linked, link
from fxlower.host import HOST, openmp
from fxlower.host.threads import system_threads

# ctypes releases the GIL for these calls.
_TAKES_ONE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_TAKES_TWO = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_PARALLEL_REGION = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class Launcher:
    def __init__(self, entries: Entries) -> None:
        self._entries, self._teams = entries, Teams.shared()
        self._dispatch, self._note_mode = link(entries.dispatch), link(entries.note_mode)
        self._alone, self._note_float_mode = _TAKES_ONE(self._dispatch.address), _TAKES_ONE(self._note_mode.address)

    def __call__(self, table: int, threads: int) -> None:
        if threads == 1:
            self._alone(table)
            return
        self._note_float_mode(table)
        if library := openmp.runtime():
            _parallel_region(library)(self._dispatch.address, table, threads, 0)
        elif team := self._teams.borrow(self._entries, threads - 1):
            try:
                team.run(table)
            finally:
                self._teams.give_back(team)
        else:
            self._alone(table)


@functools.cache
def _parallel_region(library: ctypes.CDLL) -> Any:
    return _PARALLEL_REGION(("GOMP_parallel", library))


_kept_code: dict[str, Linked] = {}
"""A helper that ends must not be the one to unlink it, since the process may be exiting meanwhile."""


class Team:
    """Threads that wait for runs in a generated loop, and sleep when that has seen none for a while.

    It serves one caller at a time. Its threads hold their own code, so the interpreter can exit whatever they do.
    """

    def __init__(self, entries: Entries, helpers: int) -> None:
        self._code: tuple[Linked, Linked] = link(entries.lead), link(entries.help)
        _kept_code.update((each.code.key, each) for each in self._code)
        self._lead, self._help = _TAKES_TWO(self._code[0].address), _TAKES_ONE(self._code[1].address)
        self._words = array("q", [0] * layout.MAILBOX_WORDS)
        self._words[layout.GATE] = layout.CLOSED
        self._mailbox, self._is_dismissed = self._words.buffer_info()[0], False
        self.bells = [system_threads.allocate_lock() for _ in range(helpers)]
        """Each helper sleeps until its lock is released."""
        with openmp.unpinned():
            for bell in self.bells:
                system_threads.start_new_thread(self._serve, (bell,))

    def run(self, table: int) -> None:
        self._wake()
        self._lead(self._mailbox, table)

    def dismiss(self) -> None:
        self._is_dismissed = True
        self._wake()

    def _wake(self) -> None:
        for bell in self.bells:
            if bell.locked():
                bell.release()

    def _serve(self, bell: threading.Lock) -> None:
        while bell.acquire() and not self._is_dismissed:
            self._help(self._mailbox)


class Teams:
    """The teams of helper threads, which all compiled graphs share. They end when the last of those has gone."""

    _shared: weakref.ref[Teams] | None = None
    _lasting: Teams | None = None
    """Teams that must never end, in a forked child of PyTorch.

    A thread's end frees the stacks of the parent's, which PyTorch reads at exit.
    """

    def __init__(self) -> None:
        self._idle: list[Team] = []
        self._forget_all()
        weakref.finalize(self, _dismiss, self._idle).atexit = False

    @classmethod
    def shared(cls) -> Teams:
        teams = (cls._shared and cls._shared()) or cls()
        cls._shared = weakref.ref(teams)
        cls._lasting = teams if "torch" in sys.modules and HOST.is_forked() else None
        return teams

    @classmethod
    def after_fork(cls) -> None:
        cls.shared()._forget_all()

    def _forget_all(self) -> None:
        self._idle.clear()
        self._busy_helpers, self._lock = 0, system_threads.allocate_lock()

    def borrow(self, entries: Entries, helpers: int) -> Team | None:
        """A team, or None if other callers' helpers already fill the processors."""
        with self._lock:
            team = next((each for each in self._idle if len(each.bells) == helpers), None)
            if team is not None:
                self._idle.remove(team)
            else:
                room = max((os.cpu_count() or 1) - 1, helpers) - self._busy_helpers
                if helpers > room:
                    return None
                if helpers + sum(len(each.bells) for each in self._idle) > room:
                    _dismiss(self._idle)
                team = Team(entries, helpers)
            self._busy_helpers += helpers
            return team

    def give_back(self, team: Team) -> None:
        with self._lock:
            self._busy_helpers -= len(team.bells)
            self._idle.append(team)


def _dismiss(teams: list[Team]) -> None:
    while teams:
        teams.pop().dismiss()


HOST.at_fork(after_in_child=Teams.after_fork)
