"""The ops that a file can hold, by their names in it. Files outlive the classes, so nothing here follows from those."""

from typing import NamedTuple

from fxlower import ops
from fxlower.ir import Op
from fxlower.ops.weight_formats import FORMATS
from fxlower.saved.fields import (
    ARRAY,
    AXIS,
    BOOLEAN,
    DTYPE,
    ERROR,
    REAL,
    SHAPE,
    SIZE,
    TEXT,
    Field,
    for_each_axis,
    integer,
    one_of,
)


class SavedOp(NamedTuple):
    kind: type[Op]
    attributes: dict[str, Field]


def _op(kind: type[Op], /, **attributes: Field) -> SavedOp:
    return SavedOp(kind, attributes)


OPTIONAL_ATTRIBUTES = {"format"}
"""The attributes that older versions lack. The op's default then holds."""
_FORMAT = one_of({each.name: each for each in FORMATS})
_ANY_FORMAT = one_of({"plain": None, **{each.name: each for each in FORMATS}})
_POSITIVE = integer(1)
_GEOMETRY = {
    "strides": for_each_axis(_POSITIVE),
    "padding": for_each_axis(for_each_axis(integer(0), 2)),
    "dilations": for_each_axis(_POSITIVE),
}

PLAIN_OPS = {
    "constant": _op(ops.Constant, array=ARRAY),
    "iota": _op(ops.Iota, size=SIZE),
    "dim_value": _op(ops.DimValue, dim=SIZE),
    "cast": _op(ops.Cast, dtype=DTYPE),
    "bitcast": _op(ops.Bitcast, dtype=DTYPE),
    "check": _op(ops.Check, error=ERROR, message=TEXT),
    "elementwise": _op(ops.Elementwise, function=one_of(ops.FUNCTIONS.keys())),
    "where": _op(ops.Where),
    "reshape": _op(ops.Reshape, shape=SHAPE),
    "transpose": _op(ops.Transpose, permutation=for_each_axis(AXIS)),
    "broadcast": _op(ops.Broadcast, shape=SHAPE),
    "slice": _op(ops.Slice, axis=AXIS, start=SIZE, size=SIZE, step=integer(-(1 << 63), (1 << 63) - 1)),
    "concat": _op(ops.Concat, axis=AXIS),
    "pad": _op(ops.Pad, widths=for_each_axis(for_each_axis(SIZE, 2))),
    "take": _op(ops.Take, axis=AXIS),
    "gather": _op(ops.Gather, axis=AXIS),
    "scatter": _op(ops.Scatter, axis=AXIS, combine=one_of(["replace", "add", "mul", "min", "max"])),
    "reduce": _op(ops.Reduce, kind=one_of(["sum", "prod", "min", "max"]), axes=for_each_axis(AXIS)),
    "arg_reduce": _op(ops.ArgReduce, kind=one_of(["min", "max"]), axis=AXIS),
    "scan": _op(ops.Scan, kind=one_of(["sum", "prod"]), axis=AXIS),
    "topk": _op(ops.Topk, axis=AXIS, k=SIZE, largest=BOOLEAN),
    "matmul": _op(ops.Matmul),
    "conv": _op(ops.Conv, **_GEOMETRY, groups=_POSITIVE, transposed=BOOLEAN),
    "pool": _op(ops.Pool, **_GEOMETRY, kind=one_of(["max", "sum"]), window=for_each_axis(_POSITIVE)),
    "sigmoid": _op(ops.Sigmoid),
    "gelu": _op(ops.Gelu, approximate=BOOLEAN),
    "softmax": _op(ops.Softmax, axis=AXIS),
    "layer_norm": _op(ops.LayerNorm, eps=REAL),
    "rms_norm": _op(ops.RmsNorm, eps=REAL),
    "attention": _op(ops.Attention, scale=REAL, causal=BOOLEAN, may_round=BOOLEAN),
    "quantize": _op(ops.Quantize),
    "int_matmul": _op(ops.IntMatmul),
    "compress": _op(ops.Compress, format=_FORMAT),
    "int4_matmul": _op(ops.Int4Matmul, format=_FORMAT),
    # Since version 2.
    "running_extreme": _op(ops.RunningExtreme, kind=one_of(["min", "max"]), axis=AXIS),
    "segment_sum": _op(ops.SegmentSum),
    "attention_with_normalizer": _op(ops.AttentionWithNormalizer, scale=REAL, causal=BOOLEAN),
    "attention_gradients": _op(ops.AttentionGradients, scale=REAL, causal=BOOLEAN),
    "quantized_conv": _op(ops.QuantizedConv, **_GEOMETRY, window=for_each_axis(_POSITIVE)),
    # Since version 3.
    "slice_scatter": _op(ops.SliceScatter, axis=AXIS, start=SIZE, size=SIZE, step=_POSITIVE),
    "quantize_twice": _op(ops.QuantizeTwice),
    "sparse_matmul": _op(ops.SparseMatmul, format=_ANY_FORMAT),
    "grouped_matmul": _op(ops.GroupedMatmul, format=_ANY_FORMAT),
    "image_conv": _op(ops.ImageConv, **_GEOMETRY, window=for_each_axis(_POSITIVE), is_signed=BOOLEAN),
    "fourier": _op(ops.Fourier, kind=one_of(["forward", "inverse", "of_real", "to_real"]), axis=AXIS, length=SIZE),
}
HOST_OPS: dict[str, type[Op]] = {
    "item": ops.Item,
    "nonzero": ops.Nonzero,
    "cond": ops.Cond,
    "while": ops.Loop,
}
"""The ops that bind symbols or hold graphs, so the writer and the reader have code for each.

A count is since version 3.
"""
