"""The executor that translates the core graph to ONNX and runs it on ONNX Runtime."""

import os

# ONNX Runtime's official builds upload telemetry unless this is set when they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from fxlower.executors.onnx.executor import OnnxExecutor

__all__ = ["OnnxExecutor"]
