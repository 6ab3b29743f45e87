"""Random graphs, in which ops of every kind share operands, so that each fusion meets every other."""

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import Attention, Conv, LayerNorm, Pool, RmsNorm, Scan, Softmax, concat, iota
from tests.executors.native.harness import agrees, random


def grow(x, other, pick):
    """A new value of rank 4 from `x`, and perhaps from `other`, whatever their shapes."""
    axis = pick(4)
    size = x.shape[axis]

    def like_x():
        return other if other.shape == x.shape else other.reduce("max", range(4))

    def indices():
        return size - iota(x.builder, size) * 2

    def along_axis(tensor):
        return tensor.reshape(size if each == axis else 1 for each in range(4))

    def filters(groups, window):
        channels = x.reduce("max", [0, 2, 3]).map("tanh")
        rows = channels.swap_axes(0, 1)
        return (rows if groups else rows * channels).pad([(0, 0), (0, 0), *[(window - 1, 0)] * 2], 0.1)

    def convolve():
        window, is_depthwise = 1 + 2 * pick(2), bool(pick(2)) and isinstance(x.shape[1], int)
        conv = Conv((1 + pick(2),) * 2, ((window // 2,) * 2,) * 2, (1, 1), x.shape[1] if is_depthwise else 1)
        return x.apply(conv, filters(is_depthwise, window)) * 0.25

    row = x.reduce("max", [0, 1, 2]).reshape(x.shape[3:])
    choices = [
        lambda: x + like_x(),
        lambda: (x * like_x()).map("tanh"),
        lambda: (x.cast(DType.F64) * 0.5).cast(DType.F32),
        lambda: x - x.reduce("max", [axis]),
        lambda: x.mean(sorted({axis, pick(4)})),
        lambda: x.swap_axes(axis, pick(4)),
        lambda: x.reshape(x.shape[1:] + x.shape[:1]),
        lambda: x.reshape((1, x.shape[0], x.shape[1] * x.shape[2], x.shape[3])),
        lambda: x.slice(axis, size - 1, size, -1),
        lambda: x.slice(axis, size - 1, 1),
        lambda: x.pad([(1, 2) if each == axis else (0, 0) for each in range(4)], 0.5),
        lambda: concat([x.slice(axis, 0, 1), x + like_x()], axis),
        lambda: x.take(axis, indices()),
        lambda: x.gather(axis, along_axis(indices()).broadcast(x.shape)),
        lambda: x.scatter(axis, along_axis(indices()), x + like_x(), "max"),
        lambda: x.apply(Scan("sum", axis)) * 0.125,
        lambda: x.apply(Softmax(3)),
        lambda: x.apply(RmsNorm(0.1)),
        lambda: x.apply(LayerNorm(0.1), row, row),
        lambda: (x @ (x + like_x()).swap_axes(2, 3)).map("tanh"),
        lambda: (x.swap_axes(2, 3) @ x * 0.03).map("tanh"),
        lambda: x.apply(Attention(0.2, bool(pick(2))), x, x + like_x()),
        lambda: x.apply(Pool((2, 1), ((1, 1), (0, 1)), (1, 1), "max", (3, 2))),
        convolve,
    ]
    return choices[pick(len(choices))]()


def check_graph(seed):
    def function(x):
        generator, values = np.random.default_rng(seed), [x]

        def pick(count):
            return int(generator.integers(count))

        for _ in range(9):
            values.append(grow(values[-1 - pick(min(2, len(values)))], values[pick(len(values))], pick))
        return values[-1], values[-2], values[pick(len(values))]

    shape = np.random.default_rng(seed).choice([1, 2, 3, 5, 16, 19], 4)
    agrees(function, random(1 + seed % 2, *map(int, shape[1:])), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_random_graph(seed):
    check_graph(seed)
