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
    if (features := HOST.processor_features()) is not None:
        return Processor("generic", features, ())
    reported = llvm.get_host_cpu_features()
    present, absent = (tuple(sorted(name for name in reported if reported[name] == each)) for each in (True, False))
    return Processor(llvm.get_host_cpu_name(), present, absent)
