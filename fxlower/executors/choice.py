"""The executors, by name. Each is imported when first asked for, since its libraries are slow to load."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fxlower.host import HOST

if TYPE_CHECKING:
    from fxlower.executors.protocol import Executor


def executor_named(name: str) -> Executor:
    if name == "numpy":
        from fxlower.executors.numpy import NumpyExecutor

        return NumpyExecutor()
    if HOST.picks_native(name):
        from fxlower.executors.native import executor as native

        if native.available():
            HOST.warn_if_untested()
            return native.NativeExecutor()
        if name == "native":
            raise RuntimeError(
                "executor='native' needs x86-64 with AVX2 and FMA, or AArch64 on Linux or macOS, "
                "and leave to run generated code"
            )
    from fxlower.executors.onnx import OnnxExecutor

    return OnnxExecutor()


def cache_target(name: str) -> str | None:
    """All that this executor's code depends on besides a graph, found without loading the compiler.

    None if the disk cache cannot keep its code.
    """
    if not (HOST.picks_native(name) and HOST.may_run_generated_code()):
        return None
    from fxlower.executors.native.loader.linker import describe_target

    HOST.warn_if_untested()
    return describe_target()
