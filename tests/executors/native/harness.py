"""Runs hand-built core graphs on the native executor, beside the numpy executor that defines them.

Every tensor touches a protected page, so a kernel that reads or writes out of bounds ends the test run.
"""

import ctypes
import mmap

import numpy as np

from fxlower.executors import NumpyExecutor
from fxlower.executors.native import NativeExecutor
from fxlower.executors.native.codegen import target
from fxlower.executors.native.schedule.fusion import schedule
from fxlower.ir import DType
from tests.executors.graphs import ExpandingBuilder, addresses, assert_same, trace

LIBC = ctypes.CDLL(None)


def random(*shape, dtype=DType.F32):
    generator = np.random.default_rng(sum(shape))
    values = generator.standard_normal(shape) if dtype.is_float else generator.integers(-9, 10, shape)
    return np.asarray(values > 0 if dtype is DType.BOOL else values).astype(dtype.numpy)


def fenced(array, at_end=True):
    """A copy that ends, or starts, at a page that cannot be touched."""
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for fence in (0, page + inside):
        assert LIBC.mprotect(ctypes.c_void_p(pages.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    start = page + (inside - array.nbytes) * at_end
    copy = pages[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def call(executable, graph, sizes, arrays, threads=1, at_end=True):
    inputs = [fenced(array, at_end) for array in arrays]
    types = [value.type.concrete(sizes) for value in graph.outputs]
    outputs = [fenced(np.full(type.shape, 7, type.dtype), at_end) for type in types]
    executable(sizes, addresses(inputs), addresses(outputs), threads)
    return outputs


def define(function, *arrays, symbolic=False):
    graph, sizes = trace(function, arrays, symbolic, ExpandingBuilder())
    return call(NumpyExecutor().compile(graph, None), graph, sizes, arrays)


def compiled(function, *arrays, symbolic=False, machine=None):
    graph, sizes = trace(function, arrays, symbolic)
    assert all(map(NativeExecutor().supports, graph.nodes))
    return NativeExecutor(machine).compile(graph, None), graph, sizes


def agrees(function, *arrays, symbolic=True, **tolerance):
    """On the host and on AVX2, with known and symbolic sizes, on one thread and on an awkward number."""
    for is_symbolic in (False, True)[: 1 + symbolic]:
        expected = define(function, *arrays, symbolic=is_symbolic)
        for machine in (None, target.AVX2):
            program = compiled(function, *arrays, symbolic=is_symbolic, machine=machine)
            for threads, at_end in ((1, True), (3, False), (4, True)):
                assert_same(call(*program, arrays, threads, at_end), expected, **tolerance)


def kernels(function, *arrays, symbolic=False):
    """The kind of each step."""
    graph, _ = trace(function, arrays, symbolic)
    return [type(step.kernel).__name__ for step in schedule(graph, target.host()).steps]
