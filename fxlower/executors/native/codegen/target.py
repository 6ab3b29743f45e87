"""What the generated code may assume of the processor."""

import functools
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = ("avx512f", "avx512dq", "avx512bw", "avx512vl")
_SMALLEST_L2 = 256 * 1024
MOST_LANES = 16


@dataclass(frozen=True)
class Target:
    cpu: str
    features: tuple[str, ...]
    l2_bytes: int
    absent: tuple[str, ...] = ()
    """Features to switch off, since a hypervisor may hide what the processor's name implies."""

    @functools.cached_property
    def has_avx512(self) -> bool:
        return all(feature in self.features for feature in _AVX512)

    @property
    def has_bf16_dot(self) -> bool:
        return self.has_avx512 and "avx512bf16" in self.features

    @property
    def lanes(self) -> int:
        """Elements in a vector, of any dtype: as many as one register holds of f32."""
        return MOST_LANES if self.has_avx512 else 8

    @property
    def tile_vectors(self) -> int:
        """Width of a matmul tile. With six rows it leaves just enough registers for the operands."""
        return 4 if self.has_avx512 else 2

    def __str__(self) -> str:
        vectors = "AVX-512" if self.has_avx512 else "AVX2"
        return f"{self.cpu}, {vectors}{' with bf16' * self.has_bf16_dot}, {self.l2_bytes // 1024} KiB of L2"


AVX2 = Target("haswell", _AVX2, _SMALLEST_L2)
"""The least that is supported."""


def host_is_supported() -> bool:
    return sys.platform == "linux" and platform.machine() == "x86_64" and set(_AVX2) <= set(host().features)


@functools.cache
def host() -> Target:
    reported = llvm.get_host_cpu_features()
    present = {name for name in reported if reported[name]}
    if not present.issuperset(_AVX512):
        present = {name for name in present if not name.startswith("avx512")}
    return Target(
        llvm.get_host_cpu_name(), tuple(sorted(present)), _l2_bytes(), tuple(sorted(reported.keys() - present))
    )


def _l2_bytes() -> int:
    size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    if not size.exists():  # Sandboxes hide it.
        return _SMALLEST_L2
    return max(int(size.read_text().strip().removesuffix("K")) * 1024, _SMALLEST_L2)
