"""Whatever `supports` claims must load, run and agree: ONNX Runtime's own registry of kernels is not to be trusted."""

import numpy as np
import pytest

from fxlower.executors.onnx import OnnxExecutor
from fxlower.ir import DType
from fxlower.ops import FUNCTIONS, ArgReduce, Bitcast, Conv, Pool, Scan, Topk, concat, constant
from fxlower.runtime.dtypes import NUMBERS
from tests.executors.onnx.harness import INF, NAN, agrees, trace

DTYPES = [dtype for dtype in DType if dtype is not DType.OPAQUE]


def edge_values(dtype):
    if dtype is DType.BOOL:
        return np.array([False, True])
    if dtype.is_float:
        small = [1e-20, -1e-7, 1e-3, 0.5, -0.5, 1, -1, 2.5, -3, 8.5, 88.0, -200, 6e4]
        return np.array([0.0, -0.0, *small, INF, -INF, NAN]).astype(dtype.numpy)
    bits = 8 * dtype.itemsize
    numbers = [0, 1, -1, 2, -2, 3, -7, 100, bits - 2, bits - 1, bits, dtype.lowest, dtype.highest, dtype.highest - 2]
    return np.array(numbers).astype(dtype.numpy)


def is_supported(function, *arrays):
    return all(map(OnnxExecutor().supports, trace(function, arrays)[0].nodes))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementwise_on_edge_values(name):
    def function(x, *others):
        return x.map(name, *others)

    operands = [[edge_values(dtype)[:, None], edge_values(dtype)][: FUNCTIONS[name].arity] for dtype in DTYPES]
    defined = [arrays for arrays in operands if DType.of(arrays[0]) in FUNCTIONS[name].dtypes]
    claimed = [arrays for arrays in defined if is_supported(function, *arrays)]
    assert claimed
    for arrays in claimed:
        agrees(function, *arrays, atol=1e-37)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source):
    values = edge_values(source)
    finite = values[np.isfinite(values.astype(np.float64))]
    agrees(lambda x: tuple(x.cast(dtype) for dtype in DTYPES), finite, rtol=0)
    agrees(lambda x: tuple(x.cast(dtype) for dtype in DTYPES if not dtype.is_integer), values, rtol=0)
    alike = [dtype for dtype in DTYPES if dtype.itemsize == source.itemsize and DType.BOOL not in (dtype, source)]
    agrees(lambda x: tuple(x.apply(Bitcast(dtype)) for dtype in alike), finite, rtol=0)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_movement_and_indexing(dtype, symbolic):
    def function(x, indices, condition):
        rows, columns = x.shape
        return (
            x.transpose((1, 0)).reshape((rows * columns,)),
            x.broadcast((2, rows, columns)),
            x.slice(1, columns - 1, columns, -1),
            x.slice(1, 1, 2, 2),
            concat([x, x], 0),
            x.pad(((1, 0), (2, rows)), 1),
            x.take(0, indices),
            x.gather(1, indices),
            x.scatter(1, indices, x.slice(1, 0, indices.shape[1])),
            condition.where(x, x.slice(0, 0, 1)),
            condition.where(x, 1),
        )

    x = np.resize(edge_values(dtype), (3, 5))
    indices = np.array([[0, -1], [9, 4], [2, 2]])
    agrees(function, x, indices, np.arange(5) % 2 == 0, rtol=0, symbolic=symbolic)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", sorted(NUMBERS, key=str), ids=str)
def test_reductions_on_edge_values(dtype, symbolic):
    def function(x, indices):
        return (
            *(x.reduce(kind, axes) for kind in ("sum", "prod", "min", "max") for axes in ([0], [1], [0, 1])),
            *(x.apply(ArgReduce(kind, axis)) for kind in ("min", "max") for axis in (0, 1)),
            *(x.apply(Scan(kind, 1)) for kind in ("sum", "prod")),
            *(x.apply(Topk(1, k, largest)) for k in (1, 2, x.shape[1]) for largest in (False, True)),
            *(x.scatter(1, indices, x, combine) for combine in ("add", "mul", "min", "max")),
            x @ x.transpose((1, 0)),
        )

    x = np.random.default_rng(0).choice(edge_values(dtype), (20, 4))
    agrees(function, x, np.array([[0, 0, 3, 1]]), atol=1e-37, symbolic=symbolic)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16], ids=str)
def test_sixteen_bit_products_accumulate_in_f32(dtype):
    def function(x):
        weight = constant(x.builder, np.ones((2, 4096), dtype.numpy).T)
        image = x.reshape((1, 1, 4096))
        return x @ weight, x @ x.transpose((1, 0)), image.apply(Conv((1,), ((0, 0),), (1,)), image)

    agrees(function, np.ones((1, 4096), dtype.numpy), rtol=0)


@pytest.mark.parametrize("dtype", [DType.F64, DType.I64], ids=str)
def test_what_has_no_kernel_is_declined_and_not_narrowed(dtype):
    geometry = (1,), ((0, 0),), (1,)
    x = np.ones((1, 1, 3), dtype.numpy)
    assert not is_supported(lambda x: x.apply(Conv(*geometry), x), x)
    assert not is_supported(lambda x: x.apply(Pool(*geometry, "sum", (2,))), x)
    assert not is_supported(lambda x: x.map("erf") if dtype.is_float else x.map("pow", x), x)
