"""Models that users have narrowed themselves, with torchao or autocast, beside the same models in eager."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import contenders, measure, workloads
from benchmarks.report import Table, log


def torchao_configurations() -> dict[str, Any]:
    ao, int4 = map(importlib.import_module, ("torchao.quantization", "torchao.prototype.quantization.int4"))
    return {
        "int8 weights": ao.Int8WeightOnlyConfig(),
        "int8 dynamic": ao.Int8DynamicActivationInt8WeightConfig(),
        "4-bit groups": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "4-bit groups, packed": int4.PrototypeInt4WeightOnlyConfig(32),
    }


def time_model(name: str, scheme: str, configuration: Any, names: list[str], rounds: int) -> list[dict[str, Any]]:
    log(f"{name}: {scheme}")
    torch.compiler.reset()
    model, args = workloads.load(name)
    if configuration is not None:
        importlib.import_module("torchao.quantization").quantize_(model, configuration)
    with torch.autocast("cpu", torch.bfloat16, enabled=configuration is None):
        calls: dict[str, Callable[[], torch.Tensor]] = {
            contender: partial(contenders.compiled(contender, model), *args) for contender in names
        }
        errors = {contender: measure.rms_error(call(), model(*args)) for contender, call in calls.items()}
        medians = measure.interleave(calls, rounds)
    return measure.with_speedups(
        [
            {
                "workload": name,
                "scheme": scheme,
                "contender": each,
                "ms": 1e3 * medians[each],
                "RMS error": errors[each],
            }
            for each in names
        ]
    )


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    schemes = {"autocast": None} | torchao_configurations()
    rows = [
        row for name in workload_names for each in schemes.items() for row in time_model(name, *each, names, rounds)
    ]
    return [Table("Median latency, and the difference from the same model in eager", rows)]
