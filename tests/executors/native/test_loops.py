"""Movement, indexing and reductions, which all become index arithmetic in loop kernels."""

import numpy as np
import pytest

from fxlower.ir import DType
from fxlower.ops import (
    ArgReduce,
    LayerNorm,
    Pool,
    RmsNorm,
    Scan,
    Softmax,
    Update,
    Window,
    concat,
    constant,
    iota,
    scalar,
)
from tests.executors.native.harness import addresses, agrees, call, compiled, kernels, random

MOVEMENTS = {
    "transpose": lambda x: x.transpose((2, 0, 1)),
    "regroup": lambda x: x.transpose((1, 0, 2)).reshape((x.shape[2], x.shape[0] * x.shape[1])).swap_axes(0, 1),
    "flip": lambda x: x.slice(2, x.shape[2] - 1, x.shape[2], -1),
    "every other": lambda x: x.slice(2, 0, 18, 2),
    "every third": lambda x: x.slice(2, 1, 12, 3).slice(0, 1, 2),
    "broadcast": lambda x: x.unsqueeze(2).broadcast((2, *x.shape[:2], 3, x.shape[2])),
    "pad": lambda x: x.pad([(0, 1), (0, 0), (3, 20)], 5),
    "pad of a regrouping": lambda x: (
        x.swap_axes(1, 2).reshape((x.shape[0], x.shape[1] * x.shape[2])).pad([(1, 0), (9, 2)])
    ),
    "concat along rows": lambda x: concat([x, x.slice(1, 1, 2), x], 1),
    "rotate": lambda x: concat([x.slice(2, 20, x.shape[2] - 20), x.slice(2, 0, 20)], 2),
    "concat of a scalar": lambda x: concat([x.slice(2, 3, 1), x, x.slice(2, 0, 0)], 2),
    "flattened concat": lambda x: concat([x, x], 1).reshape((x.numel * 2,)).slice(0, 3, 100),
}


@pytest.mark.parametrize("dtype", [DType.F32, DType.BF16, DType.I64, DType.BOOL], ids=str)
def test_movement(dtype):
    agrees(lambda x: tuple(move(x) for move in MOVEMENTS.values()), random(3, 5, 35, dtype=dtype))


@pytest.mark.parametrize("seed", range(24))
def test_random_chains_of_movement(seed):
    def chain(x):
        generator = np.random.default_rng(seed)
        for _ in range(6):
            axis = int(generator.integers(x.rank))
            match generator.integers(6):
                case 0:
                    x = x.transpose(map(int, generator.permutation(x.rank)))
                case 1:
                    x = x.reshape(x.shape[axis] for axis in generator.permutation(x.rank))
                case 2 if axis > 0:
                    x = x.reshape((*x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :]))
                case 3:
                    x = x.slice(axis, x.shape[axis] - 1, x.shape[axis] - 1, -1)
                case 4:
                    x = x.pad([(2, 1) if each == axis else (0, 0) for each in range(x.rank)], 1)
                case _:
                    x = concat([x + 1, x.slice(axis, 0, 1)], axis)
        return x

    agrees(chain, random(4, 6, 8, 5))


@pytest.mark.parametrize("dtype", [DType.F32, DType.F16, DType.F64, DType.U8], ids=str)
def test_large_transposes(dtype):
    agrees(lambda x: (x.transpose((3, 1, 0, 2)), x.swap_axes(2, 3)), random(2, 3, 70, 133, dtype=dtype))


def test_rows_that_are_pieced_together_get_a_loop_for_each_piece():
    def function(x):
        joined = concat([x.slice(1, 2, 1), x, x.slice(1, 19, 16, -1)], 1)
        return joined.pad([(1, 0), (5, 2)], 3).slice(1, 2, x.shape[1] + 20) * 2

    assert kernels(function, random(4, 37)) == ["SegmentedLoop"]
    agrees(function, random(4, 37))


def test_a_piece_of_whole_vectors_may_be_cut_by_the_end_of_its_row():
    def function(x):
        block = constant(x.builder, random(5, 16))
        return concat([x.reshape((5, x.shape[1])), block, -block], 1).slice(1, 0, 24) * 2

    agrees(function, random(5, 12))


@pytest.mark.parametrize("dtype", [DType.F32, DType.I16], ids=str)
def test_a_padded_or_gathered_value_is_transposed_whole(dtype):
    def padded(x):
        return x.pad([(2, 1), (0, 0)], 7).swap_axes(0, 1)

    def gathered(x, rows):
        return x.gather(0, rows.broadcast((rows.shape[0], x.shape[1]))).swap_axes(0, 1)

    x, rows = random(21, 19, dtype=dtype), random(35, 1, dtype=DType.I64)
    assert kernels(padded, x) == kernels(gathered, x, rows) == ["TransposingLoop"]
    agrees(lambda x, rows: (padded(x), gathered(x, rows)), x, rows)


@pytest.mark.parametrize("dtype", [DType.F32, DType.I32], ids=str)
def test_places_that_lie_close_together(dtype):
    """Each step takes another way: one window of the row, two, or a gather. All run into the row's end."""
    places = np.concatenate([(np.arange(0, 150, step) + 3).astype(np.int64) for step in (0.7, 1.9, 3.1, 4, 4.3, 9)])
    agrees(lambda x, at: x.take(1, at), np.arange(2 * 141).reshape(2, 141).astype(dtype.numpy), places)


def test_close_places_in_a_row_that_is_pieced_together():
    def function(x, y, at):
        return concat([x, y], 0).take(0, at), x.pad([(40, 50)]).take(0, at)

    agrees(function, random(100), random(30), np.arange(0, 190, 3) // 2 + 35)
    agrees(function, random(100), random(30), np.arange(190))


@pytest.mark.parametrize("width", [128, 300])
def test_wide_sums_of_columns(width):
    agrees(lambda x: x.reduce("sum", [0]), random(7, width))


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_short_innermost_axis(count):
    def function(x, y):
        repeated = y.unsqueeze(2).broadcast((*y.shape, count))
        return x.reduce("sum", [2]), x * repeated, x < repeated, concat([y.unsqueeze(2) + n for n in range(count)], 2)

    agrees(function, random(5, 37, count), random(5, 37), symbolic=False)


@pytest.mark.parametrize("shape", [(65536,), (1, 70, 3, 1100), (40001,)], ids=str)
def test_large_reductions(shape):
    def function(x):
        whole, y = range(x.rank), x.map("tanh").map("cos")
        return y.reduce("sum", whole), x.reduce("max", whole), x.map("exp").reduce("max", [x.rank // 3])

    agrees(function, random(*shape))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("shape", [(5, 9, 3), (1, 20, 1)], ids=str)
def test_a_long_concatenation(shape, axis):
    agrees(lambda x: concat([x, x + 1, x.slice(axis, 0, 0), x.slice(axis, 0, 1)] * 5, axis), random(*shape))


def test_outputs_that_are_inputs_constants_or_repeats():
    def function(x):
        y = x + 1
        return x, y, y, y.reshape((x.numel,)), constant(x.builder, random(3, 4).T), scalar(x.builder, 2, DType.I8)

    agrees(function, random(3, 4))


def test_sizes_as_values():
    agrees(lambda x: iota(x.builder, x.shape[0] + 2) * scalar(x.builder, 3 - x.shape[0], DType.I64), random(19))


@pytest.mark.parametrize("axis", [0, 1])
def test_indices_are_clamped(axis):
    wild = random(5, 21, dtype=DType.I64) * 2**40 + random(5, 21, dtype=DType.I64).T.reshape(5, 21)
    tame = random(5, 21, dtype=DType.I64)
    for indices in (wild, tame):
        agrees(lambda x, i: (x.take(axis, i), (x + 1).gather(axis, i)), random(5, 21), indices)


@pytest.mark.parametrize("combine", ["replace", "add", "mul", "min", "max"])
@pytest.mark.parametrize("index_shape", [(7, 19), (7, 1), (1, 19)], ids=str)
def test_scatter_with_duplicates(combine, index_shape):
    def function(wide, tall, indices, updates):
        return wide.scatter(1, indices, updates, combine), (tall * 2).scatter(0, indices, updates, combine) + 1

    agrees(function, random(7, 6), random(4, 19), random(*index_shape, dtype=DType.I64), random(7, 19))


def overwrite(x, axis, start, step, updates):
    return x.with_slice(updates, axis, start, step)


@pytest.mark.parametrize("step", [1, 2, 5])
def test_scatter_of_a_slice(step):
    def function(x, rows, columns):
        y = overwrite(overwrite(x, 0, 3, step, rows), 1, 1, step, columns.swap_axes(0, 1))
        return overwrite(y, 0, 0, 1, y.slice(0, 2, rows.shape[0])), overwrite(x * 2, 0, 1, step, rows + 1)

    agrees(function, random(300, 411), random(50, 411), random(70, 300))


def update_cache(cache, position, row):
    (position < cache.shape[0]).check(IndexError, "no such position")
    return cache.apply(Update(Window.whole(cache.shape), 0), position, row).reduce("sum", [0])


def test_scatter_in_place():
    cache, position, row, total = random(900, 64), np.array([[3]]), random(1, 64), random(1, 64)
    expected = np.concatenate([cache[:3], row, cache[4:]])
    executable, _, sizes = compiled(update_cache, cache, position, row)
    executable(sizes, addresses([cache, position, row]), addresses([total]), 2)
    np.testing.assert_array_equal(cache, expected)
    np.testing.assert_allclose(total[0], expected.sum(0, np.float64), rtol=1e-6)


def test_a_failed_check_stops_a_scatter_in_place():
    cache, position, row, total = random(900, 64), np.array([[900]]), random(1, 64), random(1, 64)
    executable, _, sizes = compiled(update_cache, cache, position, row)
    with pytest.raises(IndexError, match="no such position"):
        executable(sizes, addresses([cache, position, row]), addresses([total]), 2)
    np.testing.assert_array_equal(cache, random(900, 64))


@pytest.mark.parametrize("position", [0, 16, 40])
def test_the_first_failed_check_is_the_one_raised(position):
    def function(x):
        (x < 9).check(ZeroDivisionError, "huge")
        (x < 5).check(ValueError, "large")
        (x < 4).check(IndexError, "big")
        return x

    x = np.zeros(41, np.float32)
    program = compiled(function, x)
    x[position] = 6
    with pytest.raises(ValueError, match="large"):
        call(*program, [x])
    call(*program, [x * 0])


@pytest.mark.parametrize("dtype", [DType.F32, DType.F64, DType.I32, DType.U8], ids=str)
@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_reductions(axes, dtype):
    agrees(lambda x: tuple(x.reduce(kind, axes) for kind in ("sum", "min", "max")), random(6, 3, 37, dtype=dtype))


def test_products_and_bools():
    agrees(lambda x: (x.reduce("prod", [1]), (x < 1).reduce("min", [1]), (x < -2).reduce("max", [0])), random(9, 19))


def test_nan_wins_extremes():
    x = random(4, 37).round()
    x[1, 36] = x[2, 5] = x[2, 9] = np.nan

    def function(x):
        ways = [(kind, axis) for kind in ("min", "max") for axis in (0, 1)]
        return tuple(y for kind, axis in ways for y in (x.reduce(kind, [axis]), x.apply(ArgReduce(kind, axis))))

    agrees(function, x)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_are_accurate(axis):
    x = np.full((200_000, 3) if axis == 0 else (3, 200_000), 0.1, np.float32)
    agrees(lambda x: (x.reduce("sum", [axis]), x.apply(Scan("sum", axis))), x, rtol=1e-6)


def test_scans():
    agrees(lambda x: (x.apply(Scan("sum", 1)), x.apply(Scan("prod", 2))), random(2, 5, 7, dtype=DType.I64))
    agrees(lambda x: x.apply(Scan("prod", 1)), random(7, 9))


@pytest.mark.parametrize("shape", [(70, 768), (2, 5, 37), (3, 1), (1, 7)], ids=str)
def test_row_ops_with_their_neighbours(shape):
    def function(x, weight):
        normalized = (x * 2 + 100).apply(LayerNorm(1e-5), weight, weight)
        return normalized, (x.map("tanh").apply(RmsNorm(1e-6)) * weight), (x * 3).apply(Softmax(x.rank - 1)) + 1

    agrees(function, random(*shape), random(shape[-1]), atol=1e-4)


def test_softmax_of_infinities():
    x = np.array([[-np.inf, 0, 1], [-np.inf] * 3, [np.inf, 0, 0], [np.nan, 0, 0], [-200, 0, -95]], np.float32)
    agrees(lambda x: x.apply(Softmax(1)), x, atol=1e-44)


@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize(("window", "stride", "dilation"), [(3, 2, 1), (2, 1, 2), (5, 3, 1)])
def test_pooling(kind, window, stride, dilation):
    pool = Pool((stride,) * 2, ((1, 0), (1, 2)), (dilation,) * 2, kind, (window,) * 2)
    agrees(lambda x: x.apply(pool), random(2, 3, 9, 41))


def test_a_pool_window_larger_than_the_input():
    agrees(lambda x: x.apply(Pool((9, 2), ((0, 30), (2, 33)), (1, 1), "sum", (35, 35))), random(2, 3, 5, 7))


def test_empty_tensors():
    def function(empty, full, indices):
        return (
            empty + 1,
            empty.reduce("sum", [0]),
            empty.reduce("max", [1]),
            empty.apply(Softmax(1)),
            concat([empty, full, empty], 0),
            empty.take(0, indices),
            empty.scatter(0, indices, full),
            empty.swap_axes(0, 1) @ empty,
            empty @ full.swap_axes(0, 1),
        )

    agrees(function, random(0, 5), random(3, 5), random(3, 1, dtype=DType.I64))


def test_a_long_chain_does_not_exhaust_the_stack():
    def function(x):
        for _ in range(600):
            x = (x * 0.5 + 1).swap_axes(0, 1)
        return x

    agrees(function, random(3, 3), symbolic=False)


@pytest.mark.parametrize("dtype", [DType.F32, DType.I16, DType.I64, DType.U8], ids=str)
def test_a_tail_of_every_length_is_stored_and_no_more(dtype):
    def doubled_and_interleaved(x):
        return x + x, concat([x.unsqueeze(1) + n for n in range(3)], 1)

    for length in range(17, 33):
        agrees(doubled_and_interleaved, random(length, dtype=dtype))
