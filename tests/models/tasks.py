"""Counts the tasks of each native kernel, which bound how many threads can share it."""

import ctypes
from array import array

from fxlower.executors.native import generator
from fxlower.executors.native.compile.assembly import _needs_of
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.loader import table as layout
from fxlower.executors.native.loader.teams import Launcher
from fxlower.runtime import cache, formulas


def work_and_tasks(threads, monkeypatch):
    """For a static graph that is compiled and run from now on, the list gains an entry for each kernel that runs.

    One thread does all the tasks that so many would have. Packing is not shared, so that its tasks do not count.
    """
    found, schedules, schedule, launch = [], [], generator.small_work_first, Launcher.__call__

    def one_kernel_at_a_time(launcher, table, offered):
        header = (ctypes.c_int64 * layout.HEADER_WORDS).from_address(table)
        program, at = ctypes.cast(header[layout.PROGRAM], ctypes.POINTER(ctypes.c_int64)), 0
        for each in schedules[-1].launches:
            alone = array("q", [*program[at : program[at + layout.NEXT]], 0])
            alone[layout.NEXT] = len(alone) - 1
            header[layout.PROGRAM], header[layout.THREADS] = alone.buffer_info()[0], threads
            header[layout.JOINED] = header[layout.DONE] = 0
            launch(launcher, table, 1)
            (work,) = formulas.evaluator((_needs_of(each)[0],))({})
            found.append((type(each.kernel).__name__, work, header[layout.DONE]))
            at += len(alone) - 1

    monkeypatch.setattr(tuning, "LEAST_SHARED_WORK", 1 << 62)
    monkeypatch.setattr(cache, "_source_digest", lambda: "nothing is shared")
    monkeypatch.setattr(generator, "small_work_first", lambda *args: schedules.append(schedule(*args)) or schedules[-1])
    monkeypatch.setattr(Launcher, "__call__", one_kernel_at_a_time)
    return found
