"""Recurrent layers at many lengths, each contender with one compilation."""

from functools import partial

import torch
from torch import nn

from benchmarks import contenders, measure
from benchmarks.report import Table, log
from benchmarks.workloads import Workload

LAYERS = {"lstm": nn.LSTM, "gru": nn.GRU}
WIDTH, LENGTHS = 256, (10, 100, 2000)


class Outputs(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)[0]


def workload(name: str, length: int = max(LENGTHS)) -> Workload:
    torch.manual_seed(0)
    model = Outputs(LAYERS[name](WIDTH, WIDTH, num_layers=2, batch_first=True)).eval()
    return Workload(model, (torch.randn(1, length, WIDTH),))


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table(f"Two layers of width {WIDTH}, on one sequence")
    for name in workload_names:
        log(name)
        model, _ = example = workload(name, length=7)
        runners = {each: contenders.for_any_length(each, name, example) for each in names}
        for length in LENGTHS:
            x = torch.randn(1, length, WIDTH)
            errors = {each: measure.relative_error(runner(x), model(x)) for each, runner in runners.items()}
            times = measure.interleave({each: partial(runner, x) for each, runner in runners.items()}, rounds)
            rows = [
                {"workload": name, "length": length, "contender": each, "ms": 1e3 * times[each], "error": errors[each]}
                for each in names
            ]
            table.rows += measure.with_speedups(rows)
    return [table]
