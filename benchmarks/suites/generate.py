"""`generate()` on a model that is compiled in place: tokens a second, and the time to the first token."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers

import fxlower
from benchmarks import contenders, machine, measure, workloads
from benchmarks.report import Table, log
from fxlower.executors.native.loader.teams import Launcher
from fxlower.runtime.function import LoadedFunction

# "auto" is the dtype of the checkpoint.
MODELS = {
    "smollm2": (transformers.AutoModelForCausalLM, workloads.SMOLLM2, "auto"),
    "smollm2-f32": (transformers.AutoModelForCausalLM, workloads.SMOLLM2, torch.float32),
    "distilgpt2": (transformers.AutoModelForCausalLM, workloads.DISTILGPT2, "auto"),
    "t5-small": (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", "auto"),
    "whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, workloads.WHISPER, "auto"),
}
TEXT = "The history of computing is longer than the history of the machines that we call computers today. " * 20
SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS = 16, 256, 33


def prompts(model: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """A short and a long request. Whisper always hears 30 seconds."""
    if model.main_input_name == "input_features":
        audio = {"input_features": torch.randn(1, 80, 3000), "language": "en", "force_unique_generate_call": True}
        return audio, audio
    text = transformers.AutoTokenizer.from_pretrained(model.name_or_path)(TEXT, return_tensors="pt")
    short, long = ({name: ids[:, :n].clone() for name, ids in text.items()} for n in (SHORT_PROMPT, LONG_PROMPT))
    return short, long


def greedy(model: Any, prompt: dict[str, Any], count: int) -> torch.Tensor:
    return model.generate(**prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)[0, -count:]


def own_python_share(call: Callable[[], object]) -> float:
    """The median part of a step that is spent in fxlower, outside its native call."""
    spans: dict[type, list[tuple[float, float]]] = {LoadedFunction: [], Launcher: []}

    def timing(owner: type) -> Any:
        function = owner.__call__

        def timed(*args: object) -> object:
            start, result = time.perf_counter(), function(*args)
            spans[owner].append((start, time.perf_counter()))
            return result

        return mock.patch.object(owner, "__call__", timed)

    with timing(LoadedFunction), timing(Launcher):
        call()
    # Each is set against its own step, since the machine's speed drifts.
    steps = zip(itertools.pairwise(spans[LoadedFunction]), spans[Launcher][:-1], strict=True)
    return statistics.median(
        (launched - entered + left - landed) / (next_entered - entered)
        for ((entered, left), (next_entered, _)), (launched, landed) in steps
    )


def time_model(name: str, names: list[str], rounds: int) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    auto_class, checkpoint, dtype = MODELS[name]
    model = auto_class.from_pretrained(checkpoint, dtype=dtype)
    short, long = prompts(model)
    expected = greedy(model, short, NEW_TOKENS)

    torch.compiler.reset()
    clones, calls, matching, warm_up = {}, {}, {}, {}
    for contender in names:
        log(f"{name}: warming up {contender}")
        clone = clones[contender] = contenders.in_place(contender, model)
        calls[f"{contender} all"] = partial(greedy, clone, short, NEW_TOKENS)
        calls[f"{contender} short"] = partial(greedy, clone, short, 1)
        calls[f"{contender} long"] = partial(greedy, clone, long, 1)
        warm_up[contender] = measure.seconds(greedy, clone, long, 3)
        matching[contender] = int((greedy(clone, short, NEW_TOKENS) == expected).cumprod(0).sum())

    log(f"{name}: timing")
    with torch.compiler.set_stance("fail_on_recompile"):
        median = measure.interleave(calls, rounds)
    # A decoder-only model reads every weight for every token.
    fastest_token = sum(weight.nbytes for weight in model.parameters()) / machine.read_bandwidth()
    rows = []
    for contender in names:
        token = (median[f"{contender} all"] - median[f"{contender} short"]) / (NEW_TOKENS - 1)
        is_native = contender in ("fxlower", "fxlower+native")
        rows.append(
            {
                "workload": f"{name} ({str(model.dtype).removeprefix('torch.')})",
                "contender": contender,
                "ms a token": 1e3 * token,
                "tokens/s": 1 / token,
                "% bandwidth": None if model.config.is_encoder_decoder else 100 * fastest_token / token,
                "% own Python": 100 * own_python_share(calls[f"{contender} all"]) if is_native else None,
                "first token ms": 1e3 * median[f"{contender} long"],
                "warm-up s": warm_up[contender],
                "graphs": len(fxlower.stats(clones[contender]).graphs) if contender.startswith("fxlower") else None,
                "tokens as eager": f"{matching[contender]}/{NEW_TOKENS}",
            }
        )
    return measure.with_speedups(rows, "ms a token")


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    rows = [row for name in workload_names for row in time_model(name, names, min(rounds, 3))]
    title = f"Greedy decoding; the first token is that of a prompt of {LONG_PROMPT}."
    return [Table(f"{title} Memory reads at {machine.read_bandwidth() / 1e9:.1f} GB/s.", rows)]
