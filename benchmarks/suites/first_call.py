"""The time to the first answer in a new process, with empty disk caches and then with warm ones."""

import os
import statistics
import tempfile
import time
from unittest import mock

import torch

from benchmarks import contenders, measure, peers, workloads
from benchmarks.report import Table, log

CACHE_VARIABLES = ("FXLOWER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", peers.CACHE_VARIABLE)


@torch.no_grad()
def first_call(contender: str, name: str) -> float:
    workload = workloads.load(name)
    start = time.perf_counter()
    contenders.prepare(contender, name, workload)(*workload.args)
    return time.perf_counter() - start


@torch.no_grad()
def through_a_saved_function(contender: str, name: str, path: str) -> float:
    """The first process saves it. A later one loads and calls it."""
    workload = workloads.load(name)
    if not os.path.exists(path):
        # PyTorch cannot save some of its guards on transformers' code, with any backend.
        options = contenders.options_of(contender) | {"guard_filter_fn": torch.compiler.keep_tensor_guards_unsafe}
        compiled = torch.compile(call, backend="fxlower", options=options, fullgraph=True)
        function = compiled.aot_compile(((workload.model, *workload.args), {}))
        function.save_compiled_function(path)
        function(workload.model, *workload.args)
    start = time.perf_counter()
    with open(path, "rb") as file:
        torch.compiler.load_compiled_function(file)(workload.model, *workload.args)
    return time.perf_counter() - start


def call(model: torch.nn.Module, *args: torch.Tensor) -> torch.Tensor:
    return model(*args)


def cold_and_warm(contender: str, name: str) -> dict[str, float]:
    log(f"{name}: first calls of {contender}")
    with tempfile.TemporaryDirectory() as folder:
        caches = {variable: os.path.join(folder, variable) for variable in CACHE_VARIABLES}
        with mock.patch.dict(os.environ, caches):
            times = {state: measure.in_fresh_process(first_call, contender, name) for state in ("cold", "warm")}
            for _ in range(2 * (contender == "fxlower")):
                times["saved"] = measure.in_fresh_process(through_a_saved_function, contender, name, f"{folder}/saved")
            return times


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table(
        "Median first call in a new process, with cold and warm disk caches, and from a saved compiled function"
    )
    for name in workload_names:
        turns = [{contender: cold_and_warm(contender, name) for contender in names} for _ in range(rounds)]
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
