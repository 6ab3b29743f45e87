"""A decoder from a saved file, with the whole loop in numpy, beside llama.cpp.

FXLOWER_LLAMA_CPP names a build folder of llama.cpp that also holds the model as bf16.gguf, q8_0.gguf and q4_0.gguf.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import fxlower
from benchmarks import contenders, machine, measure
from benchmarks.report import Table, log
from benchmarks.suites.generate import MODELS, TEXT, greedy
from examples.save_chat import exported
from fxlower.saved.opened import OpenedFile

PROMPT_TOKENS, NEW_TOKENS = 256, 64
SMALL_CAPACITY, CAPACITY = 256, 4096
RIVALS = {"bfloat16": "bf16", "int8": "q8_0", "int4": "q4_0"}


def generated(program: fxlower.Program, prompt: np.ndarray) -> list[int]:
    tokens = [int(program.run(prompt).argmax())]
    while len(tokens) < NEW_TOKENS:
        tokens.append(int(program.run(np.array(tokens[-1:])).argmax()))
    return tokens


def own_speeds(program: fxlower.Program, small: fxlower.Program, text: np.ndarray) -> dict[str, float]:
    """Tokens a second. As llama-bench does, it generates from an empty cache."""

    def speed(program: fxlower.Program, count: int, function: object, *args: object) -> float:
        seconds = []
        for _ in range(3):
            program.reset()
            seconds.append(measure.seconds(function, *args))
        return count / statistics.mean(seconds)

    generated(program, text[:1])
    return {
        "prompt": speed(program, PROMPT_TOKENS, program.run, text[:PROMPT_TOKENS]),
        "generation": speed(program, NEW_TOKENS, generated, program, text[:1]),
        "small": speed(small, NEW_TOKENS, generated, small, text[:1]),
    }


def rival_speeds(kind: str) -> dict[str, float]:
    """The better of flash attention on and off."""
    folder = Path(os.environ["FXLOWER_LLAMA_CPP"])
    sizes = ["-p", str(PROMPT_TOKENS), "-n", str(NEW_TOKENS), "-t", str(torch.get_num_threads())]
    command = [folder / "bin/llama-bench", "-m", folder / f"{kind}.gguf", *sizes, "-fa", "0,1", "-r", "3", "-o", "json"]
    rows = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    best = (max(row["avg_ts"] for row in rows if row[phase]) for phase in ("n_prompt", "n_gen"))
    return dict(zip(("rival prompt", "rival generation"), best, strict=True))


def streamed_bytes(file: Path, model: transformers.PreTrainedModel) -> int:
    """All weights but a table of embeddings that is only looked up."""
    tensors, table = OpenedFile(file).contents.tensors.values(), model.get_input_embeddings().weight
    tables = sorted(each.nbytes for each in tensors if each.shape == table.shape)
    return sum(each.nbytes for each in tensors) - sum(tables[1:])


def time_model(name: str, names: list[str], rounds: int, folder: Path) -> list[dict[str, object]]:
    auto_class, checkpoint, dtype = MODELS[name]
    model = auto_class.from_pretrained(checkpoint, dtype=dtype)
    text = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT, return_tensors="pt").input_ids
    expected = greedy(model, {"input_ids": text[:, :16]}, NEW_TOKENS).numpy()
    decoders, text, rows = [exported(model, each) for each in (CAPACITY, SMALL_CAPACITY)], text[0].numpy(), []
    for contender in names:
        log(f"{name}: saving and timing {contender}")
        options, programs = contenders.options_of(contender), []
        for decoder in decoders:
            fxlower.lower(decoder, **options).save(file := folder / "chat.fxl")
            programs.append(fxlower.load(file, threads=torch.get_num_threads()))
        matching = int((generated(programs[0], text[:16]) == expected).cumprod().sum())
        rival = RIVALS.get(options.get("precision")) if "FXLOWER_LLAMA_CPP" in os.environ else None
        turns = []
        for _ in range(rounds):
            turns.append(own_speeds(*programs, text))
            time.sleep(measure.SETTLE_SECONDS)
            turns[-1] |= rival_speeds(rival) if rival else {}
        median = {key: statistics.median(turn[key] for turn in turns) for key in turns[0]}
        row = {"workload": name, "contender": contender}
        for phase in ("prompt", "generation"):
            row[f"{phase} tokens/s"] = median[phase]
            row[f"{phase} x llama.cpp"] = median[phase] / median[f"rival {phase}"] if rival else None
        row["% bandwidth"] = 100 * streamed_bytes(file, model) * median["generation"] / machine.read_bandwidth()
        row[f"time / capacity {SMALL_CAPACITY}'s"] = median["small"] / median["generation"]
        rows.append(row | {"tokens as eager": f"{matching}/{NEW_TOKENS}"})
    return rows


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in workload_names for row in time_model(name, names, rounds, Path(folder))]
    title = f"A prompt of {PROMPT_TOKENS} tokens, and {NEW_TOKENS} greedy ones, with a cache for {CAPACITY}."
    return [Table(f"{title} Memory reads at {machine.read_bandwidth() / 1e9:.1f} GB/s.", rows)]
