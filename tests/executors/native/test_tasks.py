"""However threads share a run, and whichever team they are, the answer is the same."""

import inspect
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

from fxlower.executors.native.executor import NativeExecutor
from fxlower.executors.native.expr.elements import Expr, Load
from fxlower.executors.native.expr.index import Var
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.loader import teams
from fxlower.executors.native.loader.executable import NativeExecutable
from fxlower.executors.native.schedule import templates
from fxlower.host import openmp
from fxlower.ir import Op
from fxlower.ops import Attention, Conv, Scan, Softmax, Tensor
from tests.executors.native.harness import HOST_ISA, agrees, assert_same, call, define, finely_shared, lowered, random


def network(x, weight, image, filters, keys):
    hidden = (x @ weight.swap_axes(0, 1)).apply(Softmax(1)) @ weight
    convolved = image.apply(Conv((1, 1), ((1, 1), (1, 1)), (1, 1)), filters)
    query = hidden.slice(0, 0, 2).reshape((1, 2, 1, 40))
    return hidden @ x.swap_axes(0, 1), convolved, query.apply(Attention(0.2), keys, keys)


ARRAYS = random(150, 40), random(200, 40), random(1, 32, 20, 20), random(48, 32, 3, 3) / 16, random(1, 2, 1100, 40)


@pytest.fixture(scope="module")
def run():
    graph, sizes = lowered(network, ARRAYS, False)
    executable = finely_shared(graph, HOST_ISA).load()
    return lambda threads: call(executable, graph, sizes, ARRAYS, threads)


@pytest.fixture
def own_team(monkeypatch):
    monkeypatch.setattr(NativeExecutable, "_arrange", inspect.unwrap(NativeExecutable._arrange))  # Despite --threads.
    monkeypatch.setattr(openmp, "runtime", lambda: None)


@pytest.mark.parametrize("threads", [1, 3, 16, 64])
@pytest.mark.parametrize("team", ["PyTorch's", "own"])
def test_the_same_bits_from_run_to_run(run, team, threads, request):
    if team == "own":
        request.getfixturevalue("own_team")
    first = run(threads)
    assert_same(first, define(network, *ARRAYS), atol=1e-4)
    for _ in range(10):
        assert_same(run(threads), first, rtol=0, atol=0)


def mixed(x, weight):
    """Large products, with small kernels in a row between them."""
    for _ in range(8):
        x = (x @ weight.swap_axes(0, 1)).apply(Softmax(1)).apply(Scan("sum", 1))
    return x


@pytest.mark.parametrize("threads", [2, 5])
def test_small_kernels_in_a_row_need_no_barrier_between_them(threads):
    arrays = random(1, 512), random(512, 512) / 8
    graph, sizes = lowered(mixed, arrays, False)
    artifact = NativeExecutor().compile(graph, None)
    assert [each.waits for each in artifact.calls[3:6]] == [True, True, False]
    executable = artifact.load()
    assert_same(first := call(executable, graph, sizes, arrays, threads), define(mixed, *arrays), atol=1e-4)
    for _ in range(300):
        assert_same(call(executable, graph, sizes, arrays, threads), first, rtol=0, atol=0)


def test_one_thread_does_the_shares_of_those_that_never_come(run, monkeypatch):
    expected = run(5)
    monkeypatch.setattr(teams.Launcher, "__call__", lambda self, table, threads: self._alone(table))
    assert_same(run(5), expected, rtol=0, atol=0)


def test_concurrent_callers_get_a_team_or_run_alone(run, own_team):
    expected = run(3)
    with ThreadPoolExecutor(6) as pool:
        for results in pool.map(run, [3] * 60):
            assert_same(results, expected, rtol=0, atol=0)


def helpers():
    return [ident for ident, frame in sys._current_frames().items() if frame.f_code is teams.Team._serve.__code__]


def test_an_idle_team_sleeps_and_wakes(run, own_team):
    def spent():
        return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in helpers())

    def once_asleep():
        for _ in range(600):
            before, _ = spent(), time.sleep(0.1)
            if spent() == before:
                return before
        pytest.fail("the helpers keep spinning")

    run(2)
    asleep = once_asleep()
    run(2)
    assert once_asleep() > asleep


def test_a_forked_child_starts_a_team_of_its_own(run, own_team):
    expected = run(3)
    if not (child := os.fork()):
        is_right = all(np.array_equal(*pair) for pair in zip(run(3), expected, strict=True))
        os._exit(0 if is_right and any(helpers() or time.sleep(0.01) for _ in range(999)) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("rows", "wakes"), [(1, False), (400, True)])
def test_threads_are_woken_by_the_real_sizes(rows, wakes, monkeypatch, pytestconfig):
    graph, sizes = lowered(lambda x, weight: x @ weight.swap_axes(0, 1), [random(9, 40), random(50, 40)], True)
    used, launch = [], teams.Launcher.__call__
    monkeypatch.setattr(teams.Launcher, "__call__", lambda self, table, n: used.append(n) or launch(self, table, n))
    call(
        NativeExecutor().compile(graph, None).load(), graph, sizes | {"n0": rows}, [random(rows, 40), random(50, 40)], 2
    )
    assert used == [pytestconfig.getoption("--threads") or 1 + wakes]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 2, 3, 5])
def test_few_queries_on_many_keys(queries, causal):
    mask = np.where(np.arange(1300) // 400 == 1, 0, -np.inf).astype(np.float32) * np.ones(
        (1, 1, queries, 1), np.float32
    )
    mask[..., 0] = 0
    mask[..., 1:2, :] = -np.inf
    arrays = random(1, 1, queries, 24), random(1, 1, 1300, 24), random(1, 1, 1300, 20), mask
    agrees(lambda q, *others: q.apply(Attention(0.3, causal), *others), *arrays)


@dataclass(frozen=True)
class SumAndDifference(Op):
    def infer(self, sizes, a, b):
        return a, a


@dataclass(frozen=True)
class TwoStores(Kernel):
    axis: Var
    stores: tuple[tuple[Load, Expr], ...]

    @property
    def work(self):
        return self.axis.extent

    def emit_body(self, ev, worker):
        with (
            worker.ranges(ev.index(self.work), 16) as own,
            ev.nest([self.axis], own.start, own.stop, []) as span,
            ev.vectors(span),
        ):
            for place, value in self.stores:
                ev.store(place, ev(value))


@templates.own_kernels.register
def _(op: SumAndDifference, memory, first, second, a, b):
    var, offset, point = templates.all_points(first)
    values = a[point] + b[point], a[point] - b[point]
    stores = tuple((templates.result(first.dtype, offset, n), value) for n, value in enumerate(values))
    return [templates.Sketch(TwoStores, (var, stores))]


def test_a_kernel_with_two_results():
    def function(a, b):
        total, difference = (
            Tensor(a.builder, each) for each in a.builder.add(SumAndDifference(), (a * 2).value, b.value).outputs
        )
        return total, difference * total

    a, b = random(5, 33), random(33, 5).T.copy()
    graph, sizes = lowered(function, [a, b], True)
    results = call(finely_shared(graph, HOST_ISA).load(), graph, sizes, [a, b], threads=3)
    assert_same(results, [2 * a + b, (2 * a - b) * (2 * a + b)])
