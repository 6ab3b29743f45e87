"""What this machine's processor is."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from fxlower.host import HOST


class Processor(NamedTuple):
    name: str
    features: tuple[str, ...]
    absent: tuple[str, ...]


@functools.cache
def of_host() -> Processor:
    if HOST.architecture != "x86_64":  # LLVM would take features from a name, although the system may hide them.
        return Processor("generic", ("neon", *HOST.arm_features()) if HOST.architecture == "aarch64" else (), ())
    reported = llvm.get_host_cpu_features()
    present, absent = (tuple(sorted(name for name in reported if reported[name] == each)) for each in (True, False))
    return Processor(llvm.get_host_cpu_name(), present, absent)
