"""Every pure op, on every executor, against eager PyTorch. A new op fails here until it has a sample and an oracle."""

import math

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from fxlower import ops
from fxlower.frontend.lowering import TORCH_DTYPES
from fxlower.ir import CompilerBug, DType, Op, dims
from fxlower.ops import FUNCTIONS, scalar_math
from fxlower.ops.weight_formats import FORMATS, INT4_64
from tests.ops.oracles import ORACLES
from tests.support import core_graph, run_core

N = 5
"""The value of the symbol `n`."""
GEOMETRY = (2, 1), ((1, 0), (2, 2)), (1, 2)


def applied(*candidates):
    return lambda x, *others: [x.apply(op, *others) for op in candidates]


def fourier(real, imag):
    length, parts = real.shape[1], [each / 16 for each in (real, imag)]
    lengths = {"forward": length, "inverse": length, "of_real": length, "to_real": 2 * length - 1}
    return [
        ops.emit(real.builder, ops.Fourier(kind, 1, n), *parts[: 1 + (kind != "of_real")])
        for kind, n in lengths.items()
    ]


def every_dtype(function):
    row = FUNCTIONS[function]
    dtypes = sorted(map(str, row.dtypes))

    def build(*operands):
        return [
            operands[at].map(function, *operands[at + 1 : at + row.arity]) for at in range(0, len(operands), row.arity)
        ]

    return build, *(f"{dtype}{shape}" for dtype in dtypes for shape in ["[n,19]", "[19]"][: row.arity])


def quantized_conv(x, rows):
    return x.map("round").apply(ops.QuantizedConv(*GEOMETRY, (3, 2)), *rows.map("round").apply_for_all(ops.Quantize()))


def image_conv(x, rows, scales):
    operands = {True: x, False: x.map("abs")}.items()
    return [each.apply(ops.ImageConv(*GEOMETRY, (3, 2), is_signed), rows, scales) for is_signed, each in operands]


def quantize_twice(x):
    """Rows after the second have one massive value."""
    is_massive = (ops.iota(x.builder, x.shape[0]) > 1).unsqueeze(1) & ops.iota(x.builder, 192).eq(7)
    return is_massive.where(x.like(30000), x.map("round")).apply_for_all(ops.QuantizeTwice())


def sparse_matmul(rows, codes, scales):
    few = (scales > 3).where(scales, 0)
    return [rows.apply(ops.SparseMatmul(), codes, few), rows.apply(ops.SparseMatmul(INT4_64), compressed(codes), few)]


def compressed(codes, form=INT4_64):
    return codes.apply(ops.Compress(form))


def grouped_matmul(x, matrices, rows, codes, ends):
    blocks = codes.reshape([76, 64]).apply(ops.Compress()).reshape([4, 19, 36])
    plain = [a.apply(ops.GroupedMatmul(), b, ends) for a, b in ((x / 8, matrices), (rows, codes))]
    return [*plain, rows.apply(ops.GroupedMatmul(INT4_64), blocks, ends)]


def attention_gradients(grad, q, k, v):
    result, normalizer = q.apply_for_all(ops.AttentionWithNormalizer(0.1), k, v)
    return grad.apply_for_all(ops.AttentionGradients(0.1), normalizer, (grad * result).reduce("sum", [3]), q, k, v)


SAMPLES = {
    **{function: every_dtype(function) for function in FUNCTIONS},
    "constant": (lambda x: ops.constant(x.builder, np.arange(6.0).reshape(2, 3).T), "f32[n]"),
    "iota": (lambda x: ops.iota(x.builder, 2 * x.shape[0]), "f32[n]"),
    "dim_value": (lambda x: ops.scalar(x.builder, dims.floor_div(1 - x.shape[0], 3), DType.I64), "f32[n]"),
    "cast": (lambda x, i: [t.cast(d) for t in (x.map("abs"), i) for d in TORCH_DTYPES], "f32[n,7]", "i64[n,7]"),
    "bitcast": (applied(ops.Bitcast(DType.I32)), "f32[n]"),
    "check": (lambda x: x.eq(x).check(IndexError, "never") or x, "i64[n]"),
    "where": (lambda c, a, b: c.where(a, b), "bool[n,1]", "bf16[3]", "bf16[]"),
    "reshape": (lambda x: x.reshape((2, x.shape[0], 3)), "f32[n,6]"),
    "transpose": (lambda x: x.transpose((2, 0, 1)), "i16[n,2,3]"),
    "broadcast": (lambda x: x.broadcast((2, x.shape[0], 3)), "bool[n,1]"),
    "slice": (lambda x: [x.slice(0, x.shape[0] - 1, 2, -2), x.slice(1, 1, 3), x.slice(1, 9, 0)], "f32[n,4]"),
    "as_strided": (lambda x: x.apply(ops.AsStrided((x.shape[0] - 3, 3, 2), (1, 0, 3))), "f32[n]"),
    "concat": (lambda *parts: ops.concat(parts, 1), "f32[2,n]", "f32[2,0]", "f32[2,3]"),
    "pad": (lambda x: x.pad([(1, 0), (x.shape[0], 2)], -1.5), "f32[n,3]"),
    "take": (lambda x, i: x.take(1, i), "f32[2,n,3]", "i64[4,2]"),
    "gather": (lambda x, i: x.gather(0, i), "f32[n,3]", "i64[7,3]"),
    "scatter": (
        applied(*(ops.Scatter(0, combine) for combine in ("replace", "add", "mul", "min", "max"))),
        *("f32[n,3]", "i64[9,1]", "f32[9,3]"),
    ),
    "slice_scatter": (lambda x, y: x.with_slice(y, 1, 1, 2), "f32[n,7]", "f32[n,3]"),
    "reduce": (
        applied(*(ops.Reduce(kind, axes) for kind in ("sum", "prod", "min", "max") for axes in ((0, 2), (1,)))),
        "f32[2,n,3]",
    ),
    "arg_reduce": (applied(ops.ArgReduce("min", 0), ops.ArgReduce("max", 1)), "f32[n,19]"),
    "scan": (applied(ops.Scan("sum", 0), ops.Scan("prod", 1)), "f32[n,4]"),
    "topk": (applied(ops.Topk(0, 3, largest=True), ops.Topk(1, 19, largest=False)), "i32[n,19]"),
    "matmul": (lambda a, b: [a @ b, a.cast(DType.BF16) @ b.cast(DType.BF16)], "f32[2,1,n,7]", "f32[3,7,19]"),
    "conv": (applied(ops.Conv(*GEOMETRY, 2)), "f32[2,4,n,8]", "f32[6,2,3,2]"),
    "conv transposed": (applied(ops.Conv(*GEOMETRY, 2, transposed=True)), "f32[2,4,n,8]", "f32[4,3,3,2]"),
    "pool": (applied(*(ops.Pool(*GEOMETRY, kind, (2, 3)) for kind in ("max", "sum"))), "f32[2,3,n,8]"),
    "quantize": (lambda x: x.map("round").apply_for_all(ops.Quantize()), "f32[n,70]"),
    "quantize_twice": (quantize_twice, "f32[n,192]"),
    "sparse_matmul": (sparse_matmul, "i8[8,n,64]", "i8[19,64]", "f32[8,n,1]"),
    "int_matmul": (applied(ops.IntMatmul()), "i8[2,n,7]", "i8[19,7]"),
    "int4_matmul": (
        lambda a, b: [a.apply(ops.Int4Matmul(form), compressed(b, form)) for form in FORMATS],
        "i8[n,128]",
        "i8[19,128]",
    ),
    "grouped_matmul": (grouped_matmul, "f32[n,64]", "f32[4,19,64]", "i8[n,64]", "i8[4,19,64]", "i64[4]"),
    "image_conv": (image_conv, "f32[2,4,n,8]", "i8[19,24]", "f32[19,1]"),
    "quantized_conv": (quantized_conv, "f32[2,4,n,8]", "f32[19,24]"),
    "running_extreme": (applied(ops.RunningExtreme("min", 0), ops.RunningExtreme("max", 1)), "f32[5,19]"),
    "segment_sum": (applied(ops.SegmentSum()), "f32[n,19]", "i64[4]"),
    "fourier": (fourier, "f32[3,n,4]", "f32[3,n,4]"),
    "attention_gradients": (attention_gradients, "f32[2,4,n,3]", "f32[2,4,n,8]", "f32[2,2,7,8]", "f32[2,2,7,3]"),
    "sigmoid": (applied(ops.Sigmoid()), "f32[n,19]"),
    "gelu": (applied(ops.Gelu(), ops.Gelu(approximate=True)), "f32[n,19]"),
    "softmax": (applied(ops.Softmax(0), ops.Softmax(1)), "f32[n,19]"),
    "layer_norm": (applied(ops.LayerNorm(1e-5)), "f32[n,19]", "f32[19]", "f32[19]"),
    "rms_norm": (applied(ops.RmsNorm(1e-5)), "f32[n,19]"),
    "attention": (
        applied(ops.Attention(0.1), ops.Attention(0.1, causal=True)),
        *("f32[2,4,n,8]", "f32[2,2,7,8]", "f32[2,2,7,3]", "f32[2,1,1,7]"),
    ),
}


def op_types(base=Op):
    """The classes that nothing derives from."""
    return {leaf for each in base.__subclasses__() for leaf in op_types(each)} or {base}


def random_tensor(kind):
    shape = kind.concrete({"n": N}).shape
    values = torch.randn(shape) * 2 if kind.dtype.is_float else torch.randint(-3, 9, shape)
    return (values > 2 if kind.dtype is DType.BOOL else values).to(TORCH_DTYPES[kind.dtype])


@pytest.mark.parametrize("name", SAMPLES)
def test_executor_agrees_with_torch(name, executor):
    graph = core_graph(*SAMPLES[name])
    assert name.split()[0] in {node.op.name for node in graph.nodes}
    inputs = [random_tensor(value.type) for value in graph.inputs]
    got = run_core(graph, *inputs, executor=executor, n=N)
    assert [each.shape for each in got] == [value.type.concrete({"n": N}).shape for value in graph.outputs]
    torch.testing.assert_close(got, tree_leaves(ORACLES[name](*inputs)), equal_nan=True)


def test_every_op_that_an_executor_can_meet_has_a_sample():
    sampled = {type(node.op) for sample in SAMPLES.values() for node in core_graph(*sample).nodes}
    ours = {each for each in op_types() if each.is_pure and each.__module__.startswith("fxlower.ops")}
    assert sampled == ours - {ops.TensorStaticInfoCast} | {ops.Quantize}


def test_the_core_set_stays_small():
    """Like an executor's own ops, those of bufferisation are no part of it: no lowering, rule or file meets them."""
    core = {each for each in op_types() if each.__module__.startswith("fxlower.ops")}
    core -= {ops.OnFailure, ops.Snapshot, ops.Update}
    primitives = {each for each in core if not issubclass(each, ops.Composite | ops.Elementwise)}
    assert len(primitives) + len(FUNCTIONS) <= 72


def test_a_value_that_drifts_from_its_type_is_caught(monkeypatch):
    monkeypatch.setattr(ops.Reshape, "compute", lambda self, out, x: x.reshape(-1))
    with pytest.raises(CompilerBug, match="computed"):
        run_core(core_graph(lambda x: x.reshape((3, 2)), "f32[2,3]"), torch.ones(2, 3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_accurate_to_its_last_digits(dtype):
    tails = np.geomspace(1e-30, 30, 500)
    x = np.concatenate([np.linspace(-7, 7, 5001), tails, -tails, [np.inf, -np.inf, np.nan]]).astype(dtype)
    np.testing.assert_allclose(scalar_math.erf(x), [math.erf(each) for each in x], rtol=3 * np.finfo(dtype).eps)
