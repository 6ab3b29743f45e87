"""Sorts, scans, scatters and segment sums, on each of their paths."""

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import RunningExtreme, Scan, Scatter, SegmentSum, Topk
from tests.executors.native.harness import agrees, random


def with_ties(*shape, dtype):
    x = random(*shape, dtype=dtype)
    if dtype.is_float:
        x = (x * 40).round()
        x.reshape(-1)[:: max(x.size // 9, 1)][:6] = np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0
    else:
        x.reshape(-1)[:2] = dtype.lowest, dtype.highest
    return x


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.I64, DType.U8], ids=str)
def test_sorting_and_selection_are_stable(dtype):
    def function(short, long):
        counted = short.apply(Topk(0, short.shape[0], True)), short.apply(Topk(1, 2, False))
        return *counted, *(
            long.apply(Topk(1, k, largest)) for k, largest in ((long.shape[1], False), (5, True), (70, False))
        )

    agrees(function, with_ties(37, 21, dtype=dtype), with_ties(3, 1001, dtype=dtype), symbolic=dtype is DType.F32)


@pytest.mark.parametrize("dtype", [DType.F32, DType.I64], ids=str)
def test_a_long_line_is_sorted_by_longer_digits(dtype):
    agrees(lambda x: x.apply(Topk(0, x.shape[0], False)), with_ties(40_000, dtype=dtype), symbolic=False)


def test_a_scatter_along_the_last_axis():
    operands = random(3, 11), random(3, 700, dtype=DType.I64), random(3, 700)
    agrees(lambda x, indices, updates: x.apply(Scatter(1, "add"), indices, updates), *operands, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [DType.F32, DType.I16], ids=str)
def test_scans_along_each_axis(dtype):
    def function(x, ties):
        totals = (x.apply(Scan("sum", axis)) for axis in range(3))
        return *totals, *(ties.apply(RunningExtreme(kind, axis)) for kind, axis in (("min", 0), ("max", 2)))

    agrees(function, random(3, 9, 37, dtype=dtype), with_ties(5, 9, 37, dtype=dtype))


@pytest.mark.parametrize("index_shape", [(1, 700, 1), (2, 700, 37)], ids=["rows", "elements"])
def test_threads_apply_a_scatters_updates_in_their_order(index_shape):
    def function(x, indices, updates):
        return tuple(x.apply(Scatter(1, combine), indices, updates) for combine in ("add", "replace"))

    agrees(function, random(2, 11, 37), random(*index_shape, dtype=DType.I64), random(2, 700, 37), rtol=0, atol=0)


@pytest.mark.parametrize("width", [5, 64, 83])
def test_segment_sums_take_any_bounds(width):
    def function(table, chosen, bounds):
        return table.take(0, chosen).apply(SegmentSum(), bounds)

    bounds = np.array([-4, 2, 2, 9, 5, 30, 11, 31, 77, 2**40, 3])
    agrees(function, random(7, width), random(90, dtype=DType.I64), bounds, rtol=0, atol=0)
