"""Each row of the table of microkernels, over all its remainders, between guard pages."""

import ctypes
import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest

from fxlower import ops
from fxlower.executors.native.codegen.function import FunctionBuilder
from fxlower.executors.native.compile.objects import object_code
from fxlower.executors.native.dialect.weights import Prepack
from fxlower.executors.native.isa import KINDS, x86
from fxlower.executors.native.loader.linker import link
from fxlower.executors.native.micro.gemm import MultiplyBlock
from fxlower.executors.native.micro.gemv import (
    MOST_COLUMNS,
    ROWS_AT_ONCE,
    CachedDotProducts,
    DotProducts,
    RemainderColumns,
    WeightedSums,
)
from fxlower.executors.native.micro.operands import Unit
from fxlower.executors.native.micro.strips import Compressed, DecodeStrips, Plain, StreamStrips, most_streamed_rows
from fxlower.executors.native.micro.table import MICROKERNELS, for_weights, widening
from fxlower.executors.native.micro.transpose import Squares, TransposeSquares
from fxlower.ir import DType
from fxlower.ops.weight_formats import BIAS, FORMATS
from tests.executors.native.harness import HOST_ISA, fenced, runs_here

every_microkernel = pytest.mark.parametrize("micro", MICROKERNELS, ids=repr)
GENERATOR = np.random.default_rng(0)
UNITS, FEW_COLUMNS = (
    [Unit.DEPTH, Unit.ROWS, Unit.NEITHER],
    [DotProducts, CachedDotProducts, WeightedSums, RemainderColumns],
)


def loaded(routine, micro=None):
    """As a function of arrays and integers. If this processor cannot run it, the test ends once it has compiled."""
    machine = (micro or routine.micro).least_isa
    code = object_code(routine, machine)
    assert code.image
    if not runs_here(machine):
        pytest.skip(f"it compiles, but needs {machine}")
    linked = link(code)

    def call(*arguments):
        words = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(linked.address)(*words)

    return call


def numbers(dtype, *shape):
    """Whole, so that every sum is exact. Bytes take their whole range, and so does an i16 that stands for one."""
    low, high = (-9, 9) if dtype.is_float else (dtype.lowest, dtype.highest) if dtype.itemsize == 1 else (-128, 255)
    return GENERATOR.integers(low, high, shape, endpoint=True).astype(dtype.numpy)


def product(left, right):
    return left.astype(np.float64) @ right.astype(np.float64)


def as_rows(micro, left, unit):
    """The memory, its stride from row to row, and that along the depth."""
    rows, words = left.shape[0], left.shape[1] // micro.depth
    if unit is Unit.NEITHER:
        return fenced(left.repeat(2, 1).reshape(-1)[:-1] if left.size else left), 2 * words, 2
    return (fenced(left), words, 1) if unit is Unit.DEPTH else (fenced(left.T), 1, rows)


def as_panels(micro, right):
    depth, columns = right.shape[0] // micro.depth, right.shape[1]
    pitch = min(columns, micro.columns)
    padded = np.pad(right, ((0, 0), (0, -columns % pitch)))
    by_word = padded.reshape(depth, micro.depth, padded.shape[1] // pitch, pitch)
    return fenced(by_word.transpose(2, 0, 3, 1)), pitch


@pytest.mark.parametrize(
    ("micro", "unit"),
    [(m, unit) for m in MICROKERNELS for unit in UNITS if m.depth == 1 or unit is Unit.DEPTH],
    ids=str,
)
def test_a_block(micro, unit):
    multiply = loaded(MultiplyBlock(micro, unit))
    longest, wanted = max(micro.unrolling.dense), fenced(np.zeros(8, np.int64))
    shapes = itertools.product(
        range(1, 2 * micro.rows + 3), range(1, 2 * micro.vectors + 1), (0, 1, 3, 2 * longest + 1)
    )
    for number, (rows, vectors, words) in enumerate(shapes):
        columns, depth, accumulate = vectors * micro.isa.lanes, words * micro.depth, number % 3
        left, right = numbers(micro.broadcast, rows, depth), numbers(micro.packed, depth, columns)
        sums, (panels, pitch) = (
            fenced(numbers(DType.I8, rows, columns).astype(micro.accumulator.numpy)),
            as_panels(micro, right),
        )
        expected = product(left, right) + sums * bool(accumulate)
        multiply(
            *as_rows(micro, left, unit),
            rows,
            panels,
            pitch,
            words,
            vectors,
            words,
            sums,
            columns,
            accumulate,
            wanted,
            0,
        )
        np.testing.assert_array_equal(sums, expected)


@pytest.mark.parametrize(
    ("micro", "kind"),
    [(m, kind) for m in MICROKERNELS for kind in FEW_COLUMNS if m.depth == 1 or kind is not WeightedSums],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_a_few_columns(micro, kind):
    multiply, lanes = loaded(kind(micro)), micro.isa.lanes
    unit, granule = (Unit.ROWS, lanes) if kind is WeightedSums else (Unit.DEPTH, ROWS_AT_ONCE)
    counts = range(1, (2 * MOST_COLUMNS if kind is RemainderColumns else MOST_COLUMNS) + 1)
    shapes = itertools.product([*range(1, granule + 2), 53], counts, range(2 * lanes + 2))
    for number, (rows, columns, words) in enumerate(shapes):
        left, right = (
            numbers(micro.broadcast, rows, words * micro.depth),
            numbers(micro.packed, words * micro.depth, columns),
        )
        shape = (rows, columns) if kind is RemainderColumns else (columns, -(-rows // granule) * granule)
        sums, accumulate = fenced(numbers(DType.I8, *shape).astype(micro.accumulator.numpy)), number % 3
        found = sums if kind is RemainderColumns else sums.T[:rows]
        expected = product(left, right) + found * bool(accumulate)
        multiply(*as_rows(micro, left, unit), rows, fenced(right.T), words, columns, words, sums, shape[1], accumulate)
        np.testing.assert_array_equal(found, expected)


def storages(micro):
    if micro.accumulator is DType.I32:
        return [
            Plain(micro, DType.I8 if micro.packed is DType.I8 else DType.U8),
            *(Compressed(micro, each) for each in FORMATS),
        ]
    dtypes = [micro.packed] if micro.depth > 1 else [DType.F16, DType.BF16, DType.F32] * (micro.broadcast is DType.F32)
    return [Plain(micro, dtype) for dtype in dtypes]


def packed_weights(storage, columns, depth):
    """Strips, and the matrix that they stand for."""
    micro = storage.micro
    if isinstance(storage, Plain):
        stored = numbers(storage.dtype, columns, depth)
        matrix = stored.T
    else:
        (stored,) = ops.run(ops.Compress(storage.format), numbers(DType.I8, columns, depth))
        (codes,) = ops.run(ops.Int4Matmul(storage.format), np.eye(depth, dtype=np.int8), stored)
        matrix = codes + BIAS * (micro.packed is not DType.I8)
    return *ops.run(Prepack(micro.isa.lanes, micro.depth), stored), matrix


@pytest.mark.parametrize("storage", [each for micro in MICROKERNELS for each in storages(micro)], ids=repr)
def test_strips(storage):
    micro, lanes, wanted = storage.micro, storage.micro.isa.lanes, fenced(np.zeros(8, np.int64))
    streams = [loaded(StreamStrips(storage, height), micro) for height in range(1, most_streamed_rows(micro) + 1)]
    decode, multiply = loaded(DecodeStrips(storage), micro), loaded(MultiplyBlock(micro, Unit.DEPTH, in_strips=True))
    in_runs = loaded(MultiplyBlock(micro, Unit.RUNS, in_strips=True))
    paired = DecodeStrips(storage, in_pairs=True), MultiplyBlock(micro, Unit.DEPTH, in_strips=True, in_pairs=True)
    decode_pairs, multiply_pairs = (micro.multiply_pairs and loaded(each, micro) for each in paired)
    weights = functools.cache(functools.partial(packed_weights, storage))
    shapes = itertools.product(
        range(1, max(micro.rows + 2, len(streams)) + 1),
        range(1, micro.vectors + 2),
        (1, 2, 11, 12)[: 3 + bool(multiply_pairs)],
    )
    for rows, count, blocks in shapes:
        words, columns = blocks * storage.words, count * lanes
        left = numbers(micro.broadcast, rows, words * micro.depth)
        packed, matrix = weights(columns, words * micro.depth)
        expected, strips = product(left, matrix), (fenced(packed), blocks * storage.bytes, count, words)
        decoded, operand = fenced(np.zeros(columns * words, np.int32)), (fenced(left), words, 1, rows)
        streamed, tiled = (fenced(np.zeros((rows, columns), micro.accumulator.numpy)) for _ in range(2))
        decode(*strips, decoded)
        multiply(*operand, decoded, lanes, words, count, words, tiled, columns, 0, wanted, 0)
        np.testing.assert_array_equal(tiled, expected)
        runs = [[fenced(run) for run in np.split(row, blocks)] for row in left]
        addresses = fenced(np.array([[run.ctypes.data for run in row] for row in runs]))
        in_runs(
            addresses, blocks, storage.words, rows, decoded, lanes, words, count, words, tiled, columns, 1, wanted, 0
        )
        np.testing.assert_array_equal(tiled, 2 * expected)
        if multiply_pairs and words % 2 == 0:
            decode_pairs(*strips, decoded)
            multiply_pairs(*operand, decoded, lanes, words, count, words, tiled, columns, 0, wanted, 0)
            np.testing.assert_array_equal(tiled, expected)
        if rows <= len(streams):
            streams[rows - 1](*operand, *strips, streamed, columns, 0)
            np.testing.assert_array_equal(streamed, expected)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_every_instruction_set_can_multiply_every_float(kind):
    for dtype in (DType.F16, DType.BF16, DType.F32):
        assert widening(kind("generic", kind.required), dtype).broadcast is dtype


@pytest.mark.parametrize("fault", ["one too few", "another element", "a bare tuple"])
def test_a_call_with_the_wrong_arguments_is_refused(fault):
    fn = FunctionBuilder("caller", HOST_ISA)
    squares = Squares(fn.pointer_parameter("float"), 16, 0)
    TransposeSquares().call(fn, squares, squares, 1)
    arguments = {
        "one too few": (squares, squares),
        "another element": (squares, squares._replace(start=squares.start.to("i32")), 1),
        "a bare tuple": (squares, tuple(squares), 1),
    }
    with pytest.raises(TypeError, match="TransposeSquares takes"):
        TransposeSquares().call(fn, *arguments[fault])


def test_intel_servers_widen_bfloat16():
    sapphire_rapids = replace(x86.COOPER_LAKE, features=(*x86.COOPER_LAKE.features, "amx-bf16"))
    assert [for_weights(each, DType.BF16).packed for each in (x86.COOPER_LAKE, sapphire_rapids)] == [
        DType.BF16,
        DType.F32,
    ]
