"""What differs between operating systems."""

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path

_IMPORTER = os.getpid()


class Host:
    """A system that fxlower knows nothing special of. It cannot run generated code there."""

    def is_forked(self) -> bool:
        """Whether this process is a copy of another, whose threads it lacks."""
        return os.getpid() != _IMPORTER

    def at_fork(self, **handlers: Callable[[], object]) -> None:
        """`os.register_at_fork`, where there are forks."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(**handlers)

    def may_run_generated_code(self) -> bool:
        return False

    def address_of(self, function: str) -> int:
        """Of what generated code imports: a function of the C library, or `yield_thread`."""
        raise NotImplementedError

    def l2_bytes(self) -> int:
        """0 if it is not known."""
        return 0

    def new_pages(self, size: int) -> mmap.mmap:
        """Memory that a forked child does not share."""
        return mmap.mmap(-1, size)

    def is_private(self, status: os.stat_result) -> bool:
        """Whether only this user can have written the file."""
        return False

    def private_file_mappings(self) -> list[range]:
        """The addresses at which files are mapped so that writes stay in this process."""
        return []


class Linux(Host):
    _FORKED_WITHOUT_EXEC = 0x40

    def is_forked(self) -> bool:
        return super().is_forked() or self._was_forked_before_import

    @functools.cached_property
    def _was_forked_before_import(self) -> bool:
        status = Path("/proc/self/stat")
        flags = int(status.read_bytes().rpartition(b")")[2].split()[6]) if status.exists() else 0
        return bool(flags & self._FORKED_WITHOUT_EXEC)

    def may_run_generated_code(self) -> bool:
        """SELinux and systemd's MemoryDenyWriteExecute can forbid it, and LLVM's linker then aborts the process."""
        with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
            address, size = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page))), mmap.PAGESIZE
            return not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_EXEC)

    def address_of(self, function: str) -> int:
        found = ctypes.CDLL(None)["sched_yield" if function == "yield_thread" else function]
        return ctypes.cast(found, ctypes.c_void_p).value or 0

    def l2_bytes(self) -> int:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
        return int(size.read_text().strip().removesuffix("K")) * 1024 if size.exists() else 0  # Sandboxes hide it.

    def new_pages(self, size: int) -> mmap.mmap:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

    def is_private(self, status: os.stat_result) -> bool:
        return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)

    def private_file_mappings(self) -> list[range]:
        rows = (line.split() for line in Path("/proc/self/maps").read_bytes().splitlines())
        spans = (span for span, permissions, _, _, inode, *_ in rows if permissions.endswith(b"p") and inode != b"0")
        return [range(*(int(edge, 16) for edge in span.split(b"-"))) for span in spans]


HOST = Linux() if sys.platform == "linux" else Host()
