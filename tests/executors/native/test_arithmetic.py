"""Elementwise functions and casts, on the values where instructions and libraries tend to differ."""

import itertools

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import FUNCTIONS, Bitcast, Gelu, Sigmoid
from tests.executors.native.harness import agrees

DTYPES = [dtype for dtype in DType if dtype is not DType.OPAQUE]
REALS = [0.0, -0.0, 1e-40, 1e-8, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 9.5, 88.6, 89, 104, 300.7, 70000, 3e9, 1e20, 3e38, np.inf]


def edge_values(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_integer:
        return np.array([0, 1, -1, 2, -2, 3, 7, -7, 8, 31, 32, 63, 64, dtype.lowest, dtype.highest]).astype(dtype.numpy)
    with np.errstate(over="ignore"):
        return np.array([*REALS, *(-value for value in REALS), np.nan]).astype(dtype.numpy)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_on_edge_values(name):
    function = FUNCTIONS[name]
    columns = [
        np.array(column, dtype.numpy)
        for dtype in DTYPES
        if dtype in function.dtypes
        for column in zip(*itertools.product(edge_values(dtype), repeat=function.arity), strict=True)
    ]

    def on_each_dtype(*tensors):
        groups = (tensors[start : start + function.arity] for start in range(0, len(tensors), function.arity))
        return tuple(first.map(name, *others) for first, *others in groups)

    agrees(on_each_dtype, *columns, symbolic=False, rtol=5e-7, atol=1e-44)


@pytest.mark.parametrize("name", ["exp", "tanh", "erf"])
def test_inline_functions_are_accurate_throughout(name):
    x = np.concatenate([np.linspace(-87, 88, 20001), np.linspace(-5, 5, 40001), np.geomspace(1e-30, 1, 999)])
    agrees(lambda x: x.map(name), x.astype(np.float32), symbolic=False, rtol=4e-7, atol=0)


@pytest.mark.parametrize("op", [Gelu(), Gelu(approximate=True), Sigmoid()], ids=str)
def test_activations(op):
    x = np.concatenate([np.linspace(-12, 12, 20001, dtype=np.float32), edge_values(DType.F32)])
    agrees(lambda x: x.apply(op), x[np.abs(x) != np.float32(3e38)], symbolic=False, rtol=5e-7, atol=3e-7)


@pytest.mark.parametrize("name", ["exp", "erf", "sin", "sinh"])
def test_functions_of_a_single_element(name):
    agrees(lambda x: x.map(name), np.array(0.7, np.float32), symbolic=False, rtol=5e-7, atol=0)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast(source):
    agrees(lambda x: tuple(x.cast(dtype) for dtype in DTYPES), edge_values(source), symbolic=False, rtol=0, atol=0)


def test_bf16_rounds_ties_to_even():
    ties = (np.arange(0x3F80, 0x3FC0, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
    agrees(lambda x: x.cast(DType.BF16).apply(Bitcast(DType.I16)), ties)


def test_a_rounding_cast_survives_fusion():
    agrees(lambda x: (x + 4096).cast(DType.F16).cast(DType.F32) - 4096, np.ones(5, np.float32), rtol=0, atol=0)
