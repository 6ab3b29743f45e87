"""The two ends of a counted loop over launches. Every thread counts the rounds for itself."""

from __future__ import annotations

from dataclasses import dataclass

from fxlower.executors.native.codegen.evaluator import Evaluator
from fxlower.executors.native.expr.index import ZERO, Index
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import Worker


@dataclass(frozen=True)
class LoopEnd(Kernel):
    """One end of a loop. If it sets its thread's `jumps`, the thread goes on after the loop's other end."""

    depth: int
    """How many loops are around this one."""

    @property
    def work(self) -> Index:
        return ZERO


@dataclass(frozen=True)
class OpenLoop(LoopEnd):
    count: Index

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        count = ev.index(self.count)
        (worker.state.rounds_left + self.depth).store(count)
        worker.state.jumps.store(ev.fn.select(count > 0, 0, 1))


@dataclass(frozen=True)
class CloseLoop(LoopEnd):
    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        counter = worker.state.rounds_left + self.depth
        counter.store(left := counter.load() - 1)
        worker.state.jumps.store(ev.fn.select(left > 0, 1, 0))
