"""Lower precision beside the peers' own: speed, and error against eager's float32 answer."""

import statistics
import time
from functools import partial
from typing import Any

import torch

from benchmarks import contenders, measure, workloads
from benchmarks.report import Table, log

RIVALS = {
    "fxlower+bfloat16": "openvino+bfloat16",
    "fxlower+int8": "openvino+int8",
    "fxlower+int8+calibrated": "openvino+int8",
}


def divergence(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Kullback-Leibler, of the next token's distribution."""
    ours, theirs = (each.double().log_softmax(-1) for each in (logits, expected))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def time_workload(name: str, names: list[str], rounds: int) -> list[dict[str, Any]]:
    torch.compiler.reset()
    workload = workloads.load(name)
    real = workload.args[1].bool() if len(workload.args) > 1 else ...  # Padding has no right answer.
    expected = workload.model(*workload.args)[real]
    calls, rows = {}, {}
    for contender in names:
        log(f"{name}: preparing {contender}")
        start = time.perf_counter()
        calls[contender] = partial(contenders.prepare(contender, name, workload), *workload.args)
        result = calls[contender]()[real]
        rows[contender] = {
            "first call s": time.perf_counter() - start,
            "RMS error": measure.rms_error(result, expected),
            "KL": divergence(result, expected) if name.startswith(("distilgpt2", "smollm2")) else None,
        }
    with torch.compiler.set_stance("fail_on_recompile"):
        median = measure.interleave(calls, rounds)
    for contender, row in rows.items():
        if "fxlower" in median:
            row["x exact"] = median["fxlower"] / median[contender]
        if (rival := RIVALS.get(contender)) in median:
            row["x rival"] = median[rival] / median[contender]
            row["error / rival's"] = row["RMS error"] / rows[rival]["RMS error"]
    return [{"workload": name, "contender": each, "ms": 1e3 * median[each], **row} for each, row in rows.items()]


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    rows = [row for name in workload_names for row in time_workload(name, names, rounds)]
    means = Table("Geometric means")
    for contender in names:
        mine = [row for row in rows if row["contender"] == contender]
        columns = [column for column in ("x exact", "x rival", "error / rival's") if column in mine[0]]
        means.rows.append(
            {"contender": contender} | {each: statistics.geometric_mean(row[each] for row in mine) for each in columns}
        )
    rivals = "; ".join(f"{ours} has the rival {theirs}" for ours, theirs in RIVALS.items())
    return [Table(f"Median latency, and relative error on real inputs. {rivals}.", rows), means]
