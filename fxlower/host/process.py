"""What this process is, and what it may do."""

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC."""
_IMPORTER = os.getpid()


def is_forked() -> bool:
    """Whether it is a copy of another process, whose threads it lacks. The fork may have come before this import."""
    return os.getpid() != _IMPORTER or _importer_is_forked()


@functools.cache
def _importer_is_forked() -> bool:
    status = Path("/proc/self/stat")
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


def at_fork(**handlers: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


def may_run_generated_code() -> bool:
    """SELinux and systemd's MemoryDenyWriteExecute can forbid it, and LLVM's linker then aborts the process."""
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
        return not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_EXEC)


def private_file_mappings() -> list[range]:
    """The addresses at which files are mapped so that writes stay in this process."""
    lines = Path("/proc/self/maps").read_bytes().splitlines() if sys.platform == "linux" else []
    rows = (line.split() for line in lines)
    spans = (span for span, permissions, _, _, inode, *_ in rows if permissions.endswith(b"p") and inode != b"0")
    return [range(*(int(edge, 16) for edge in span.split(b"-"))) for span in spans]
