"""The most memory that a process holds while it builds a model, compiles it in place and calls it."""

import re
from functools import partial
from pathlib import Path

import torch

from benchmarks import contenders, measure, operations
from benchmarks.report import Table, log
from benchmarks.suites import decoders, recurrences
from benchmarks.workloads import Workload


class LogMel(torch.nn.Module):
    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return operations.log_mel(*args)


MODELS = {
    **{name: partial(decoders.workload, name) for name in decoders.MODELS},
    **{name: partial(recurrences.workload, name) for name in recurrences.LAYERS},
    "log-mel": lambda: Workload(LogMel(), (torch.randn(480_000), torch.hann_window(400), torch.rand(80, 201))),
}


@torch.no_grad()
def peak_mib(contender: str, name: str, calls: int) -> float:
    model, args = MODELS[name]()
    runner = contenders.in_place(contender, model)
    for _ in range(calls):
        runner(*args)
    # getrusage would count the parent's peak too.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("Peak resident memory of a new process")
    for name in workload_names:
        log(name)
        peaks = {each: measure.in_fresh_process(peak_mib, each, name, rounds) for each in names}
        table.rows += ({"workload": name, "contender": each, "MiB": peak} for each, peak in peaks.items())
    return [table]
