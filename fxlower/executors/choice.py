"""The executors, by name. Each is imported when first asked for, since ONNX Runtime and LLVM are slow to load."""

from fxlower.executors.numpy import NumpyExecutor
from fxlower.executors.protocol import Executor


def executor_named(name: str) -> Executor:
    if name == "numpy":
        return NumpyExecutor()
    if name != "onnx":
        from fxlower.executors.native import executor as native

        if native.available():
            return native.NativeExecutor()
        if name == "native":
            raise RuntimeError("executor='native' needs x86-64 Linux, AVX2 with FMA, and leave to run generated code")
    from fxlower.executors.onnx import OnnxExecutor

    return OnnxExecutor()
