"""`generate()` with a compiled forward: tokens a second, and the time to the first token."""

import copy
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks import contenders, machine, measure, workloads
from benchmarks.report import Table, log

# Each runs in the dtype that it loads in, unless one is given.
MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "auto"),
    "smollm2-f32": ("HuggingFaceTB/SmolLM2-135M-Instruct", torch.float32),
    "distilgpt2": (workloads.DISTILGPT2, "auto"),
}
TEXT = "The history of computing is longer than the history of the machines that we call computers today. " * 20
SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS = 16, 256, 33


def greedy(model: Any, prompt: torch.Tensor, count: int) -> torch.Tensor:
    mask = torch.ones_like(prompt)
    tokens = model.generate(prompt, attention_mask=mask, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    return tokens[0, prompt.shape[1] :]


def time_model(name: str, names: list[str], rounds: int) -> list[dict[str, Any]]:
    checkpoint, dtype = MODELS[name]
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    text = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT, return_tensors="pt").input_ids
    short, long = text[:, :SHORT_PROMPT].clone(), text[:, :LONG_PROMPT].clone()
    expected = greedy(model, short, NEW_TOKENS)

    torch.compiler.reset()
    calls, matching = {}, {}
    for contender in names:
        log(f"{name}: warming up {contender}")
        clone = copy.copy(model)  # Shares the weights.
        # Symbolic from the start, since otherwise Dynamo compiles each stage twice, once for its first sizes.
        clone.forward = contenders.compiled(f"{contender}+dynamic", clone.forward)
        matching[contender] = int((greedy(clone, short, NEW_TOKENS) == expected).cumprod(0).sum())
        greedy(clone, long, 1)
        calls[f"{contender} all"] = partial(greedy, clone, short, NEW_TOKENS)
        calls[f"{contender} short"] = partial(greedy, clone, short, 1)
        calls[f"{contender} long"] = partial(greedy, clone, long, 1)

    log(f"{name}: timing")
    with torch.compiler.set_stance("fail_on_recompile"):
        median = measure.interleave(calls, rounds)
    fastest_token = sum(weight.nbytes for weight in model.parameters()) / machine.read_bandwidth()
    rows = []
    for contender in names:
        token = (median[f"{contender} all"] - median[f"{contender} short"]) / (NEW_TOKENS - 1)
        rows.append(
            {
                "workload": f"{name} ({str(model.dtype).removeprefix('torch.')})",
                "contender": contender,
                "ms a token": 1e3 * token,
                "tokens/s": 1 / token,
                "% bandwidth": 100 * fastest_token / token,
                f"first token of {LONG_PROMPT} ms": 1e3 * median[f"{contender} long"],
                "tokens as eager": f"{matching[contender]}/{NEW_TOKENS}",
            }
        )
    return measure.with_speedups(rows, "ms a token")


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    rows = [row for name in workload_names for row in time_model(name, names, min(rounds, 3))]
    return [Table(f"Greedy decoding. Memory reads at {machine.read_bandwidth() / 1e9:.1f} GB/s.", rows)]
