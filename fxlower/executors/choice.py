"""The executors, by name. Each is imported when first asked for, since ONNX Runtime and LLVM are slow to load."""

from fxlower.executors.numpy import NumpyExecutor
from fxlower.executors.protocol import Executor
from fxlower.host import HOST


def executor_named(name: str) -> Executor:
    if name == "numpy":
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
