"""The resident memory that compiling and running a text encoder at three shapes adds to a process."""

import torch

from benchmarks import contenders, measure, workloads
from benchmarks.report import Table, log

SHAPES = ((1, 128), (2, 48), (4, 24))


@torch.no_grad()
def growth(contender: str, name: str, rounds: int) -> dict[str, float]:
    model = workloads.load(name).model
    requests = [workloads.tokens(*shape) for shape in SHAPES]
    for weight in model.parameters():
        weight.sum()  # A checkpoint is mapped, and counts as resident only once it has been read.
    runner = contenders.compiled(contender, model)
    resident = [measure.resident_mib()]
    for repeats in (2, rounds):
        for request in requests * repeats:
            runner(*request)
        resident.append(measure.resident_mib())
    return {"added MiB": resident[1] - resident[0], "later growth MiB": resident[2] - resident[1]}


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table(f"Resident memory added by compiling and running at {', '.join(f'{b}x{n}' for b, n in SHAPES)}")
    for name in workload_names:
        for contender in names:
            log(f"{name}: memory of {contender}")
            figures = measure.in_fresh_process(growth, contender, name, rounds)
            table.rows.append({"workload": name, "contender": contender, **figures})
    return [table]
