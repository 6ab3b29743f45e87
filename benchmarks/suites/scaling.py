"""Compile time against the length of a graph: it should grow in proportion."""

import time

import torch

import fxlower
from benchmarks import contenders
from benchmarks.report import Table, log

aten = torch.ops.aten

LENGTHS = (2_000, 20_000)


def chain(length: int) -> torch.fx.GraphModule:
    """One long dependency chain of arithmetic and views, with no metadata."""
    graph = torch.fx.Graph()
    x = start = graph.placeholder("x")
    for _ in range(length // 5):
        x = graph.call_function(aten.mul.Tensor, (x, 0.5))
        x = graph.call_function(aten.view.default, (x, [-1, 4]))
        x = graph.call_function(aten.tanh.default, (x,))
        x = graph.call_function(aten.view.default, (x, [-1, 16]))
        x = graph.call_function(aten.add.Tensor, (x, start))
    graph.output((x,))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def compile_seconds(contender: str, length: int) -> float:
    log(f"{contender}: a chain of {length} nodes")
    graph = chain(length)
    start = time.perf_counter()
    fxlower.lower(graph, "f32[batch,16]", **contenders.options_of(contender))(torch.ones(3, 16))
    return time.perf_counter() - start


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("Seconds for fxlower.lower and the first call, by nodes in the graph")
    short, long = LENGTHS
    for contender in names:
        compile_seconds(contender, 50)  # Pays for the imports.
        times = {length: compile_seconds(contender, length) for length in LENGTHS}
        table.rows.append(
            {"contender": contender, **{str(n): s for n, s in times.items()}, "ratio": times[long] / times[short]}
        )
    return [table]
