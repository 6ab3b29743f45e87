"""`python -m fxlower --self-test`: each kind of native kernel, on this machine, against the ops' definitions."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fxlower import ops
from fxlower.executors.choice import executor_named
from fxlower.executors.protocol import Executor
from fxlower.ir import Array, Builder, DType, Graph, Op, parse_type
from fxlower.ops import Tensor
from fxlower.pipeline.stages import Settings, run_stages
from fxlower.planning.plans import Planner
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.preparation import Weights
from fxlower.runtime.steps import LoadedPlan, Surroundings

_SIZES = {"n": 37}
_THREADS = 1, 3
_TOLERANCE = 1e-4


class Case(NamedTuple):
    build: Callable[..., list[Tensor]]
    inputs: str
    frozen: tuple[int, ...] = ()


def _each(*candidates: Op) -> Callable[..., list[Tensor]]:
    return lambda x, *others: [result for op in candidates for result in x.apply_for_all(op, *others)]


def _functions(x: Tensor, y: Tensor) -> list[Tensor]:
    rows = ops.FUNCTIONS.items()
    return [x.map(name, *[y] * (row.arity - 1)) for name, row in rows if x.dtype in row.dtypes]


def _movement(x: Tensor, at: Tensor) -> list[Tensor]:
    joined = ops.concat([x.pad([(0, 0), (1, 2)], 5), x.slice(1, 42, 15, -3)], 1)
    return [x.swap_axes(0, 1), joined, x.take(1, at), x.scatter(0, at.unsqueeze(1), x, "add")]


def _convolution(x: Tensor, weight: Tensor) -> list[Tensor]:
    groups = x.shape[3] // weight.shape[1]
    convs = (ops.Conv((stride,) * 2, ((1, 1),) * 2, (1, 1), groups) for stride in (1, 2))
    return [x.move_axis(3, 1).apply(op, weight).move_axis(1, 3) for op in convs]


def _linear(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [rows @ weight.swap_axes(0, 1) for rows in (x, x.slice(0, 0, 1))]


def _integer_products(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [x.apply(ops.IntMatmul(), weight), x.apply(ops.Int4Matmul(), weight.apply(ops.Compress()))]


def _attention(q: Tensor, k: Tensor) -> list[Tensor]:
    op = ops.Attention(0.05, causal=True)
    return [q.apply(op, k, k), q.slice(2, 0, 1).apply(ops.Attention(0.05), k, k)]


_CASTS = DType.F16, DType.BF16, DType.F64, DType.I32, DType.U8, DType.BOOL
CASES = {
    "float functions": Case(_functions, "f32[n] f32[n]"),
    "integer functions": Case(_functions, "i32[n] i32[n]"),
    "casts": Case(lambda x: [(x / (x.map("floor") * 1e-3)).cast(each) for each in _CASTS], "f32[n]"),
    "movement and indexing": Case(_movement, "f32[n,43] i64[n]"),
    "reductions": Case(_each(ops.Reduce("sum", (0,)), ops.Reduce("max", (1,)), ops.ArgReduce("min", 1)), "f32[n,9000]"),
    "norms": Case(_each(ops.Softmax(1), ops.RmsNorm(1e-5), ops.Gelu()), "f32[n,301]"),
    "scans and sorts": Case(_each(ops.Scan("sum", 1), ops.Topk(1, 301, True), ops.Topk(1, 3, False)), "f32[n,301]"),
    "float32 products": Case(_linear, "f32[n,200] f32[150,200]"),
    "float64 products": Case(_linear, "f64[n,20] f64[50,20]"),
    "shallow products": Case(_linear, "f32[100,22] f32[70,22]", (1,)),
    "packed bfloat16 products": Case(_linear, "bf16[n,200] bf16[150,200]", (1,)),
    "packed integer products": Case(_integer_products, "i8[n,128] i8[150,128]", (1,)),
    "quantising": Case(lambda x: x.map("round").apply_for_all(ops.Quantize()), "f32[n,70]"),
    "convolutions": Case(_convolution, "f32[1,9,n,32] f32[32,32,3,3]"),
    "depthwise convolutions": Case(_convolution, "f32[1,9,n,20] f32[20,1,3,3]"),
    "attention": Case(_attention, "f32[1,4,n,24] f32[1,2,150,24]"),
}


def results() -> Iterator[tuple[str, bool]]:
    """Each case's name, and whether it passed."""
    native, definition, generator = executor_named("native"), executor_named("numpy"), np.random.default_rng(0)
    for name, case in CASES.items():
        builder = Builder()
        inputs = [Tensor(builder, builder.input(parse_type(each, builder.sizes))) for each in case.inputs.split()]
        graph = builder.finish(each.value for each in case.build(*inputs))
        kinds = [(each.dtype.is_float, each.type.concrete(_SIZES)) for each in inputs]
        arrays = [
            (generator.standard_normal(kind.shape) * (1 if is_float else 20)).astype(kind.dtype)
            for is_float, kind in kinds
        ]
        expected, *_ = _run(graph, definition, arrays, ())
        found = _run(graph, native, arrays, case.frozen)
        yield name, all(_agree(*pair) for each in found for pair in zip(each, expected, strict=True))


def _run(graph: Graph, executor: Executor, arrays: list[Array], frozen: tuple[int, ...]) -> Iterator[list[Array]]:
    """The results for each number of threads."""
    plan = Planner(executor).plan(
        run_stages(graph, Settings(executor, weights=Weights({at: arrays[at] for at in frozen})))
    )
    for threads in _THREADS:
        yield LoadedPlan(plan, Surroundings(Arrays(threads), ()))(arrays, dict(_SIZES))


def _agree(result: Array, expected: Array) -> bool:
    if not DType.of(expected).is_float:
        return np.array_equal(result, expected)
    return np.allclose(result.astype(np.float64), expected.astype(np.float64), _TOLERANCE, _TOLERANCE, equal_nan=True)
