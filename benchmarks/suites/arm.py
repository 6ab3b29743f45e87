"""An estimate for each ARM microkernel: llvm-mca's model of its inner loop, against the core's multiply-add peak."""

import itertools
import re
import shutil
import subprocess
from functools import partial

from benchmarks.report import Table
from fxlower.executors.native.compile.llvm import Compiler
from fxlower.executors.native.compile.objects import target_of
from fxlower.executors.native.micro import arm
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.gemm import Tile
from fxlower.executors.native.micro.operands import Unit

CORES = {"neoverse-n1": {"neon", "dotprod"}, "neoverse-v2": {"neon", "dotprod", "i8mm", "bf16"}}
MULTIPLY_ADD = re.compile(r"\s(fmla|sdot|bfdot|smmla|bfmmla|smull2?|smlal2?)\s")
ITERATIONS = 100


def tiles(micro: Microkernel) -> dict[str, Tile]:
    """The full tile, on weights in place and on packed ones."""
    tile = partial(Tile, micro, Unit.DEPTH, height=micro.rows, width=micro.vectors)
    return {"in place": tile(in_strips=False), "packed": tile(in_strips=True, in_pairs=bool(micro.multiply_pairs))}


def inner_loop(tile: Tile) -> list[str]:
    """The basic block with the most multiply-adds."""
    isa = tile.micro.least_isa
    blocks = re.split(r"^\.LBB\w+:.*$", Compiler(target_of(isa)).assembly(tile.build(isa).module()), flags=re.MULTILINE)
    block = max(blocks, key=lambda each: len(MULTIPLY_ADD.findall(each)))
    lines = [line for line in block.splitlines() if line.strip() and not line.strip().startswith(("//", "."))]
    return list(itertools.takewhile(lambda line: not re.match(r"\s(b\.?\w{0,2}|cbn?z)\s", line), lines))


def cycles(lines: list[str], core: str) -> int:
    tool = shutil.which("llvm-mca-19") or "llvm-mca"
    command = [tool, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1])


def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table("Percent of the speed of the loop's multiply-adds alone, by llvm-mca 19 or later. Nothing is timed.")
    for micro in arm.MICROKERNELS:
        for name, tile in tiles(micro).items():
            loop = inner_loop(tile)
            row = {"microkernel": micro.name, "weights": name, "spills": sum("[sp" in line for line in loop)}
            for core in (core for core, features in CORES.items() if features.issuperset(micro.features)):
                row[core] = 100 * cycles(list(filter(MULTIPLY_ADD.search, loop)), core) / cycles(loop, core)
            table.rows.append(row)
    return [table]
