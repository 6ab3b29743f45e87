"""A decoder behind `fxlower serve`, timed through HTTP, beside llama.cpp's own benchmarks.

FXLOWER_LLAMA_CPP names a build folder of llama.cpp that also holds each model, as in smollm2-q4_0.gguf.
"""

import json
import os
import random
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import torch

from benchmarks import contenders, measure, servers
from benchmarks.report import Table, log
from benchmarks.suites.generate import TEXT

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
RIVALS = {"bfloat16": "bf16", "int8": "q8_0", "int4": "q4_0"}
CLIENTS, PROMPT_TOKENS, NEW_TOKENS, SHARED_TOKENS = 8, 32, 64, 1000


def random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 30_000), k=length)


def arrivals(client: openai.OpenAI, prompt: list[int], count: int = NEW_TOKENS) -> list[float]:
    """When each token came."""
    settings = {"max_tokens": count, "temperature": 1, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    chunks = client.completions.create(model="", prompt=prompt, stream=True, **settings)
    return [time.perf_counter() for chunk in chunks if (own := chunk.choices[0].logprobs) for _ in own.tokens]


def generation_speed(client: openai.OpenAI, clients: int) -> float:
    """Tokens a second, from when the last prompt is read until the first client is done."""
    with ThreadPoolExecutor(clients) as pool:
        times = list(pool.map(partial(arrivals, client), (random_prompt(PROMPT_TOKENS) for _ in range(clients))))
    start, stop = max(each[0] for each in times), min(each[-1] for each in times)
    return sum(start < moment <= stop for each in times for moment in each) / (stop - start)


def correction_speed(client: openai.OpenAI) -> float:
    request = (
        f"Correct the spelling of this paragraph, and repeat all of it:\n\n{TEXT[:600].replace(' the ', ' teh ', 1)}"
    )
    settings = {"max_tokens": 2 * NEW_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
    chunks = client.chat.completions.create(
        model="", messages=[{"role": "user", "content": request}], stream=True, **settings
    )
    (start, _), *_, (stop, last) = ((time.perf_counter(), chunk) for chunk in chunks)
    return (last.usage.completion_tokens - 1) / (stop - start)


def own_figures(client: openai.OpenAI) -> dict[str, float]:
    shared = random_prompt(SHARED_TOKENS)
    first, later = (measure.seconds(arrivals, client, shared + random_prompt(8), 1) for _ in range(2))
    return {
        "prompt": SHARED_TOKENS / first,
        "one client": generation_speed(client, 1),
        f"{CLIENTS} clients": generation_speed(client, CLIENTS),
        "correcting": correction_speed(client),
        "later first token / first": later / first,
    }


def rival_runs(file: str, prompt: int, new: int, clients: str) -> list[dict[str, float]]:
    """llama.cpp's figures for each number of clients, with flash attention on and off."""
    folder, context = Path(os.environ["FXLOWER_LLAMA_CPP"]), max(prompt + 2 * new, 2048)
    options = f"-npp {prompt} -ntg {new} -npl {clients} -c {context} -t {torch.get_num_threads()} --output-format jsonl"
    command = [folder / "bin/llama-batched-bench", "-m", folder / file, *options.split(), "-fa"]
    outputs = (subprocess.run([*command, flash], check=True, capture_output=True).stdout for flash in ("on", "off"))
    return [json.loads(line) for each in outputs for line in each.splitlines() if line.startswith(b"{")]


def rival_figures(file: str) -> dict[str, float]:
    """The better of flash attention on and off."""
    runs = rival_runs(file, PROMPT_TOKENS, NEW_TOKENS, f"1,{CLIENTS}")
    alone, together = (max(row["speed_tg"] for row in runs if row["pl"] == count) for count in (1, CLIENTS))
    prompt = max(row["speed_pp"] for row in rival_runs(file, SHARED_TOKENS, 1, "1"))
    return {"prompt": prompt, "one client": alone, f"{CLIENTS} clients": together}


def time_model(name: str, contender: str, rounds: int) -> list[dict[str, object]]:
    log(f"{name}: serving {contender}")
    precision, turns = contenders.options_of(contender).get("precision", "exact"), {}
    with servers.served(servers.converted_file(MODELS[name], precision)) as (client, _):
        generation_speed(client, CLIENTS)
        for _ in range(rounds):
            turns.setdefault(contender, []).append(own_figures(client))
            time.sleep(measure.SETTLE_SECONDS)
            if "FXLOWER_LLAMA_CPP" in os.environ and (kind := RIVALS.get(precision)):
                turns.setdefault(f"llama.cpp {kind}", []).append(rival_figures(f"{name}-{kind}.gguf"))
    return [
        {"workload": name, "contender": who} | {key: statistics.median(each[key] for each in own) for key in own[0]}
        for who, own in turns.items()
    ]


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    rows = [row for name in workload_names for contender in names for row in time_model(name, contender, rounds)]
    return [
        Table(f"Tokens a second: a prompt of {SHARED_TOKENS}, and {NEW_TOKENS} new ones after {PROMPT_TOKENS}", rows)
    ]
