"""Steady-state latency at fixed shapes, beside the peers."""

import statistics
import time
from functools import partial
from typing import Any

import torch

from benchmarks import contenders, machine, measure, workloads
from benchmarks.peers import PEERS
from benchmarks.report import Table, log


def time_workload(name: str, names: list[str], rounds: int) -> list[dict[str, Any]]:
    torch.compiler.reset()
    workload = workloads.load(name)
    expected = workload.model(*workload.args)
    calls, first_call, error = {}, {}, {}
    for contender in names:
        log(f"{name}: preparing {contender}")
        start = time.perf_counter()
        calls[contender] = partial(contenders.prepare(contender, name, workload), *workload.args)
        calls[contender]()
        first_call[contender] = time.perf_counter() - start
        error[contender] = measure.relative_error(calls[contender](), expected)

    log(f"{name}: timing")
    with torch.compiler.set_stance("fail_on_recompile"):
        median = measure.interleave(calls, rounds)
    baselines = {f"x {peer}": median[peer] for peer in ("eager", "onnxruntime") if peer in median}
    if peers := [median[peer] for peer in PEERS if peer in median]:
        baselines["x best peer"] = min(peers)
    flops = workload.flops()
    return [
        {
            "workload": name,
            "contender": contender,
            "ms": 1e3 * median[contender],
            **{column: baseline / median[contender] for column, baseline in baselines.items()},
            "% FMA peak": 100 * flops / median[contender] / machine.peak_flops() if flops else None,
            "first call s": first_call[contender],
            "error": error[contender],
        }
        for contender in names
    ]


def summary(rows: list[dict[str, Any]], contender: str) -> dict[str, Any]:
    mine = [row for row in rows if row["contender"] == contender]
    means: dict[str, Any] = {"contender": contender}
    for column in (column for column in mine[0] if column.startswith("x ")):
        ratios = [row[column] for row in mine]
        means |= {column: statistics.geometric_mean(ratios), f"worst {column}": min(ratios)}
    return means


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    rows = [row for name in workload_names for row in time_workload(name, names, rounds)]
    peak = machine.peak_flops() / 1e9
    title = f"Median latency. FMA peak {peak:.0f} GFLOP/s. First calls use whatever the disk caches hold."
    tables = [Table(title, rows)]
    if counted := [row for row in rows if row["workload"] not in workloads.NOT_IN_MEANS]:
        title = f"Geometric means, without {', '.join(workloads.NOT_IN_MEANS)}"
        tables.append(Table(title, [summary(counted, contender) for contender in names]))
    return tables
