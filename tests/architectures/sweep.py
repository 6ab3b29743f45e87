"""Compares each of transformers' architectures, shrunk, with eager: `python -m tests.architectures.sweep --help`."""

import argparse
import collections
import logging
import multiprocessing
import re
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from torch._dynamo.utils import counters

import fxlower
from fxlower import tasks
from fxlower.tasks.conversion import ConversionError, converting, decoders
from tests.architectures.shrunk import TASKS, byte_tokenizer, inputs_of, model_of

TOLERANCE = 1e-3
STEPS = 40
MOST_SECONDS = 240


class NotCounted(Exception):
    """Eager cannot run it at this size, or torch cannot export it."""


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        return self.model(**inputs).logits


def unless_not_counted(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise NotCounted(f"{error!r:.100}") from error


def is_right(run, calls, wanted):
    return all((run(call) - x).abs().max() <= TOLERANCE * x.abs().max() for call, x in zip(calls, wanted, strict=True))


def graph_breaks(run, calls):
    torch.compiler.reset()
    counters.clear()
    for call in calls:
        run(call)
    return counters["graph_break"].total()


def compiled(model, calls, wanted, folder):
    run = fxlower.compile(Logits(model))
    breaks = graph_breaks(run, calls)
    if not is_right(run, calls, wanted):
        return "wrong", ""
    stats = fxlower.stats(run)
    if stats.fallbacks:
        return "fallback", " ".join(stats.fallbacks)
    alone = breaks and graph_breaks(torch.compile(Logits(model), backend="eager", dynamic=True), calls)
    return ("whole", "") if stats.graphs and breaks <= alone else ("broken", f"{breaks} breaks, and Dynamo's {alone}")


def saved(model, calls, wanted, folder):
    def axes(x, other):
        return {at: torch.export.Dim.DYNAMIC for at in range(x.dim()) if x.shape[at] != other.shape[at]}

    sizes = {name: axes(x, calls[1][name]) if torch.is_tensor(x) else None for name, x in calls[0].items()}
    graph = unless_not_counted(torch.export.export, Logits(model), (calls[0],), dynamic_shapes=[sizes])
    unless_not_counted(graph.module(), calls[1])
    try:
        fxlower.lower(graph).save(folder / "model.fxl")
    except ValueError as error:
        if "cannot save the program" not in str(error):
            raise
        return "fallback", str(error)
    return "whole" if is_right(fxlower.load(folder / "model.fxl").run, calls, wanted) else "wrong", ""


def converted(model, calls, wanted, folder):
    """Each of its greedy tokens must be transformers' best after the ones before, to within rounding."""
    try:
        with converting.reasons_for_failure():
            recipe = decoders.decoder_recipe(model, byte_tokenizer(), "shrunk", torch.float32)
            converting.written(recipe, folder / "model.fxl", "exact", int8_cache=False, say=lambda step: None)
    except ConversionError as error:
        return "refused", str(error)
    prompt = calls[0]["input_ids"][0].tolist()
    pieces = tasks.load(folder / "model.fxl").generate(prompt, temperature=0, max_tokens=STEPS, ignore_eos=True)
    tokens = torch.tensor(prompt + [token.id for piece in pieces for token in piece.tokens])
    logits = model(tokens[None, :-1], use_cache=False).logits[0, -STEPS:]
    shortfall = logits.amax(1) - logits.gather(1, tokens[-STEPS:, None])[:, 0]
    return "whole" if shortfall.max() <= 1e-4 * logits.std() else "wrong", ""


ENTRIES = {each.__name__: each for each in (compiled, saved, converted)}


@torch.no_grad()
def outcome(task, name, entry):
    """A verdict, and its details."""
    torch.manual_seed(0)
    try:
        model = unless_not_counted(model_of, task, name)
        calls = inputs_of(task, model)
        wanted = [unless_not_counted(Logits(model), call) for call in calls]
        if not all(each.isfinite().all() for each in wanted):
            raise NotCounted("eager's result is not finite")
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            return ENTRIES[entry](model, calls, wanted, Path(folder))
    except NotCounted as reason:
        return "not counted", str(reason)
    except Exception as error:
        return "error", repr(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry", choices=ENTRIES, help="`converted` is for causal models")
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--only", default="", help="a pattern of names")
    parser.add_argument("--every", type=int, default=1, help="take one of so many")
    parser.add_argument("--start", type=int, default=0)
    arguments, counts = parser.parse_args(), collections.Counter()
    transformers.logging.set_verbosity_error()
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    names = [(task, name) for task in arguments.tasks for name in TASKS[task][1] if re.search(arguments.only, name)]
    for task, name in names[arguments.start :: arguments.every]:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            try:
                verdict, details = pool.apply_async(outcome, (task, name, arguments.entry)).get(MOST_SECONDS)
            except multiprocessing.TimeoutError:
                verdict, details = "error", f"no answer in {MOST_SECONDS} s"
        counts[verdict] += 1
        print(f"{task} {name}: {verdict} {' '.join(details.split()):.300}", flush=True)
    print(dict(counts))
    return bool(counts["wrong"] or counts["error"])


if __name__ == "__main__":
    raise SystemExit(main())
