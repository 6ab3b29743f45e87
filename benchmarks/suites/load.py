"""A converted decoder: the time from `load` to its first token, and the memory of two processes that hold it."""

import contextlib
import statistics
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks import contenders, servers
from benchmarks.report import Table
from benchmarks.suites.serve import MODELS

SCRIPT = """
import sys, time
from fxlower import tasks
start = time.perf_counter()
generator = tasks.load(sys.argv[1])
generator.generate("Once upon a time", max_tokens=1).text()
print(time.perf_counter() - start, flush=True)
input()
"""


def two_processes(file: Path) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            command = [sys.executable, "-c", SCRIPT, file]
            child = stack.enter_context(psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(child.communicate, b"\n")
            seconds = float(child.stdout.readline())
        memory = child.memory_full_info()
    return {
        "first token, s": seconds,
        "resident / file": memory.rss / file.stat().st_size,
        "own MiB": memory.uss / 2**20,
    }


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("The second of two processes, with a warm cache")
    for name in workload_names:
        for contender in names:
            file = servers.converted_file(MODELS[name], contenders.options_of(contender).get("precision", "exact"))
            turns = [two_processes(file) for _ in range(rounds)]
            row = {"workload": name, "contender": contender, "file MiB": file.stat().st_size / 2**20}
            table.rows.append(row | {key: statistics.median(each[key] for each in turns) for key in turns[0]})
    return [table]
