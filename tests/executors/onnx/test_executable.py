"""The calling convention: outputs, checks, sizes, and bindings that are reused."""

import numpy as np
import pytest

from fxlower.executors.onnx import OnnxExecutor
from fxlower.ir import DType, dims
from fxlower.ops import constant, iota, scalar
from tests.executors.onnx.harness import agrees, call, f32, random, trace


def test_an_output_may_be_an_input_a_constant_or_a_repeat():
    def function(x, unused):
        y, big = x + 1, constant(x.builder, random(40, 50).T)
        return x, y, y, x, x.like(3), big, big + 1, iota(x.builder, 4)

    agrees(function, random(3), random(2))


def test_sizes_are_computed_as_in_python():
    def function(x):
        (n,) = x.shape
        sizes = dims.floor_div(3 - n * n, n + 2), dims.minimum(n, 4), dims.maximum(2 * n, 20), dims.mod(-n, 4)
        return tuple(scalar(x.builder, size, DType.I64) for size in sizes)

    agrees(function, random(7), symbolic=True)


def test_the_first_failed_check_raises_and_the_next_call_works():
    def function(x):
        (x < 10).check(IndexError, "too large")
        (x < 5).check(ValueError, "large")
        return x + 1

    graph, _ = trace(function, [f32([0, 0])], symbolic=True)
    executable = OnnxExecutor().compile(graph, None)
    with pytest.raises(IndexError, match="too large"):
        call(executable, graph, {"n0": 2}, [f32([1, 11])])
    with pytest.raises(ValueError, match="large"):
        call(executable, graph, {"n0": 1}, [f32([6])])
    assert call(executable, graph, {"n0": 0}, [f32([])])[0].size == 0
    assert call(executable, graph, {"n0": 3}, [f32([1, 2, 3])])[0].tolist() == [2, 3, 4]


def test_memory_is_read_anew_in_each_call_at_any_thread_count():
    x, result = random(4, 4), np.empty((4, 4), np.float32)
    executable = OnnxExecutor().compile(trace(lambda x: x @ x, [x])[0], None)
    for threads in (1, 1, 2, 1):
        x += 1
        executable({}, [x.ctypes.data], [result.ctypes.data], threads)
        np.testing.assert_allclose(result, x @ x, atol=1e-4)


def test_running_out_of_memory_is_a_memory_error():
    graph, _ = trace(lambda x: x.broadcast((2**24, 2**24, *x.shape)).slice(0, 0, 1).slice(1, 0, 1), [random(2)])
    with pytest.raises(MemoryError):
        call(OnnxExecutor().compile(graph, None), graph, {}, [random(2)])
