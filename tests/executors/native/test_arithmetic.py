"""Elementwise functions and casts, on the values where instructions and libraries tend to differ."""

import itertools
import math

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import FUNCTIONS, Bitcast, Gelu, Sigmoid
from tests.executors.native.harness import agrees, results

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


def both_signs(x):
    return np.concatenate([x, -x])


DOMAINS = {
    "exp": np.linspace(-87, 88, 20001),
    "expm1": np.linspace(-30, 88, 20001),
    "tanh": np.linspace(-25, 25, 20001),
    "erf": np.linspace(-7, 7, 20001),
    "log": np.geomspace(1e-44, 1e38, 20001),
    "log1p": np.geomspace(1e-7, 1e38, 20001) - 1,
    **dict.fromkeys(["sin", "cos", "tan"], np.concatenate([np.geomspace(1, 1e12, 20001), np.arange(4000) * np.pi / 2])),
    **dict.fromkeys(["asin", "acos", "atanh"], both_signs(1 - np.geomspace(1e-7, 1, 20001))),
    **dict.fromkeys(["atan", "asinh"], np.geomspace(1e-3, 1e38, 20001)),
    **dict.fromkeys(["sinh", "cosh"], np.linspace(-89.4, 89.4, 20000)),
    "acosh": 1 + np.geomspace(2e-7, 1e38, 20001),
}
MOST_ULPS = {
    "tan": 4,
    "tanh": 3,
    "expm1": 2.5,
    "erf": 2.5,
    "asin": 3.5,
    "acos": 3.5,
    "atan": 3,
    "asinh": 2.5,
    "acosh": 2.5,
}
"""The others are within 2."""


def ulps(function, *arrays, exact):
    for (result,) in results(function, arrays):
        yield np.max(np.abs(result - exact) / np.spacing(np.abs(exact).astype(result.dtype)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", DOMAINS)
def test_inline_functions_are_accurate_throughout(name, dtype):
    """Against long doubles, whose own error is a two-thousandth of a double's last place."""
    near_zero = both_signs(np.concatenate([np.linspace(1e-3, 5, 20001), np.geomspace(1e-30, 1, 999)]))
    x = np.concatenate([DOMAINS[name], near_zero]).astype(dtype)
    x = x[x > {"log": 0, "log1p": -1, "acosh": 1}.get(name, -np.inf)]
    x = x[abs(x) < 1] if name in ("asin", "acos", "atanh") else x
    definition = FUNCTIONS[name].compute
    exact = np.array([math.erf(each) for each in x]) if name == "erf" else definition(x.astype(np.longdouble))
    assert max(ulps(lambda x: x.map(name), x, exact=exact)) <= MOST_ULPS.get(name, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype):
    generator = np.random.default_rng(0)
    y = (generator.standard_normal(30000) * 10 ** generator.uniform(-9, 9, 30000)).astype(dtype)
    multiples = (y * (2 ** generator.uniform(0, 55, 30000)).round()).astype(dtype)
    x = np.nextafter(multiples, multiples * generator.integers(0, 3, 30000).astype(dtype))
    agrees(lambda x, y: x.map("rem", y), x, y, symbolic=False, rtol=0, atol=0)


def test_powers_are_accurate_throughout():
    generator = np.random.default_rng(0)
    x = np.exp(generator.uniform(-1, 1, 50000) * 10 ** generator.uniform(-5, 1.9, 50000)).astype(np.float32)
    y = (generator.uniform(-87, 87, 50000) / np.log(x, dtype=np.float64).clip(1e-7)).astype(np.float32)
    y = np.where(x > 1, y, generator.uniform(-1, 1, 50000).astype(np.float32))
    assert max(ulps(lambda x, y: x.map("pow", y), x, y, exact=x.astype(np.float64) ** y)) <= 1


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
    denormals = np.arange(1, 33, dtype=np.float32) * np.float32(3e-40)
    agrees(lambda x: x.cast(DType.BF16).apply(Bitcast(DType.I16)), np.concatenate([ties, denormals]))


def test_a_rounding_cast_survives_fusion():
    agrees(lambda x: (x + 4096).cast(DType.F16).cast(DType.F32) - 4096, np.ones(5, np.float32), rtol=0, atol=0)
