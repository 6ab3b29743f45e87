"""The instruction sets, and which of them this processor has."""

import functools

from fxlower.executors.native.codegen.isa import SMALLEST_L2, Isa
from fxlower.executors.native.isa.arm import Neon
from fxlower.executors.native.isa.x86 import Avx2, Avx512
from fxlower.executors.native.loader import processor
from fxlower.host import HOST

KINDS: tuple[type[Isa], ...] = (Avx512, Avx2, Neon)
"""The best first."""


@functools.cache
def of_host() -> Isa | None:
    name, features, absent = processor.of_host()
    for kind in KINDS:
        if kind.architecture == HOST.architecture and set(features).issuperset(kind.required):
            return kind(name, features, max(HOST.l2_bytes(), SMALLEST_L2), absent)
    return None
