"""Moves small work on the inputs, such as on a batch norm's vectors, to the start of a run.

Between the large kernels each such launch would cost a barrier, at which all threads wait for one.
"""

import collections

from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.loops import Loop, SegmentedLoop
from fxlower.executors.native.kernels.transposing import TransposingLoop
from fxlower.executors.native.schedule.launches import Launch, Schedule
from fxlower.ir import Value, dims


def small_work_first(schedule: Schedule) -> Schedule:
    """Moves small launches to the start, in levels, each of which reads only the inputs and the levels before."""
    writers = collections.Counter(value for launch in schedule.launches for value in launch.written)
    levels: list[list[Launch]] = [[] for _ in range(tuning.EARLY_LEVELS + 1)]
    ready: dict[Value, int] = {}
    room, counts = tuning.EARLY_BYTES, set(schedule.counts)
    looped = {at for start, stop in schedule.loops() for at in range(start, stop)}
    for at, launch in enumerate(schedule.launches):
        level = max((ready.get(value, 0) for value in launch.read), default=0)
        size = sum(dims.typical(value.type.numel) * value.type.dtype.itemsize for value in launch.written)
        is_loop = isinstance(launch.kernel, Loop | SegmentedLoop | TransposingLoop) and not launch.updates_input
        is_plain = (
            is_loop and writers[launch.written[0]] == 1 and at not in looped and counts.isdisjoint(launch.symbols)
        )
        if is_plain and level < tuning.EARLY_LEVELS and size <= min(room, tuning.LARGEST_EARLY_RESULT):
            room -= size
        else:
            level = tuning.EARLY_LEVELS
        levels[level].append(launch)
        ready.update(dict.fromkeys(launch.written, level + 1))
    return Schedule([launch for level in levels for launch in level], schedule.outputs)
