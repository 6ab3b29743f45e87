"""One compiled graph under many calls: other sizes, other threads, other processes."""

import mmap
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fxlower.executors.native.executor import NativeExecutor
from fxlower.executors.native.loader.arenas import Arena
from fxlower.executors.native.schedule.dependences import Access, barriers
from fxlower.ir import Builder, DType, TensorType
from fxlower.ops import Softmax, Tensor
from tests.executors.native.harness import addresses, assert_same, call, compiled, define, random


def network(x, weight):
    hidden = (x @ weight.swap_axes(0, 1)).apply(Softmax(1))
    return (hidden @ weight).map("tanh") @ x.swap_axes(0, 1)


@pytest.fixture(scope="module")
def check_rows():
    """Checks the one compiled network on any number of rows."""
    weight = random(50, 40)
    executable, graph, sizes = compiled(network, random(9, 40), weight, symbolic=True)

    def check(rows, threads):
        arrays = random(rows, 40), weight
        results = call(executable, graph, sizes | {"n0": rows}, arrays, threads)
        assert_same(results, define(network, *arrays), atol=1e-4)

    return check


def test_every_size_on_any_number_of_threads(check_rows):
    for rows in range(140):
        check_rows(rows, threads=1 + rows % 7)


def test_concurrent_calls_do_not_share_memory(check_rows):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: check_rows(n * 37 % 300, threads=1 + n % 2), range(200)))


def test_a_forked_child_answers(check_rows):
    check_rows(100, threads=2)
    child = multiprocessing.get_context("fork").Process(target=check_rows, args=(120, 2), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_offsets_past_32_bits():
    rows, width = 2**20 + 3, 2**12
    table = np.frombuffer(mmap.mmap(-1, rows * width, flags=mmap.MAP_PRIVATE), np.uint8).reshape(rows, width)
    table[-1] = np.arange(width) % 251  # Only the pages that are touched take memory.
    builder = Builder()
    x, i = (Tensor(builder, builder.input(TensorType(*type))) for type in [(DType.U8, table.shape), (DType.I64, (1,))])
    graph = builder.finish([x.take(0, i).value, x.slice(0, rows - 1, 1).value, x.slice(1, 5, 1).take(0, i).value])
    index, results = np.array([rows - 1]), [np.zeros(n, np.uint8) for n in (width, width, 1)]
    NativeExecutor().compile(graph, None).load()({}, addresses([table, index]), addresses(results), 1)
    assert_same(results, [table[-1], table[-1], table[-1, 5:6]])


def test_an_arena_that_cannot_be_had_is_a_memory_error():
    with pytest.raises(MemoryError, match="intermediate results"):
        Arena(2**60)


@pytest.mark.parametrize(
    ("second", "waits"), [(([2], [0]), False), (([2], [1]), True), (([0], [2]), True), (([1], [2]), True)]
)
def test_threads_meet_only_over_a_conflict(second, waits):
    assert list(barriers([Access([1], [0]), Access(*second)])) == [False, waits]


def test_kernels_of_one_thread_wait_only_for_the_others():
    first, second = Access([2], [0], is_unshared=True), Access([3], [1, 2], is_unshared=True)
    accesses = [Access([1], [0]), first, second, Access([4], [2])]
    assert list(barriers(accesses)) == [False, True, False, True]
    assert list(barriers([first._replace(is_check=True), second._replace(updates_input=True)])) == [False, True]
