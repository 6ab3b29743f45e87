"""Compares generated programs with eager: `python -m tests.aliasing.sweep FIRST LAST`. Exits with 1 on a difference."""

import collections
import logging
import sys
import warnings

import torch

from fxlower import FallbackWarning
from tests.aliasing.programs import generate, is_well_defined, observe
from tests.support import EXECUTORS, Compiled


def compare(seed, executor, calls):
    """The first difference in words, or None. `calls` counts where each call ran."""
    program = generate(seed)
    torch.compiler.reset()
    compiled = Compiled(
        program.function(), executor, dynamic=program.dynamic, fullgraph=False, fallback=True, may_refuse=True
    )
    for number, call in enumerate(program.calls):
        if not is_well_defined(program, call):
            continue
        want, before = observe(program, program.function(), call), compiled.runs
        try:
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                got = observe(program, compiled, call)
        except Exception as error:
            return f"call {number} raises {type(error).__name__}: {str(error)[:300]}\n{program}"
        calls["compiled" if compiled.runs > before else "in PyTorch"] += 1
        for aspect in (aspect for aspect in want if got[aspect] != want[aspect]):
            return f"call {number} has the {aspect} {got[aspect]!s:.150}, eager {want[aspect]!s:.150}\n{program}"
    return None


def main(first, last):
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    calls, wrong = collections.Counter(), 0
    for seed in range(int(first), int(last)):
        if found := compare(seed, EXECUTORS[seed % len(EXECUTORS)], calls):
            wrong += 1
            print(f"seed {seed}: {found}\n", flush=True)
    print(f"{wrong} of {int(last) - int(first)} programs differ from eager; calls: {dict(calls)}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
