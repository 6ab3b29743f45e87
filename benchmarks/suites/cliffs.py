"""Single ops and small blocks beside eager, to find where one line of torch.compile would lose speed."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import contenders, measure, operations
from benchmarks.operations import Case
from benchmarks.report import Table, log

SHORTEST_COUNTED_MS = 0.2
"""Below this, Dynamo's own cost for a call decides."""
CLIFF = 0.9
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def in_each_format(name: str) -> Iterator[tuple[str, Case]]:
    torch.manual_seed(0)
    function, args = case = operations.CASES[name]()
    yield "contiguous", case
    if (last := FORMATS.get(args[0].dim())) and not name.startswith(("attention", "rotary")):
        function = function.to(memory_format=last) if isinstance(function, torch.nn.Module) else function
        images = (x.to(memory_format=last) if x.shape == args[0].shape else x for x in args)
        yield "channels-last", Case(function, tuple(images))


def time_case(case: Case, names: list[str], rounds: int) -> Iterator[dict[str, Any]]:
    eager = partial(case.function, *case.args)
    expected = tree_leaves(eager())[0]
    for contender in names:
        torch.compiler.reset()
        call = partial(contenders.compiled(contender, lambda *args: case.function(*args), fallback=True), *case.args)
        error = measure.relative_error(tree_leaves(call())[0].double(), expected.double())
        # PyTorch's own kernels behind torch.compile, which is what leaving the op to PyTorch could reach at best.
        traced = torch.compile(lambda *args: case.function(*args), backend="eager", dynamic="dynamic" in contender)
        traced(*case.args)
        calls = {"eager": eager, contender: call, "dynamo": partial(traced, *case.args)}
        median = measure.interleave(calls, rounds, brief=True)
        times = {"eager ms": 1e3 * median["eager"], "ms": 1e3 * median[contender]}
        speeds = {"x eager": median["eager"] / median[contender], "Dynamo alone": median["eager"] / median["dynamo"]}
        yield {"contender": contender, **times, **speeds, "error": error}


def summary(rows: list[dict[str, Any]], kind: str) -> dict[str, Any]:
    ratios = [row["x eager"] for row in rows]
    figures = {"geometric mean": statistics.geometric_mean(ratios), "worst": min(ratios)}
    return {"kind": kind, "timings": len(rows), **figures, f"below {CLIFF}": sum(each < CLIFF for each in ratios)}


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    """A workload is a case, or a kind of them."""
    rows = []
    for kind, cases in operations.KINDS.items():
        for name in (name for name in cases if {name, kind} & {*workload_names}):
            log(name)
            for layout, case in in_each_format(name):
                rows += ({"kind": kind, "case": name, "format": layout} | row for row in time_case(case, names, rounds))
    counted = [row for row in rows if row["eager ms"] >= SHORTEST_COUNTED_MS]
    by_kind = {kind: [row for row in counted if row["kind"] == kind] for kind in operations.KINDS}
    by_kind |= {f"all, {name}": [row for row in counted if row["contender"] == name] for name in names} | {
        "all": counted
    }
    return [
        Table("Median latency", rows),
        Table(f"Below {CLIFF} x eager", [row for row in counted if row["x eager"] < CLIFF]),
        Table(
            f"Speed over eager, where that takes {SHORTEST_COUNTED_MS} ms or more",
            [summary(own, kind) for kind, own in by_kind.items() if own],
        ),
    ]
