"""The time to the first answer in a new process, with empty disk caches and then with warm ones."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import torch

from benchmarks import contenders, measure, peers, workloads
from benchmarks.report import Table, log

CACHE_VARIABLES = ("FXLOWER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", peers.CACHE_VARIABLE)


@torch.no_grad()
def first_call(contender: str, name: str) -> float:
    workload = workloads.load(name)
    start = time.perf_counter()
    if "in-place" in contender.split("+"):  # Copying the model is no part of the wait.
        contenders.compiled_in_place(contender, workload.model)(*workload.args)
    else:
        contenders.prepare(contender, name, workload)(*workload.args)
    return time.perf_counter() - start


def cold_and_warm(timer: Callable[..., float], contender: str, name: str, *more: object) -> dict[str, float]:
    log(f"{name}: first calls of {contender}")
    with tempfile.TemporaryDirectory() as folder:
        caches = {variable: os.path.join(folder, variable) for variable in CACHE_VARIABLES}
        with mock.patch.dict(os.environ, caches):
            return {state: measure.in_fresh_process(timer, contender, name, *more) for state in ("cold", "warm")}


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("Median first call in a new process, with cold and warm disk caches")
    for name in workload_names:
        turns = [{contender: cold_and_warm(first_call, contender, name) for contender in names} for _ in range(rounds)]
        times = {
            contender: {
                state: statistics.median(turn[contender][state] for turn in turns) for state in turns[0][contender]
            }
            for contender in names
        }
        for contender, by_state in times.items():
            row = {"workload": name, "contender": contender}
            for state, seconds in by_state.items():
                row[f"{state} s"] = seconds
                if "aot_eager" in times:
                    row[f"{state} / aot_eager"] = seconds / times["aot_eager"]["cold" if state == "cold" else "warm"]
            table.rows.append(row)
    return [table]
