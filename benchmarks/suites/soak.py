"""Many calls of mixed shapes from many threads on one compiled model: wrong answers, and memory."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from benchmarks import contenders, measure, workloads
from benchmarks.report import Table, log

THREADS, CALLS, STAGES = 8, 10_000, 5


def small_encoder() -> torch.nn.Module:
    """Small, so that the time goes to contention between calls and not to arithmetic."""
    config = transformers.BertConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, intermediate_size=128)
    return workloads.MainOutput(transformers.BertModel(config), "input_ids", "attention_mask")


@torch.no_grad()
def soak(contender: str) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    model = small_encoder()
    requests = [workloads.tokens(batch, length) for batch in (1, 2, 3, 5) for length in range(4, 50, 3)]
    expected = [model(*request) for request in requests]
    runner = contenders.compiled(contender, model)

    @torch.no_grad()  # Grad mode belongs to the thread.
    def is_wrong(call: int) -> bool:
        index = call * 37 % len(requests)
        return not measure.relative_error(runner(*requests[index]), expected[index]) < 1e-4

    wrong = sum(map(is_wrong, range(len(requests))))
    resident, start = [], time.perf_counter()
    with torch.compiler.set_stance("fail_on_recompile"), ThreadPoolExecutor(THREADS) as pool:
        for stage in range(STAGES):
            wrong += sum(pool.map(is_wrong, range(CALLS // STAGES)))
            resident.append(measure.resident_mib())
            log(f"{contender}: {(stage + 1) * CALLS // STAGES} calls, {resident[-1]:.0f} MiB")
    return {
        "contender": contender,
        "wrong": wrong,
        "s": time.perf_counter() - start,
        f"MiB added after call {CALLS // STAGES}": resident[-1] - resident[0],
    }


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    rows = [soak(contender) for contender in names]
    return [Table(f"{CALLS} calls of mixed shapes from {THREADS} threads", rows)]
