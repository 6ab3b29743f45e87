"""Runs hand-built core graphs on the native executor, beside the numpy executor that defines them.

Every tensor and every scratch buffer touches a protected page, so an access out of bounds ends the test run.
"""

import ctypes
import itertools
import mmap
import types
from dataclasses import replace
from unittest import mock

import numpy as np

from fxlower.executors.native import isa
from fxlower.executors.native.executor import NativeExecutor
from fxlower.executors.native.isa import x86
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.loader.arenas import ArenaPool
from fxlower.executors.native.loader.counting import CountingExecutable
from fxlower.executors.native.loader.executable import NativeExecutable
from fxlower.executors.native.schedule.fusion import schedule
from fxlower.executors.numpy import NumpyExecutor
from fxlower.ir import DType
from fxlower.planning.plans import Planner
from tests.arm import emulator
from tests.executors.graphs import ExpandingBuilder, addresses, assert_same, trace

HOST_ISA = isa.of_host()
ISAS = [HOST_ISA, x86.HASWELL, *[x86.COOPER_LAKE] * (not isinstance(HOST_ISA, x86.Avx512))]
"""One that this processor lacks is only compiled for."""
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


class FencedArenas(ArenaPool):
    """Each buffer ends at a page that cannot be touched, and starts out as NaN."""

    def place(self, lengths):
        page = mmap.PAGESIZE
        self._fences = list(itertools.accumulate((-(-each // page) * page + page for each in lengths), initial=-page))[
            1:
        ]
        return [*(fence - length for fence, length in zip(self._fences, lengths, strict=True)), self._fences[-1] + page]

    def borrow(self, size):
        pages = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
        for fence in self._fences:
            pages[max(fence - 4 * mmap.PAGESIZE, 0) : fence] = 255
        for fence in self._fences:
            assert LIBC.mprotect(ctypes.c_void_p(pages.ctypes.data + fence), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return types.SimpleNamespace(address=pages.ctypes.data, pages=pages)

    def give_back(self, arena):
        pass


def runs_here(machine):
    return machine.architecture == HOST_ISA.architecture and HOST_ISA.has(*machine.features)


def call(executable, graph, sizes, arrays, threads=1):
    return _call(executable, [value.type.concrete(sizes) for value in graph.outputs], sizes, arrays, threads, True)


def _call(executable, kinds, sizes, arrays, threads, at_end):
    inputs = [fenced(array, at_end) for array in arrays]
    outputs = [fenced(np.full(type.shape, 7, type.dtype), at_end) for type in kinds]
    executable(sizes, addresses(inputs), addresses(outputs), threads)
    return outputs


def define(function, *arrays, symbolic=False):
    graph, sizes = trace(function, arrays, symbolic, ExpandingBuilder())
    return call(NumpyExecutor().compile(graph, None).load(), graph, sizes, arrays)


def lowered(function, arrays, symbolic, machine=None):
    graph, sizes = trace(function, arrays, symbolic)
    for lowering in NativeExecutor(machine).passes():
        graph = lowering(graph, {})
    graph = Planner(NativeExecutor(machine)).bufferise(graph, {}).graph
    assert all(map(NativeExecutor(machine).supports, graph.nodes))
    return graph, sizes


def compiled(function, *arrays, symbolic=False, machine=None):
    graph, sizes = lowered(function, arrays, symbolic, machine)
    return NativeExecutor(machine).compile(graph, None).load(), graph, sizes


def finely_shared(graph, machine):
    """An artifact whose threads share even the least work. Another size of cache keeps its code from other tests."""
    with mock.patch.multiple(tuning, LEAST_WORK_TO_WAKE=-1, LEAST_SHARED_WORK=0, LEAST_CHUNK_WORK=1):
        return NativeExecutor(replace(machine, l2_bytes=machine.l2_bytes + 8)).compile(graph, None)


def _calls(artifact, kinds, sizes, arrays):
    executable = (CountingExecutable if artifact.counts else NativeExecutable)(artifact, FencedArenas())
    return [_call(executable, kinds, dict(sizes), arrays, *how) for how in ((1, True), (3, False), (4, True))]


def results(function, arrays, symbolic=False, machines=ISAS):
    """On each instruction set, on one thread and on awkward numbers. Under `make test-arm`, on the emulated core."""
    for machine in [emulator.instruction_set()] if emulator.CORE else machines:
        graph, sizes = lowered(function, arrays, symbolic, machine)
        work = finely_shared(graph, machine), [each.type.concrete(sizes) for each in graph.outputs], sizes, arrays
        if emulator.CORE:
            yield from emulator.run(_calls, *work)
        elif runs_here(machine):
            yield from _calls(*work)


def agrees(function, *arrays, symbolic=True, machines=ISAS, **tolerance):
    """With known and symbolic sizes."""
    for is_symbolic in (False, True)[: 1 + symbolic]:
        expected = define(function, *arrays, symbolic=is_symbolic)
        for each in results(function, arrays, is_symbolic, machines):
            assert_same(each, expected, **tolerance)


def kernels(function, *arrays, symbolic=False):
    """The kind of each launch. Of a choice, that for large sizes."""
    launches = schedule(lowered(function, arrays, symbolic)[0], HOST_ISA).launches
    return [type(getattr(each.kernel, "large", each.kernel)).__name__ for each in launches]
