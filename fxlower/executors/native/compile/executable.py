"""A compiled graph: its code, its program, and the little Python that a call needs."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Sequence

import numpy as np

from fxlower import ops
from fxlower.executors.native.codegen.target import Target
from fxlower.executors.native.compile import driver, jit
from fxlower.executors.native.schedule.fusion import Schedule
from fxlower.executors.native.schedule.memory import ArenaPool, plan_arena, without_dominated
from fxlower.ir import Bindings, Value, dims

_ALIGNMENT = 64
_STAGGER = 5 * _ALIGNMENT
"""Between slots, so that tensors whose sizes are powers of two do not all start in the same cache sets."""


class NativeExecutable:
    def __init__(self, inputs: Sequence[Value], schedule: Schedule, target: Target) -> None:
        steps = schedule.steps
        given = {*inputs, *schedule.outputs}
        constants = {
            value: np.ascontiguousarray(value.node.op.array)
            for step in steps
            for value in step.buffers
            if value not in given and value.node and isinstance(value.node.op, ops.Constant)
        }
        arena = plan_arena(steps, given | set(constants))
        sizes = list(dict.fromkeys(step.sizes[size] for step in steps for size in step.kernel.sizes))
        position = itertools.count(driver.HEADER_WORDS)
        slots = dict(zip(constants, position, strict=False))
        size_slots = dict(zip(sizes, position, strict=False))
        arena_slots = [next(position) for _ in arena.slot_bytes]
        slots |= zip([*inputs, *schedule.outputs], position, strict=False)
        slots |= {value: arena_slots[slot] for value, slot in arena.slot_of.items()}

        self._driver, *self._codes = jit.load([driver.Driver(), *(step.kernel for step in steps)], target)
        calls = []
        for step, code in zip(steps, self._codes, strict=True):
            buffers, writes = [slots[value] for value in step.buffers], step.check is None
            arguments = [size_slots[step.sizes[size]] for size in step.kernel.sizes], buffers[:writes], buffers[writes:]
            calls.append(driver.Call(code.address, step.kernel.is_serial, *arguments))
        self._program = array("q", driver.encode(calls))
        self._is_serial = all(call.is_serial for call in calls)
        self._checks = [step.check for step in steps]

        self._constants = list(constants.values())
        self._header = array("q", [0] * driver.HEADER_WORDS + [constant.ctypes.data for constant in self._constants])
        self._header[driver.PROGRAM], self._header[driver.FAILED_STEP] = self._program.buffer_info()[0], -1
        scratch = without_dominated({step.kernel.scratch_bytes.as_dim(step.sizes) for step in steps})
        self._sizes = dims.evaluator(tuple(sizes))
        self._needs = dims.evaluator_of_each([*arena.slot_bytes, scratch])
        self._last_layout: tuple[Bindings | None, list[int], list[int]] = None, [], []
        self._arenas = ArenaPool.shared()

    def __call__(self, sizes: Bindings, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        if not self._codes:
            return
        threads = 1 if self._is_serial else driver.usable_threads(threads)
        magnitudes, (*starts, scratch, end) = self._layout(sizes)
        arena = self._arenas.borrow(end + (end - scratch) * (threads - 1))
        base = arena.address
        table = self._header + array("q", [*magnitudes, *[base + start for start in starts], *inputs, *outputs])
        table[driver.THREADS] = threads
        table[driver.SCRATCH], table[driver.SCRATCH_PITCH] = base + scratch, end - scratch
        driver.launch(self._driver.address, table.buffer_info()[0], threads)
        self._arenas.give_back(arena)
        if table[driver.FAILED_STEP] >= 0:
            check = self._checks[table[driver.FAILED_STEP]]
            assert check is not None
            raise check.error(check.message)

    def _layout(self, sizes: Bindings) -> tuple[list[int], list[int]]:
        """The kernels' sizes; and where each slot starts, then one thread's scratch memory, then its end."""
        layout = self._last_layout
        if layout[0] != sizes:
            lengths = (max(needs) // _ALIGNMENT * _ALIGNMENT + _STAGGER for needs in self._needs(sizes))
            starts = list(itertools.accumulate(lengths, initial=0))
            layout = self._last_layout = dict(sizes), list(map(abs, self._sizes(sizes))), starts
        return layout[1:]
