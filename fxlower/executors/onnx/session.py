"""ONNX Runtime sessions that leave the process as they found it."""

import ctypes
import threading
import weakref
from collections.abc import Mapping
from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from fxlower.executors.onnx.emitter import IR_VERSION, OPSET
from fxlower.host import HOST, openmp
from fxlower.ir import Array

UNSOUND_OPTIMIZERS = [
    "DivMulFusion",  # (1 / x) * y becomes y / x, for integers too.
    "FuseReluClip",  # Fails on f64.
    "MatMulScaleFusion",  # Moves a factor past a product, which can then overflow.
    "SkipLayerNormFusion",  # Has 20 times the error when the mean is large.
]
_FATAL_ONLY = 4

_sessions: weakref.WeakSet[ort.InferenceSession] = weakref.WeakSet()


def open_session(model: bytes, weights: Mapping[str, Array], threads: int, is_static: bool) -> ort.InferenceSession:
    """`weights` are the model's external initializers. ONNX Runtime copies them, and repacks the copies."""
    _absorb_denormal_reset()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY  # Every error is raised as well.
    options.enable_mem_pattern = is_static  # A memory plan is kept for every shape ever seen.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Frees the cores for PyTorch's threads.
    values = [_ort_value(array) for array in weights.values()]
    if values:
        options.add_external_initializers(list(weights), values)
    with openmp.unpinned():
        session = ort.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=UNSOUND_OPTIMIZERS, enable_fallback=False
        )
    _sessions.add(session)
    return session


def _ort_value(array: Array) -> ort.OrtValue:
    bits = np.ascontiguousarray(array).view(f"u{array.itemsize}")  # ONNX Runtime does not know numpy's bfloat16.
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(ir.DataType.from_numpy(array.dtype)))


@cache
def _absorb_denormal_reset() -> None:
    """The first session of a process sets the denormal mode of the thread that opens it. Spend a thread on that."""
    value = ir.val("x", ir.DataType.FLOAT, [])
    model = ir.Model(
        ir.Graph([value], [value], nodes=[], name="first", opset_imports={"": OPSET}), ir_version=IR_VERSION
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    # Not from a pool of threads: those refuse work once the main thread has returned.
    thread = threading.Thread(target=ort.InferenceSession, args=(ir.to_proto(model).SerializeToString(), options))
    thread.start()
    thread.join()


def _keep_sessions_forever() -> None:
    """A forked child can run its parent's sessions. Destroying one would wait for threads that the child lacks."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._sess))


HOST.at_fork(after_in_child=_keep_sessions_forever)
