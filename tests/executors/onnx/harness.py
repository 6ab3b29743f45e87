"""Runs hand-built core graphs on the onnx executor, beside the numpy executor that defines them."""

import numpy as np
import onnx

from fxlower.executors.numpy import NumpyExecutor
from fxlower.executors.onnx import OnnxExecutor
from tests.executors.graphs import ExpandingBuilder, addresses, assert_same, trace

INF, NAN = np.inf, np.nan


def f32(values):
    return np.array(values, np.float32)


def random(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def call(executable, graph, sizes, arrays, threads=1):
    arrays = [np.array(array, order="C") for array in arrays]
    results = [np.full(value.type.concrete(sizes).shape, 7, value.type.dtype.numpy) for value in graph.outputs]
    executable(sizes, addresses(arrays), addresses(results), threads)
    return results


def run(function, *arrays, symbolic=False, threads=1):
    graph, sizes = trace(function, arrays, symbolic)
    assert all(map(OnnxExecutor().supports, graph.nodes))
    return call(OnnxExecutor().compile(graph, None), graph, sizes, arrays, threads)


def define(function, *arrays):
    graph, sizes = trace(function, arrays, builder=ExpandingBuilder())
    return call(NumpyExecutor().compile(graph, None), graph, sizes, arrays)


def agrees(function, *arrays, rtol=2e-6, atol=0.0, **how):
    assert_same(run(function, *arrays, **how), define(function, *arrays), rtol, atol)


def op_types(function, *arrays):
    """The ONNX operators that `function` becomes, without those that only count failed checks."""
    files = {}
    OnnxExecutor().compile(trace(function, arrays)[0], files.__setitem__)
    return [node.op_type for node in onnx.load_from_string(files["model.onnx"]).graph.node][:-1]
