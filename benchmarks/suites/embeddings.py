"""MiniLM on requests of texts with mixed lengths: batched without padding, beside padded batches."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks import contenders, measure, peers, servers, workloads
from benchmarks.report import Table
from fxlower import tasks

TEXTS, REQUESTS = 16, 8
MEDIAN_TOKENS, MOST_TOKENS = 30, 256


def padded(runner: peers.Runner, texts: list[list[int]]) -> None:
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
    runner(tokens, (tokens > 0).long())


def each_of(function: Callable[[list[list[int]]], object], requests: list[list[list[int]]]) -> None:
    for texts in requests:
        function(texts)


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    file, workload = servers.converted_file(workloads.MINILM, "exact"), workloads.load("minilm-3x37")
    embedder, random = tasks.load(file, threads=torch.get_num_threads()), np.random.default_rng(0)
    mixed = random.lognormal(np.log(MEDIAN_TOKENS), 1, (REQUESTS, TEXTS)).clip(2, MOST_TOKENS).astype(int)
    table = Table(f"Milliseconds for a request of {TEXTS} texts")
    with servers.served(file) as (client, _), torch.no_grad():
        functions = {
            "fxlower.tasks": lambda texts: embedder.run([(each, [0] * len(each)) for each in texts]),
            "fxlower serve": lambda texts: client.embeddings.create(model="", input=texts),
        }
        for name in names:
            functions[f"{name}, padded"] = partial(padded, contenders.for_any_length(name, "minilm", workload))
        for kind, lengths in {
            "log-normal": mixed,
            "equal": np.full_like(mixed, round(statistics.fmean(mixed.flat))),
        }.items():
            requests = [[random.integers(1000, 20_000, each).tolist() for each in row] for row in lengths]
            calls = {name: partial(each_of, function, requests) for name, function in functions.items()}
            measure.interleave(calls, 1)
            times = measure.interleave(calls, rounds)
            table.rows += (
                {"lengths": kind, "contender": name, "ms": 1e3 * each / REQUESTS} for name, each in times.items()
            )
    return [table]
