"""Compile time against the length of a graph: it should grow in proportion."""

import itertools
import resource
import time

import torch

import fxlower
from benchmarks import contenders, measure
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


def unrolled(length: int) -> torch.fx.GraphModule:
    """A recurrent cell, step by step. Each reads a row of the input, and all their results are stacked."""
    graph = torch.fx.Graph()
    rows, weight = graph.placeholder("rows"), graph.placeholder("weight")
    states = [graph.call_function(aten.select.int, (rows, 0, 0))]
    for step in range(length // 3):
        row = graph.call_function(aten.select.int, (rows, 0, step))
        states.append(
            graph.call_function(
                aten.tanh.default, (graph.call_function(aten.addmm.default, (row, states[-1], weight)),)
            )
        )
    graph.output((graph.call_function(aten.stack.default, (states,)),))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def many_inputs(length: int) -> torch.fx.GraphModule:
    """An optimizer's step."""
    graph = torch.fx.Graph()
    pairs = [(graph.placeholder(f"parameter{at}"), graph.placeholder(f"gradient{at}")) for at in range(length // 4)]
    updated = [
        graph.call_function(aten.sub.Tensor, (x, graph.call_function(aten.mul.Tensor, (y, 0.1)))) for x, y in pairs
    ]
    graph.output(updated)
    return torch.fx.GraphModule(torch.nn.Module(), graph)


GRAPHS = {
    "chain": lambda length: (chain(length), ["f32[batch,16]"], [(3, 16)]),
    "unrolled": lambda length: (unrolled(length), [f"f32[{length},8,32]", "f32[32,32]"], [(length, 8, 32), (32, 32)]),
    "many inputs": lambda length: (many_inputs(length), ["f32[64]"] * (length // 4 * 2), [(64,)] * (length // 4 * 2)),
}


def cost(contender: str, name: str, length: int) -> tuple[float, float]:
    """Seconds, and the MiB by which the peak of memory rises."""
    for size in (48, length):  # The first pays for the imports.
        graph, types, shapes = GRAPHS[name](size)
        start, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        fxlower.lower(graph, *types, **contenders.options_of(contender))(*map(torch.ones, shapes))
    return time.perf_counter() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("fxlower.lower and the first call, by nodes in the graph")
    for contender, name in itertools.product(names, GRAPHS):
        log(f"{contender}: {name}")
        row: dict[str, object] = {"contender": contender, "graph": name}
        for length in LENGTHS:
            row[f"{length} s"], row[f"{length} MiB"] = measure.in_fresh_process(cost, contender, name, length)
        table.rows.append(row | {"ratio of seconds": row[f"{LENGTHS[1]} s"] / row[f"{LENGTHS[0]} s"]})
    return [table]
