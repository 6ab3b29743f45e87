"""What the ARM tests call in the emulated process, which has no PyTorch."""

import fxlower
from fxlower.executors.native.micro.table import MICROKERNELS
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.steps import LoadedPlan, Surroundings
from tests.executors.native import test_microkernels as checks
from tests.executors.native.harness import fenced, runs_here


def check_microkernel(name):
    """Whether it ran. Where it cannot, it is only compiled, into the cache that both processes use."""
    (micro,) = (each for each in MICROKERNELS if each.name == name)
    for unit in checks.UNITS:
        checks.test_a_block(micro, unit)
    for kind in checks.FEW_COLUMNS:
        checks.test_a_few_columns(micro, kind)
    for storage in checks.storages(micro):
        checks.test_strips(storage)
    return runs_here(micro.least_isa)


def run_plan(plan, arrays, sizes):
    return LoadedPlan(plan, Surroundings(Arrays(3), ()))(list(map(fenced, arrays)), sizes)


def run_file(path, calls):
    program = fxlower.load(path, threads=2)
    return [program.run(*each) for each in calls]
