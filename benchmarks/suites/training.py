"""One training step: forward, backward and an SGD update."""

import copy
from collections.abc import Callable

import torch

from benchmarks import contenders, measure, workloads
from benchmarks.report import Table, log


def trainer(contender: str, workload: workloads.Workload) -> Callable[[], torch.Tensor]:
    """A step on a copy of the model. It stays in eval mode: with no dropout, every contender computes the same."""
    model = copy.deepcopy(workload.model)
    forward = contenders.compiled(contender, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = forward(*workload.args).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("A training step: forward, backward and SGD")
    for name in workload_names:
        torch.compiler.reset()
        workload = workloads.load(name)
        steps, losses = {}, {}
        for contender in names:
            log(f"{name}: first steps of {contender}")
            steps[contender] = trainer(contender, workload)
            losses[contender] = [float(steps[contender]()) for _ in range(2)]
        log(f"{name}: timing")
        rows = [
            {"workload": name, "contender": contender, "ms": 1e3 * median, "second loss": f"{losses[contender][1]:.7g}"}
            for contender, median in measure.interleave(steps, rounds).items()
        ]
        table.rows += measure.with_speedups(rows)
    return [table]
