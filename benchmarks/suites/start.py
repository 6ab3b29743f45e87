"""From the start of a process to its first answer, from a file: fxlower's own, or ONNX for ONNX Runtime."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fxlower
from benchmarks import contenders, peers, workloads
from benchmarks.report import Table, log

SCRIPT = """
import sys
import numpy as np
path, threads, *inputs = sys.argv[1:]
threads, inputs = int(threads), list(map(np.load, inputs))
{answer}
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), flush=True)
"""
ANSWERS = {
    "fxlower": "import fxlower; fxlower.load(path, threads=threads).run(*inputs)",
    "onnxruntime": """import onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = threads
session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
session.run(None, dict(zip((each.name for each in session.get_inputs()), inputs)))""",
}


def first_answer(contender: str, file: Path, inputs: list[Path], cache: Path) -> tuple[float, float]:
    """Seconds, and the peak of resident memory in MiB, which counts mapped files."""
    script = SCRIPT.format(answer=ANSWERS[contender.split("+")[0]])
    command = [sys.executable, "-c", script, file, str(torch.get_num_threads()), *inputs]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"FXLOWER_CACHE_DIR": str(cache)}) as child:
        peak_kib = int(child.stdout.readline())
        return time.perf_counter() - start, peak_kib / 1024


def time_workload(name: str, names: list[str], rounds: int, folder: Path) -> list[dict[str, object]]:
    workload = workloads.load(name)
    inputs = [folder / f"{at}.npy" for at in range(len(workload.args))]
    for path, x in zip(inputs, workload.args, strict=True):
        np.save(path, x.numpy())
    files = {}
    for contender in names:
        log(f"{name}: saving for {contender}")
        if contender == "onnxruntime":
            files[contender, ""] = peers.exported_file(name, workload)
            continue
        program = fxlower.lower(torch.export.export(workload.model, workload.args), **contenders.options_of(contender))
        program.save(folder / contender)
        files[contender, "empty"] = files[contender, "warm"] = folder / contender
    turns = [
        {key: first_answer(key[0], file, inputs, folder / f"{key[0]}{turn}") for key, file in files.items()}
        for turn in range(rounds)
    ]
    medians = {key: list(map(statistics.median, zip(*(turn[key] for turn in turns), strict=True))) for key in files}
    return [
        {"workload": name, "contender": contender, "cache": cache, "s": seconds, "peak MiB": peak}
        for (contender, cache), (seconds, peak) in medians.items()
    ]


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("Median time from the start of a process to its first answer. The file is in the page cache.")
    for name in workload_names:
        with tempfile.TemporaryDirectory() as folder:
            table.rows += time_workload(name, names, rounds, Path(folder))
    return [table]
