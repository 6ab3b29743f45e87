"""The instruction sets, and which of them this processor has."""

import functools
import platform

import llvmlite.binding as llvm

from fxlower.executors.native.codegen.isa import SMALLEST_L2, Isa
from fxlower.executors.native.isa.x86 import Avx2, Avx512
from fxlower.host import HOST

KINDS: tuple[type[Isa], ...] = (Avx512, Avx2)
"""The best first."""


@functools.cache
def of_host() -> Isa | None:
    reported = llvm.get_host_cpu_features()
    present = {name for name in reported if reported[name]}
    for kind in KINDS:
        if kind.architecture == platform.machine() and present.issuperset(kind.required):
            features, absent = tuple(sorted(present)), tuple(sorted(reported.keys() - present))
            return kind(llvm.get_host_cpu_name(), features, max(HOST.l2_bytes(), SMALLEST_L2), absent)
    return None
