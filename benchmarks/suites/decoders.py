"""Decoders with experts or a gated delta rule, with random weights. Each call has other tokens."""

from functools import partial

import torch
import transformers

from benchmarks import contenders, measure
from benchmarks.report import Table, log
from benchmarks.workloads import MainOutput, Workload

_COMMON = {"vocab_size": 4096, "hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4}
MODELS = {
    "experts": (
        "olmoe",
        {"num_hidden_layers": 4, "intermediate_size": 320, "num_experts": 64, "num_experts_per_tok": 8},
    ),
    "gated-delta": (
        "qwen3_5_text",
        {"num_hidden_layers": 4, "intermediate_size": 2048, "head_dim": 64, "linear_num_value_heads": 16},
    ),
}
LENGTHS = 256, 1


def random_tokens(length: int) -> torch.Tensor:
    return torch.randint(_COMMON["vocab_size"], (1, length))


def workload(name: str) -> Workload:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(MODELS[name][0], **_COMMON, **MODELS[name][1], eos_token_id=2)
    model = MainOutput(transformers.AutoModelForCausalLM.from_config(config), "input_ids", use_cache=False)
    return Workload(model, (random_tokens(max(LENGTHS)),))


def on_new_tokens(model: torch.nn.Module, length: int) -> torch.Tensor:
    return model(random_tokens(length))


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("Median latency")
    for name in workload_names:
        log(name)
        model = workload(name).model
        runners = {each: contenders.in_place(each, model) for each in names}
        for length in LENGTHS:
            tokens = random_tokens(length)
            errors = {each: measure.rms_error(runner(tokens), model(tokens)) for each, runner in runners.items()}
            times = measure.interleave(
                {key: partial(on_new_tokens, each, length) for key, each in runners.items()}, rounds
            )
            rows = [
                {"workload": name, "tokens": length, "contender": each, "ms": 1e3 * times[each], "error": errors[each]}
                for each in names
            ]
            table.rows += measure.with_speedups(rows)
    return [table]
