"""Templates for attention and its gradients."""

from __future__ import annotations

from dataclasses import replace

from fxlower import ops
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable
from fxlower.executors.native.expr.elements import Accumulator, Apply, Expr, Load, bounded, literal, substitute
from fxlower.executors.native.expr.index import ONE, ZERO, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.attention import Heads, Narrowed, TiledAttention
from fxlower.executors.native.kernels.attention_gradients import AttentionGradients, Side
from fxlower.executors.native.kernels.few_queries import FewQueryAttention
from fxlower.executors.native.kernels.kernel import Choice, Kernel
from fxlower.executors.native.kernels.packing import Epilogue, Matrix, Packer, Staged
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.table import for_weights
from fxlower.executors.native.schedule.templates import Memory, Sketch, is_at_most, own_kernels, result
from fxlower.ir import DType, dims

_Stored = tuple[Expr, Expr | None]
"""An element of the keys or the values in memory, and any scale of its row."""


@own_kernels.register
def _(op: ops.Attention, memory: Memory, out: Indexable, *operands: Indexable) -> list[Sketch]:
    return [_sketch(op, memory, out, *operands)]


@own_kernels.register
def _(
    op: ops.AttentionWithNormalizer, memory: Memory, out: Indexable, _: Indexable, *operands: Indexable
) -> list[Sketch]:
    return [_sketch(op, memory, out, *operands)]


def _sketch(
    op: ops.Attending, memory: Memory, out: Indexable, q: Indexable, k: Indexable, v: Indexable, *mask: Indexable
) -> Sketch:
    head, heads = ix.variable("h", ix.product(q.shape[:2]))
    (query, i), (key, j) = ix.variable("i", q.shape[2]), ix.variable("j", k.shape[2])
    (feature, e), (value_feature, f) = ix.variable("e", q.shape[3]), ix.variable("f", v.shape[3])
    image, query_head = ix.unflatten(heads, q.shape[:2])
    group = query_head if q.shape[1] == k.shape[1] else query_head * k.shape[1] // q.shape[1]
    is_few = isinstance(op, ops.Attention) and is_at_most(query.extent, tuning.MOST_SEPARATE_QUERIES)
    keys = _as_stored(memory, k[image, group, j, e], key, feature, is_few)
    values = _as_stored(memory, v[image, group, j, f], key, value_feature, is_few)
    scaled = q[image, query_head, i, e].widened() * op.scale
    bias = mask[0][image, query_head, i, j] if mask else None
    place = result(out.dtype, (heads * query.extent + i) * value_feature.extent + f)
    axes = head, query, key, feature, value_feature
    members = (q.shape[1].constant or 1) // k.shape[1].constant if k.shape[1].constant else 1
    return Sketch(_attention, (*axes, scaled, keys, values, bias, place, op, members, memory.isa))


def _as_stored(memory: Memory, element: Expr, key: Var, feature: Var, is_few: bool) -> _Stored:
    """A cache that is held in 16 bits, or in 8 with a scale for each row, is read as it lies."""
    product = memory.as_arithmetic(element)
    if isinstance(product, Apply) and product.function == "mul":
        for codes, scale in (product.operands, product.operands[::-1]):
            codes = _before_widening(memory, codes)
            if codes.dtype is DType.I8 and memory.strides(scale, feature) == [ZERO]:
                return memory.in_place(codes, key, feature, unit=feature), substitute(scale, feature, ZERO)
    if (narrow := _before_widening(memory, element)).dtype.is_half:
        element = narrow
    return memory.in_place(element, key, feature, unit=feature if is_few else None), None


def _before_widening(memory: Memory, element: Expr) -> Expr:
    cast = memory.as_arithmetic(element)
    if isinstance(cast, Apply) and cast.function == "cast" and cast.dtype is DType.F32:
        return cast.operands[0]
    return element


def _attention(
    head: Var,
    query: Var,
    key: Var,
    feature: Var,
    value_feature: Var,
    scaled: Expr,
    stored_keys: tuple[Load, Expr | None],
    stored_values: tuple[Load, Expr | None],
    bias: Expr | None,
    out: Load,
    op: ops.Attending,
    members: int,
    isa: Isa,
) -> Kernel:
    (keys, key_scale), (values, value_scale) = stored_keys, stored_values
    matrices = Matrix.of(keys, key, feature), Matrix.of(values, value_feature, key)
    heads = Heads(head, query.extent, key.extent, feature.extent, value_feature.extent, *matrices, op.causal)
    addend = bias or literal(0, DType.F32)
    few = FewQueryAttention(heads, query, feature, scaled, key, addend, value_feature, out, key_scale, value_scale)
    few = few.sharing_keys(members) if members > 1 else few
    if isinstance(op, ops.Attention) and is_at_most(query.extent, tuning.MOST_SEPARATE_QUERIES):
        return few
    mask = None if bias is None else Packer.of(bias, key, query, whole_windows=False)
    total = Accumulator(query.index + value_feature.index)
    epilogue = Epilogue.of(out, total, value_feature, query, transposed=True)
    staged = _staged(*stored_keys, key, feature), _staged(*stored_values, key, value_feature)
    tiled = TiledAttention(heads, Packer.of(scaled, feature, query), mask, epilogue, *staged)
    if not isinstance(op, ops.Attention):
        return replace(tiled, normalizers=result(DType.F32, head.step * query.extent, 1))
    narrow = for_weights(isa, DType.BF16)
    if op.may_round and narrow.depth == 2 and not is_at_most(key.extent, tuning.MOST_WIDE_KEYS):
        narrowed = _narrowed(narrow, _widened(*stored_values), key, value_feature)
        tiled = replace(tiled, staged_values=None, narrowed=narrowed)
    may_be_few = query.extent.constant is None and heads.key.depth_stride == heads.value.row_stride == ONE
    return Choice(query.extent, tuning.MOST_SEPARATE_QUERIES, few, tiled) if may_be_few else tiled


def _widened(stored: Load, scale: Expr | None) -> Expr:
    return stored.cast(DType.F32) if scale is None else stored.cast(DType.F32) * scale


def _staged(stored: Load, scale: Expr | None, key: Var, feature: Var) -> Staged | None:
    """Widening a vector at a time costs less than widening each element as it is broadcast."""
    if scale is None and (stored.dtype is DType.F32 or stored.offset.stride(feature) != ONE):
        return None
    return Staged(Packer.of(_widened(stored, scale), feature, key, along_depth=True))


def _narrowed(micro: Microkernel, values: Expr, key: Var, value_feature: Var) -> Narrowed:
    pair, zero = Var("pair", key.extent), literal(0, values.dtype)
    numbers = pair.index * 2, pair.index * 2 + 1
    halves = [bounded([each], [key.extent], substitute(values, key, each), zero).cast(DType.BF16) for each in numbers]
    return Narrowed(micro, Packer(Apply("word", DType.I32, halves), (value_feature,), (pair,), along_depth=True))


@own_kernels.register
def _(op: ops.AttentionGradients, memory: Memory, *tensors: Indexable) -> list[Sketch]:
    grad, normalizer, expectation, q, k, v, *mask = tensors[3:]
    members = ix.size(dims.floor_div(q.shape[1].as_dim(), dims.maximum(k.shape[1].as_dim(), 1)))
    axes, (groups, member, i, j, e, f) = zip(
        *map(ix.variable, "ghijef", (ix.product(k.shape[:2]), members, q.shape[2], *k.shape[2:], v.shape[3])),
        strict=True,
    )
    image, group = ix.unflatten(groups, k.shape[:2])
    query = image, group * members + member, i
    keys = memory.in_place(k[image, group, j, e], axes[3], axes[4])
    values = memory.in_place(v[image, group, j, f], axes[3], axes[5])
    rows = q[(*query, e)] * op.scale, grad[(*query, f)]
    statistics = normalizer[(*query, ix.ZERO)], expectation[(*query, ix.ZERO)]
    return [Sketch(_gradients, (op, axes, rows, (keys, values), statistics, mask[0][(*query, j)] if mask else None))]


def _gradients(
    op: ops.AttentionGradients,
    axes: tuple[Var, ...],
    rows: tuple[Expr, Expr],
    stored: tuple[Load, Load],
    statistics: tuple[Expr, Expr],
    bias: Expr | None,
) -> Kernel:
    group, member, query, key, *features = axes

    def side(number: int, feature: Var) -> Side:
        out = result(DType.F32, (group.step * key.extent + key.step) * feature.extent + feature.step, 1 + number)
        return Side(
            feature.extent,
            Packer.of(rows[number], feature, query, whole_windows=False),
            Packer.of(rows[number], query, feature, whole_windows=False),
            Matrix.of(stored[number], key, feature),
            Epilogue.of(out, Accumulator(key.index + feature.index), key, feature, transposed=False),
        )

    place = (group.step * member.extent + member.step) * query.extent + query.step
    out, total = (
        result(DType.F32, place * features[0].extent + features[0].step),
        Accumulator(query.index + features[0].index),
    )
    of_queries = Epilogue.of(out, total * op.scale, features[0], query, transposed=True)
    mask = None if bias is None else Packer.of(bias, key, query, whole_windows=False)
    sides = side(0, features[0]), side(1, features[1])
    return AttentionGradients(group, member, query, key.extent, *sides, mask, *statistics, of_queries, op.causal)
