"""Compares generated networks with eager through each entry: `python -m tests.networks.sweep FIRST LAST`."""

import collections
import faulthandler
import gc
import logging
import re
import sys
import warnings

import torch

from fxlower.runtime.errors import ShapeError
from tests.entries import ENTRIES, through
from tests.networks.generator import generate
from tests.support import EXECUTORS

TOLERANCES = {"exact": 1e-4, "bfloat16": 0.03, "int8": 0.1, "int4": 0.5}
"""Of the root mean square of the error, relative to that of eager's result or to 0.1."""


def outcome(function, x):
    try:
        return function(x)
    except (RuntimeError, IndexError, ValueError) as error:
        return error


def difference(got, want, precision):
    if isinstance(got, Exception) or isinstance(want, Exception):
        return (
            None if isinstance(got, Exception) and isinstance(want, Exception) else f"{got!r:.400}, eager {want!r:.200}"
        )
    if got.shape != want.shape:
        return f"the shape {got.shape}, eager {want.shape}"
    if not got.isnan().equal(want.isnan()):
        return "NaN in other places than eager"
    error, size = (
        (got - want).nan_to_num().square().mean().sqrt(),
        want.nan_to_num().square().mean().sqrt().clamp(min=0.1),
    )
    return f"an error of {error / size:.2g}" if want.numel() and not error <= TOLERANCES[precision] * size else None


def is_not_exported(x, error):
    """`torch.export` may have pinned a size, and takes for granted that none is 0."""
    return isinstance(error, ShapeError) and (0 in x.shape or re.search("^input .* must be|traced", str(error)))


@torch.no_grad()
def compare(seed, entry, calls):
    """The first difference in words, or None. `calls` counts how the calls ended."""
    network, executor = generate(seed), EXECUTORS[-1] if seed % 4 else EXECUTORS[seed // 4 % 2]
    torch.compiler.reset()
    function = through(
        entry, network.model, network.calls[0], dynamic=network.dynamic, executor=executor, **network.options
    )
    for x in network.calls:
        got, want = outcome(function, x), outcome(network.model, x)
        if entry == "saved" and x is not network.calls[0] and is_not_exported(x, got):
            calls["outside what was exported"] += 1
        elif found := difference(got, want, network.options.get("precision", "exact")):
            return f"on {list(x.shape)} it gives {found}\n{network.model}\n{executor}, {network.options}"
        else:
            calls["refused, as by eager" if isinstance(want, Exception) else "answered"] += 1
    return None


def main(first, last, *entries):
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    gc.freeze()  # Or each full collection would walk all of torch.
    calls, wrong = collections.Counter(), 0
    for seed in range(int(first), int(last)):
        for entry in entries or ENTRIES:
            faulthandler.dump_traceback_later(300, exit=True)  # A hang is a difference too.
            try:
                found = compare(seed, entry, calls)
            except Exception as error:
                found = f"it raises {error!r:.400}"
            if found:
                wrong += 1
                print(f"seed {seed} through {entry}: {found}\n", flush=True)
    print(f"{wrong} differences from eager in {int(last) - int(first)} networks; calls: {dict(calls)}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
