"""The wait for a decoder's first two `generate` calls in a new process, and how it grows with the layers."""

import statistics
import time
from typing import Any

import torch
import transformers

from benchmarks import contenders, measure
from benchmarks.report import Table
from benchmarks.suites import first_call, generate

PROMPTS, NEW_TOKENS, EAGER_TOKENS = (9, 23), 4, 100


def decoder(name: str, depth: int) -> Any:
    """With `depth` times the layers. Compiling does not depend on the weights, which are random."""
    auto_class, checkpoint, dtype = generate.MODELS[name]
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.num_hidden_layers *= depth
    return auto_class.from_config(config, dtype=config.dtype if dtype == "auto" else dtype).eval()


def continue_prompt(model: Any, length: int, count: int) -> None:
    ids = torch.arange(5, 5 + length)[None]
    generate.greedy(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, count)


def first_calls(contender: str, name: str, depth: int) -> float:
    model = decoder(name, depth)
    start = time.perf_counter()
    model = contenders.compiled_in_place(contender, model)
    for length in PROMPTS:
        continue_prompt(model, length, NEW_TOKENS)
    return time.perf_counter() - start


def rows_of(name: str, contender: str, rounds: int) -> list[dict[str, Any]]:
    continue_prompt(model := decoder(name, 1), PROMPTS[0], NEW_TOKENS)
    eager = statistics.median(measure.seconds(continue_prompt, model, PROMPTS[0], EAGER_TOKENS) for _ in range(rounds))
    turns = [[first_call.cold_and_warm(first_calls, contender, name, depth) for depth in (1, 2)] for _ in range(rounds)]
    rows = []
    for state in ("cold", "warm"):
        usual, doubled = (statistics.median(each[state] for each in times) for times in zip(*turns, strict=True))
        row = {"workload": name, "contender": contender, "cache": state, "s": usual}
        rows.append(row | {f"/ eager's {EAGER_TOKENS} tokens": usual / eager, "twice the layers": doubled / usual})
    return rows


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    rows = [row for name in workload_names for each in names for row in rows_of(name, each, min(rounds, 3))]
    return [Table(f"Two calls of generate, of {NEW_TOKENS} tokens each after prompts of {PROMPTS}", rows)]
