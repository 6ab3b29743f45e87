"""`python -m fxlower`: what is installed, what this machine offers, and the kernel cache."""

import argparse
import platform
from importlib.metadata import version

from fxlower.executors.choice import executor_named
from fxlower.executors.native import isa
from fxlower.executors.native.compile import cache

_PACKAGES = ("fxlower", "torch", "numpy", "onnxruntime", "onnxscript", "llvmlite")


def main() -> None:
    parser = argparse.ArgumentParser("python -m fxlower", description="Show how fxlower is set up on this machine.")
    parser.add_argument("--clear-cache", action="store_true", help="delete the compiled kernels first")
    if parser.parse_args().clear_cache:
        cache.clear()
    rows = {
        "python": platform.python_version(),
        **{name: version(name) for name in _PACKAGES},
        "cpu": isa.of_host() or platform.machine(),
        "auto executor": executor_named("auto").name,
        "cache": f"{cache.directory()} ({cache.size() / 2**20:.1f} MiB)",
    }
    for name, value in rows.items():
        print(f"{name:<14} {value}")


if __name__ == "__main__":
    main()
