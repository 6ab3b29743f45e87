"""A stream of requests of mixed batch size and length: how often it compiles, and whether a new shape stalls."""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch._dynamo.utils import counters

from benchmarks import contenders, measure, workloads
from benchmarks.report import Table, log

Request = tuple[torch.Tensor, torch.Tensor]

REQUESTS = 16


def mixed_requests(count: int, seed: int) -> list[Request]:
    """Batches of 1 to 16 and lengths of 4 to 160. Every fourth is a single text, which Dynamo compiles apart."""
    draw = random.Random(seed).randint
    return [workloads.tokens(1 if index % 4 == 0 else draw(2, 16), draw(4, 160)) for index in range(count)]


def serve(model: Callable[..., torch.Tensor], requests: list[Request]) -> list[float]:
    return [measure.seconds(model, *request) for request in requests]


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table(f"{REQUESTS} requests of mixed shapes, after as many others")
    for name in workload_names:
        model = workloads.load(name).model
        warm_up, unseen = mixed_requests(REQUESTS, seed=0), mixed_requests(REQUESTS, seed=1)
        rows = []
        for contender in names:
            log(f"{name}: streaming through {contender}")
            # Dynamo remembers which sizes varied, so a later contender would start with an advantage.
            torch.compiler.reset()
            counters.clear()
            runner = contenders.compiled(contender, model)
            serve(runner, warm_up)
            first, again = serve(runner, unseen), serve(runner, unseen)
            # The reset drops earlier contenders, so each takes turns with eager instead.
            turns = {"eager": partial(serve, model, unseen), contender: partial(serve, runner, unseen)}
            median = measure.interleave(turns, min(rounds, 3))
            rows.append(
                {
                    "workload": name,
                    "contender": contender,
                    "compiles": counters["stats"]["unique_graphs"],
                    "ms": 1e3 * median[contender],
                    "x eager": median["eager"] / median[contender],
                    "longest stall ms": 1e3 * max(new - seen for new, seen in zip(first, again, strict=True)),
                    "error": max(measure.relative_error(runner(*request), model(*request)) for request in unseen[:4]),
                }
            )
        table.rows += rows
    return [table]
