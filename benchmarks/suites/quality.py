"""What a precision costs a converted decoder, beside llama.cpp's files: the KL divergence from float32.

The rivals are all files such as smollm2-iq4_xs.gguf in FXLOWER_LLAMA_CPP. transformers reads them back into float32,
so their activations are exact.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import fxlower
from benchmarks import contenders, servers
from benchmarks.report import Table, log
from benchmarks.suites.precision import divergence
from benchmarks.suites.serve import MODELS

PAGES, LENGTH = ("objects", "exceptions", "execmodel", "naming"), 128
"""Of Python's manual."""


def logits_of(source: str | Path, tokens: torch.Tensor, **how: str) -> torch.Tensor:
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **how)(tokens).logits


def predictions(name: str, names: list[str], tokens: torch.Tensor) -> Iterator[tuple[str, Path, torch.Tensor]]:
    for contender in names:
        file = servers.converted_file(MODELS[name], contenders.options_of(contender).get("precision", "exact"))
        decode = fxlower.load(file)["decode"]
        yield contender, file, torch.stack([decode.run(row, 0, torch.arange(LENGTH)) for row in tokens])
    folder = os.environ.get("FXLOWER_LLAMA_CPP")
    for file in sorted(Path(folder).glob("*.gguf")) if folder else ():
        model, _, kind = file.stem.rpartition("-")
        if model == name:
            yield f"llama.cpp {kind}", file, logits_of(file.parent, tokens, gguf_file=file.name)


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table(f"KL divergence of the next token from float32's, on {len(PAGES)} x {LENGTH} tokens")
    for name in workload_names:
        log(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
        tokens = torch.tensor([tokenizer(" ".join(topics[each].split())).input_ids[:LENGTH] for each in PAGES])
        exact = logits_of(MODELS[name], tokens)
        for who, file, logits in predictions(name, names, tokens):
            row = {"workload": name, "contender": who, "KL": divergence(logits, exact)}
            table.rows.append(row | {"MiB": file.stat().st_size / 2**20})
    return [table]
