"""How well the work divides among cores, on an idle machine and beside a busy process."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from benchmarks import contenders, measure, workloads
from benchmarks.report import Table, log


@contextmanager
def busy_process() -> Iterator[None]:
    """It keeps one of this process's cores busy."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
            yield
        finally:
            process.kill()


def on_threads(count: int, call: Callable[[], object]) -> None:
    torch.set_num_threads(count)
    call()


def time_workload(name: str, contender: str, counts: list[int], rounds: int) -> dict[str, Any]:
    log(f"{name}: {contender} on {counts} threads")
    torch.compiler.reset()
    workload = workloads.load(name)
    call = partial(contenders.compiled(contender, workload.model), *workload.args)
    calls = {count: partial(on_threads, count, call) for count in counts}
    for each in calls.values():
        each()
    idle = measure.interleave(calls, rounds)
    with busy_process():
        (busy,) = measure.interleave({"busy": calls[counts[-1]]}, rounds).values()
    return {
        "workload": name,
        "contender": contender,
        "1 thread ms": 1e3 * idle[1],
        **{f"efficiency on {count}": idle[1] / (count * idle[count]) for count in counts[1:]},
        "beside a busy process / 1 thread": busy / idle[1],
    }


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    cores = torch.get_num_threads()
    counts = sorted({cores, *(1 << power for power in range(cores.bit_length()))})
    rows = [time_workload(name, contender, counts, rounds) for name in workload_names for contender in names]
    return [Table("Parallel efficiency: the time on one thread, over the time on several and their number", rows)]
