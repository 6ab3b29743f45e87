"""Many clients of `fxlower serve`, some of which send bad requests or leave."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai

from benchmarks import servers
from benchmarks.report import Table
from benchmarks.suites.serve import MODELS, random_prompt

CLIENTS, REQUESTS, PARTS, PROMPTS, NEW_TOKENS = 32, 2000, 4, 40, 6


def answer(client: openai.OpenAI, prompt: list[int]) -> str:
    return client.completions.create(model="", prompt=prompt, max_tokens=NEW_TOKENS, temperature=0).choices[0].text


def is_right(client: openai.OpenAI, alone: list[tuple[list[int], str]], number: int) -> tuple[bool, float]:
    """Whether a request got what it should, and its seconds."""
    (prompt, wanted), start = random.choice(alone), time.perf_counter()
    if number % 20 == 0:
        with client.completions.create(model="", prompt=prompt, max_tokens=1000, stream=True) as chunks:
            verdict = bool(next(chunks).choices)
    else:
        try:
            verdict = answer(client, [*prompt, -1] if number % 20 == 1 else prompt) == wanted and number % 20 != 1
        except openai.BadRequestError:
            verdict = number % 20 == 1
    return verdict, time.perf_counter() - start


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    """The file is exact, so that rounding hardly ever changes a greedy answer."""
    table, shared = Table(f"{CLIENTS} clients; a tenth of the requests are bad or abandoned"), random_prompt(20)
    with servers.served(servers.converted_file(MODELS["smollm2"], "exact")) as (client, server):
        prompts = [shared * (at % 2) + random_prompt(random.randint(1, 12)) for at in range(PROMPTS)]
        request = partial(is_right, client, [(each, answer(client, each)) for each in prompts])
        for part in range(1, PARTS + 1):
            with ThreadPoolExecutor(CLIENTS) as pool:
                verdicts, seconds = zip(*pool.map(request, range(REQUESTS // PARTS)), strict=True)
            row = {"requests": part * len(verdicts), "wrong": verdicts.count(False), "slowest, s": max(seconds)}
            table.rows.append(row | {"resident MiB": server.memory_info().rss / 2**20})
    return [table]
