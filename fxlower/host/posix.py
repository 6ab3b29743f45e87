"""Linux and macOS."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import stat
from pathlib import Path
from typing import Any

from fxlower.host.system import Host

_PROCESSORS = Path("/sys/devices/system/cpu")
_OWN_GROUPS, _CONTROL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Posix(Host):
    def may_run_generated_code(self) -> bool:
        """SELinux and systemd's MemoryDenyWriteExecute can forbid it, and LLVM's linker then aborts the process."""
        with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
            address, size = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page))), mmap.PAGESIZE
            return not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC)

    def _function(self, name: str) -> Any:
        return ctypes.CDLL(None)["sched_yield" if name == "yield_thread" else name]

    def new_pages(self, size: int, *, are_huge: bool = False) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def release_pages(self, mapping: mmap.mmap) -> None:
        mapping.madvise(mmap.MADV_DONTNEED)

    def is_private(self, path: Path, status: os.stat_result) -> bool:
        return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class Linux(Posix):
    triple = "{}-unknown-linux-gnu"
    tested_architectures = ("x86_64", "aarch64")
    _FORKED_WITHOUT_EXEC = 0x40

    def is_forked(self) -> bool:
        return super().is_forked() or self._was_forked_before_import

    @functools.cached_property
    def _was_forked_before_import(self) -> bool:
        status = Path("/proc/self/stat")
        flags = int(status.read_bytes().rpartition(b")")[2].split()[6]) if status.exists() else 0
        return bool(flags & self._FORKED_WITHOUT_EXEC)

    def arm_features(self) -> list[str]:
        read = ctypes.CDLL(None).getauxval
        read.restype = ctypes.c_ulong
        first, second = 16, 26  # AT_HWCAP and AT_HWCAP2.
        bits = {"lse": (first, 8), "dotprod": (first, 20), "i8mm": (second, 13), "bf16": (second, 14)}
        return [name for name, (word, bit) in bits.items() if read(ctypes.c_ulong(word)) >> bit & 1]

    def usable_cores(self) -> int:
        siblings = (_PROCESSORS / f"cpu{number}/topology/thread_siblings_list" for number in os.sched_getaffinity(0))
        return len({each.read_text() if each.exists() else each for each in siblings})

    def cpu_quota(self) -> float:
        """The least of its control group's and the enclosing groups', in either version of those."""
        quotas, lines = [math.inf], _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
        for _, controllers, path in (line.split(":", 2) for line in lines):
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            own = Path(path.lstrip("/"))
            for group in (_CONTROL_GROUPS / controllers / each for each in (own, *own.parents)):
                if (group / names[0]).exists():
                    quota, period = " ".join((group / name).read_text() for name in names).split()
                    quotas.append(int(quota) / int(period) if quota.isdecimal() else math.inf)
        return min(quotas)

    def l2_bytes(self) -> int:
        size = _PROCESSORS / "cpu0/cache/index2/size"
        return int(size.read_text().strip().removesuffix("K")) * 1024 if size.exists() else 0  # Sandboxes hide it.

    def new_pages(self, size: int, *, are_huge: bool = False) -> mmap.mmap:
        pages = super().new_pages(size)
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE if are_huge else mmap.MADV_NOHUGEPAGE)
        return pages

    def trim_heap(self) -> None:
        if hasattr(library := ctypes.CDLL(None), "malloc_trim"):  # Only glibc has it, or needs it.
            library.malloc_trim(ctypes.c_size_t(0))


class MacOS(Posix):
    triple = "{}-apple-macosx11.0"

    def arm_features(self) -> list[str]:
        names = {"lse": "LSE", "dotprod": "DotProd", "i8mm": "I8MM", "bf16": "BF16"}
        return [name for name, own in names.items() if self._setting(f"hw.optional.arm.FEAT_{own}")]

    def usable_cores(self) -> int:
        return self._setting("hw.perflevel0.physicalcpu") or self._setting("hw.physicalcpu")

    def l2_bytes(self) -> int:
        """Several cores share one on Apple's processors."""
        sharers = self._setting("hw.perflevel0.cpusperl2")
        return self._setting("hw.perflevel0.l2cachesize") // sharers if sharers else self._setting("hw.l2cachesize")

    def _setting(self, name: str) -> int:
        """0 for one that the system lacks."""
        value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
        ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
        return value.value
