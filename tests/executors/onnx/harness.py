"""Runs hand-built core graphs on the onnx executor, beside the numpy executor that defines them."""

import numpy as np
import onnx

from fxlower.executors import NumpyExecutor
from fxlower.executors.onnx import OnnxExecutor
from fxlower.ir import Builder, DType, TensorType
from fxlower.ops import Composite, Tensor

INF, NAN = np.inf, np.nan


def f32(values):
    return np.array(values, np.float32)


def random(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


class ExpandingBuilder(Builder):
    def add(self, op, *inputs):
        if isinstance(op, Composite):
            return op.expand(*(Tensor(self, value) for value in inputs)).value.node
        return super().add(op, *inputs)


def trace(function, arrays, symbolic=False, builder=None):
    """The graph of `function`, and its sizes. If `symbolic`, each distinct size but 1 is a symbol that may be 0."""
    builder, sizes = builder or Builder(), {}

    def dim(size):
        if not symbolic or size == 1:
            return size
        sizes[f"n{size}"] = size
        return builder.sizes.declare(f"n{size}")

    types = [TensorType(DType.of(array), tuple(map(dim, array.shape))) for array in arrays]
    results = function(*(Tensor(builder, builder.input(type)) for type in types))
    return builder.finish(each.value for each in (results if isinstance(results, tuple) else (results,))), sizes


def call(executable, graph, sizes, arrays, threads=1):
    arrays = [np.array(array, order="C") for array in arrays]
    results = [np.full(value.type.concrete(sizes).shape, 7, value.type.dtype.numpy) for value in graph.outputs]
    inputs, outputs = ([array.ctypes.data if array.size else 0 for array in side] for side in (arrays, results))
    executable(sizes, inputs, outputs, threads)
    return results


def run(function, *arrays, symbolic=False, threads=1):
    graph, sizes = trace(function, arrays, symbolic)
    assert all(map(OnnxExecutor().supports, graph.nodes))
    return call(OnnxExecutor().compile(graph, None), graph, sizes, arrays, threads)


def define(function, *arrays):
    graph, sizes = trace(function, arrays, builder=ExpandingBuilder())
    return call(NumpyExecutor().compile(graph, None), graph, sizes, arrays)


def agrees(function, *arrays, rtol=2e-6, atol=0.0, **how):
    for result, expected in zip(run(function, *arrays, **how), define(function, *arrays), strict=True):
        if DType.of(expected).is_float:
            np.testing.assert_allclose(result.astype(np.float64), expected.astype(np.float64), rtol, atol)
        else:
            np.testing.assert_array_equal(result, expected)


def op_types(function, *arrays):
    """The ONNX operators that `function` becomes, without those that only count failed checks."""
    files = {}
    OnnxExecutor().compile(trace(function, arrays)[0], files.__setitem__)
    return [node.op_type for node in onnx.load_from_string(files["model.onnx"]).graph.node][:-1]
