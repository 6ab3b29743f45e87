"""Windows."""

import ctypes
import os
from pathlib import Path
from typing import Any

from fxlower.host.system import Host

_DYNAMIC_CODE_POLICY = 2


class Windows(Host):
    triple = "{}-pc-windows-msvc-elf"
    """Windows' calling convention and stack probes, in the objects that LLVM's linker handles best."""
    has_jit_link = False

    def may_run_generated_code(self) -> bool:
        """Arbitrary Code Guard can forbid it."""
        policy, this_process, size = ctypes.c_uint32(), ctypes.c_void_p(-1), ctypes.c_size_t(4)
        ctypes.CDLL("kernel32").GetProcessMitigationPolicy(
            this_process, _DYNAMIC_CODE_POLICY, ctypes.byref(policy), size
        )
        return self.architecture == "x86_64" and not policy.value & 1

    def _function(self, name: str) -> Any:
        return ctypes.CDLL("kernel32").SwitchToThread if name == "yield_thread" else ctypes.CDLL("ucrtbase")[name]

    def is_private(self, path: Path, status: os.stat_result) -> bool:
        """A file's status says nothing of who may write it, but a user's profile is closed to others."""
        return path.resolve().is_relative_to(Path.home().resolve())
