"""Whole jobs through the libraries that people use, with `fxlower.compile`, beside eager."""

import copy
import itertools
import random
import subprocess
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers

import fxlower
from benchmarks import contenders, measure, workloads
from benchmarks.report import Table, log

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REQUESTS = 500
TEN_MODELS = ["bert", "distilbert", "roberta", "mpnet", "electra", "albert", "deberta-v2", "ernie", "gpt2", "llama"]
WHISPER_MODES = {"greedy": {}, "beams": {"num_beams": 3}, "timestamps": {"return_timestamps": True}}
SENTENCE = "The history of computing is longer than the history of the machines that we call computers today."
Rows = list[dict[str, Any]]


def compiled_copy(model: torch.nn.Module, contender: str) -> torch.nn.Module:
    return fxlower.compile(copy.deepcopy(model), **contenders.options_of(contender) | {"fallback": True})


def counts(*models: torch.nn.Module) -> dict[str, int]:
    found = list(map(fxlower.stats, models))
    return {"graphs": sum(len(each.graphs) for each in found), "fallbacks": sum(len(each.fallbacks) for each in found)}


def service(contender: str, rounds: int) -> Rows:
    """Each request embeds some passages and reranks them. Eager and fxlower take each in turn."""
    from sentence_transformers import CrossEncoder, SentenceTransformer

    def serve(embedder: Any, reranker: Any, passages: list[str]) -> np.ndarray:
        scores = reranker.predict([("What is an object?", each) for each in passages])
        return np.column_stack([embedder.encode(passages), scores])

    eager = SentenceTransformer(workloads.MINILM), CrossEncoder(RERANKER)
    ours = [compiled_copy(each, contender) for each in eager]
    words, draw = topics["specialnames"].split(), random.Random(0)
    examples = ["A short one.", "And a longer passage than that."], ["A batch of one has a graph of its own."]
    warm_up = sum(measure.seconds(serve, *ours, each) for each in examples)
    warm, ratios, totals, error = counts(*ours), [], np.zeros(2), 0.0
    for _ in range(REQUESTS):
        starts = [draw.randrange(len(words) - 100) for _ in range(draw.choice([1, 1, 2, 3, 4, 8]))]
        passages, answers = [" ".join(words[at : at + draw.choice([1, 5, 10, 20, 60])]) for at in starts], []
        times = [measure.seconds(lambda m: answers.append(serve(*m, passages)), each) for each in (eager, ours)]  # noqa: B023
        totals, error = totals + times, max(error, float(np.abs(answers[0] - answers[1]).max()))
        ratios.append(times[1] / times[0])
    figures = {"x eager": totals[0] / totals[1], "slowest request / eager's": max(ratios), "error": error}
    return [
        {
            "job": "service",
            "warm-up s": warm_up,
            **warm,
            "later graphs": counts(*ours)["graphs"] - warm["graphs"],
            **figures,
        }
    ]


@torch.no_grad()
def ten_models(contender: str, rounds: int) -> Rows:
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    models, errors = [], []
    for name in TEN_MODELS:
        eager = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes)).eval()
        models.append(compiled_copy(eager, contender))
        for ids, mask in (workloads.tokens(3, 20), workloads.tokens(1, 7)):
            errors.append(measure.relative_error(*(each(ids, attention_mask=mask)[0] for each in (models[-1], eager))))
    whole = sum(fxlower.stats(each).calls == 2 for each in models)
    return [{"job": "ten models", **counts(*models), "ran compiled": whole, "error": max(errors)}]


def speech(text: str = SENTENCE) -> np.ndarray:
    """The text as the speech synthesiser espeak-ng says it, at 16 kHz."""
    sound = subprocess.run(["espeak-ng", "-s", "140", "--stdout", text], capture_output=True, check=True).stdout
    samples = np.frombuffer(sound[44:], np.int16) / 32768
    return np.interp(np.arange(0, len(samples), 22050 / 16000), np.arange(len(samples)), samples).astype(np.float32)


def whisper(contender: str, rounds: int) -> Rows:
    eager, ours = (transformers.pipeline("automatic-speech-recognition", workloads.WHISPER) for _ in range(2))
    ours.model, sound, rows = compiled_copy(ours.model, contender), speech(), []
    for mode, settings in WHISPER_MODES.items():
        how = {"generate_kwargs": {"language": "en", "num_beams": settings.get("num_beams", 1)}}
        how["return_timestamps"] = settings.get("return_timestamps", False)
        calls = {name: partial(each, sound, **how) for name, each in (("eager", eager), ("ours", ours))}
        row = {"job": f"whisper, {mode}", "warm-up s": measure.seconds(calls["ours"]), **counts(ours.model)}
        rows.append(row | {"as eager": calls["ours"]() == calls["eager"](), "x eager": speedup(calls, rounds)})
    return rows


def lora(contender: str, rounds: int) -> Rows:
    import peft

    def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> float:
        torch.manual_seed(0)
        loss = model(input_ids=ids, attention_mask=mask, labels=torch.arange(len(ids)) % 2).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    base = transformers.AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"], lora_dropout=0.1)
    eager, (ids, mask) = peft.get_peft_model(base, config).train(), workloads.tokens(8, 64)
    models = {"eager": eager, "ours": compiled_copy(eager, contender)}
    calls = {name: partial(step, each, torch.optim.AdamW(each.parameters())) for name, each in models.items()}
    row = {"job": "LoRA step", "warm-up s": measure.seconds(calls["ours"]), **counts(models["ours"])}
    calls["eager"]()
    return [row | {"error": abs(calls["ours"]() - calls["eager"]()), "x eager": speedup(calls, rounds)}]


def speedup(calls: dict[str, Callable[[], object]], rounds: int) -> float:
    median = measure.interleave(calls, rounds)
    return median["eager"] / median["ours"]


JOBS = {"service": service, "ten-models": ten_models, "whisper": whisper, "lora": lora}


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("Whole jobs. A warm-up uses whatever the disk cache holds.")
    for name, contender in itertools.product(workload_names, names):
        log(f"{name}: {contender}")
        table.rows += ({"contender": contender} | row for row in JOBS[name](contender, rounds))
    return [table]
