"""Rows that nothing reads are not computed."""

import pytest

from fxlower import ops
from fxlower.executors.native.dialect import only_rows_that_are_read
from fxlower.ir import DType, dims
from fxlower.ops.quantized import quantized_product
from tests.executors.graphs import trace
from tests.executors.native.harness import agrees, random

BATCH, LENGTH, WIDTH = 3, 10, 8


def linear(x, weight):
    return (x.reshape((x.shape[0] * x.shape[1], WIDTH)) @ weight).reshape((*x.shape[:2], WIDTH))


def layer(x, mask, *, causal=False):
    weight, vector = (ops.constant(x.builder, random(*shape)) for shape in ((WIDTH, WIDTH), (WIDTH,)))
    x = x.reshape((*x.shape[:2], WIDTH))
    q, k, v = (linear(x, weight * n).reshape((*x.shape[:2], 2, 4)).swap_axes(1, 2) for n in (1, 2, 3))
    x += linear(q.apply(ops.Attention(0.1, causal), k, v, mask).swap_axes(1, 2).reshape(x.shape), weight)
    hidden = linear(x.apply(ops.LayerNorm(1e-5), vector, vector), weight).apply(ops.Gelu())
    return (hidden - hidden.reduce("max", [2])).apply(ops.Softmax(2)) + x


def rows_of_products(graph, sizes):
    products = (node for node in graph.nodes if isinstance(node.op, ops.Matmul | ops.IntMatmul))
    return [dims.evaluate(dims.product(node.output.type.shape[:-1]), sizes) // BATCH for node in products]


READERS = {
    "the first token": (lambda y: y.slice(1, 0, 1), False, [1, 10, 10, 1, 1]),
    "the last two": (lambda y: y.slice(1, y.shape[1] - 2, 2), False, [2, 10, 10, 2, 2]),
    "after causal attention": (lambda y: y.slice(1, 4, 1), True, [10, 10, 10, 1, 1]),
    "two different tokens": (lambda y: y.slice(1, 0, 1) + y.slice(1, 1, 1), False, [10] * 5),
    "one token and all": (lambda y: (y.slice(1, 0, 1), y), False, [10] * 5),
    "some features": (lambda y: y.slice(2, 1, 2), False, [10] * 5),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("symbolic", [False, True])
def test_a_last_layer(name, symbolic):
    read, causal, rows = READERS[name]
    arrays = random(BATCH, LENGTH, WIDTH), random(BATCH, 1, LENGTH, LENGTH)

    def function(x, mask):
        return read(layer(x, mask, causal=causal))

    graph, sizes = trace(function, arrays, symbolic)
    assert rows_of_products(only_rows_that_are_read(graph, {}), sizes) == rows
    if not symbolic and min(rows) < LENGTH:
        agrees(function, *arrays, atol=1e-4)


def test_a_quantised_product():
    def function(x, codes, scales):
        return quantized_product(x, codes, scales).slice(1, 7, 1)

    arrays = random(BATCH, LENGTH, 64), random(5, 64, dtype=DType.I8), random(5, 1)
    graph, sizes = trace(function, arrays, False)
    assert rows_of_products(only_rows_that_are_read(graph, {}), sizes) == [1]
    agrees(function, *arrays, symbolic=False, atol=1e-3)
