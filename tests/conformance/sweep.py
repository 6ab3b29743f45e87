"""The full conformance sweep: `python -m tests.conformance.sweep`. Exits with 1 if any sample is wrong."""

import argparse
import dataclasses
import gc
import json
import logging
import multiprocessing.connection
import os
import re
import resource
import sys
from pathlib import Path

import torch
from rich.progress import track

from tests.conformance.harness import DTYPES, Mode, Outcome, entries, run_entry
from tests.conformance.known_fallbacks import surprise
from tests.support import EXECUTORS

_MOST_CPU_SECONDS = 900
_JOBS_PER_WORKER = 60
"""LLVM keeps a little of each kernel for ever, so no worker lives long."""


def _parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", default="", help="a regular expression that their names must match")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--modes", nargs="+", type=Mode, choices=list(Mode), default=[Mode.FORWARD])
    parser.add_argument("--executors", nargs="+", choices=EXECUTORS, default=EXECUTORS)
    parser.add_argument("--limit", type=int, help="at most this many samples of each entry and dtype")
    parser.add_argument("--seed", type=int, default=0, help="chooses those samples")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes; by default one for each core")
    parser.add_argument("--log", type=Path, help="keeps outcomes; a second run repeats only what failed")
    return parser.parse_args()


def _work(jobs, options, pipe):
    for name, dtype, mode in jobs:
        used = resource.getrusage(resource.RUSAGE_SELF)
        resource.setrlimit(resource.RLIMIT_CPU, (int(used.ru_utime + used.ru_stime) + _MOST_CPU_SECONDS, -1))
        pipe.send(run_entry(name, dtype, mode, options.executors, options.limit, options.seed))


def _isolated(jobs, options):
    """Yields each job with its outcome, from forked workers. One that a job kills is replaced."""
    waiting = [jobs[start : start + _JOBS_PER_WORKER] for start in range(0, len(jobs), _JOBS_PER_WORKER)]
    running = {}
    while waiting or running:
        while waiting and len(running) < options.workers:
            (receiver, sender), batch = multiprocessing.Pipe(duplex=False), waiting.pop(0)
            worker = multiprocessing.get_context("fork").Process(target=_work, args=(batch, options, sender))
            worker.daemon = True
            worker.start()
            sender.close()
            running[receiver] = worker, batch
        for receiver in multiprocessing.connection.wait(running):
            worker, batch = running[receiver]
            job = batch.pop(0)
            try:
                yield job, receiver.recv()
            except EOFError:
                worker.join()
                yield job, Outcome(faults=[f"the process died with code {worker.exitcode}"])
                waiting += [batch] * bool(batch)
                batch = []
            if not batch:
                del running[receiver]


def _summarise(outcomes):
    for key in dict.fromkeys(job[1:] for job in outcomes):
        found = [outcome for job, outcome in outcomes.items() if job[1:] == key]
        traced = [outcome for outcome in found if outcome.samples]
        print(
            f"{' '.join(key)}: {len(traced)} entries traced, {sum(not each.fallbacks for each in traced)} with no"
            f" fallback; {sum(each.samples for each in found)} samples, {sum(each.excused for each in found)}"
            f" excused, {sum(len(each.faults) for each in found)} faults"
        )


def main():
    options = _parse()
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)  # Fake tensors log each bad input that they refuse.
    names = [name for name in entries() if re.search(options.entries, name)]
    jobs = [(name, dtype, mode) for mode in options.modes for dtype in options.dtypes for name in names]
    lines = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    outcomes = {tuple(job): Outcome(**outcome) for job, outcome in map(json.loads, lines)}
    pending = [job for job in jobs if job not in outcomes or outcomes[job].faults]
    run_entry("add", "float32", Mode.FORWARD, options.executors, limit=1)  # Workers inherit what this imports.
    gc.freeze()
    for job, outcome in track(_isolated(pending, options), "OpInfo", len(pending)):
        outcomes[job] = outcome
        is_complete = job[1:] == ("float32", Mode.FORWARD) and not options.limit
        if is_complete and (outcome.samples or outcome.untraceable) and (found := surprise(job[0], outcome)):
            outcome.faults.append(f"known_fallbacks.py is out of date: {found}")
        if outcome.faults:
            print(*job, f"({len(outcome.faults)} faults)", outcome.faults[0], flush=True)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps([job, dataclasses.asdict(outcome)]), file=log)
    _summarise({job: outcomes[job] for job in jobs})
    return any(outcomes[job].faults for job in jobs)


if __name__ == "__main__":
    sys.exit(main())
