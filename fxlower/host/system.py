"""What differs between operating systems."""

import ctypes
import math
import mmap
import os
import platform
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

_IMPORTER = os.getpid()
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


class Host:
    """A system that fxlower knows nothing special of. It cannot run generated code there."""

    triple: ClassVar[str] = "{}"
    """LLVM's name for it, around an architecture. That decides the calling convention and the form of objects."""
    has_jit_link: ClassVar[bool] = True
    """LLVM's other linker may map an object's code and constants over 2 GiB apart, so addresses then need 64 bits."""
    tested_architectures: ClassVar[tuple[str, ...]] = ()
    """The architectures on which generated code's results have been checked on this system."""

    @property
    def architecture(self) -> str:
        machine = platform.machine().lower()
        return _ARCHITECTURES.get(machine, machine)

    @property
    def is_tested(self) -> bool:
        return self.architecture in self.tested_architectures

    def picks_native(self, executor: str) -> bool:
        """Whether that option means the native executor here, provided that it can run."""
        return executor == "native" or (executor == "auto" and self.is_tested)

    def warn_if_untested(self) -> None:
        if not self.is_tested:
            place = f"{platform.system()} on {self.architecture}"
            warnings.warn(
                f"the native executor is untested on {place}: run python -m fxlower --self-test", stacklevel=1
            )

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
        """The address of what generated code imports: a function of the C library, or `yield_thread`."""
        return ctypes.cast(self._function(function), ctypes.c_void_p).value or 0

    def _function(self, name: str) -> Any:
        raise NotImplementedError

    def processor_features(self) -> tuple[str, ...] | None:
        """The processor's features, or None where LLVM reads them.

        On ARM it would take them from the core's name, yet a system may hide some.
        """
        if self.architecture == "aarch64":
            return "neon", *self.arm_features()
        return None if self.architecture == "x86_64" else ()

    def arm_features(self) -> list[str]:
        """LLVM's names for the optional ones that the processor is known to have."""
        return []

    def usable_cores(self) -> int:
        """Counts the cores that this thread may run on.

        Where the system tells, a core's hardware threads count as one.
        """
        return os.cpu_count() or 1

    def cpu_quota(self) -> float:
        """How many processors' time this process may take, as a container limits it."""
        return math.inf

    def l2_bytes(self) -> int:
        """0 if it is not known."""
        return 0

    def new_pages(self, size: int, *, are_huge: bool = False) -> mmap.mmap:
        """Zeros that a forked child does not share. Huge pages are quicker to stream, but are committed whole."""
        return mmap.mmap(-1, size)

    def release_pages(self, mapping: mmap.mmap) -> None:
        """A mapped file stops counting as this process's memory, until it is read again."""

    def trim_heap(self) -> None:
        """Gives freed memory back to the system, where the allocator would keep it."""

    def is_private(self, path: Path, status: os.stat_result) -> bool:
        """Whether only this user can have written the file."""
        return False
