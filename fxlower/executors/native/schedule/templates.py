"""Fits the ops that have kernels of their own to those kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any, Generic, Protocol, TypeVar

from fxlower import ops
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable, replaced
from fxlower.executors.native.expr.elements import (
    Accumulator,
    Apply,
    Expr,
    Fold,
    Load,
    bounded,
    literal,
    split_folds,
    substitute,
)
from fxlower.executors.native.expr.index import ONE, Index, Lookup, Point, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.attention import FewQueryAttention, Heads, Narrowed, TiledAttention
from fxlower.executors.native.kernels.gemm import Factors, Forms, product_kernel
from fxlower.executors.native.kernels.kernel import Choice, Kernel
from fxlower.executors.native.kernels.loops import Copy, Loop, RunningTotal, Verify, loop_over
from fxlower.executors.native.kernels.packing import Epilogue, Matrix, Packer
from fxlower.executors.native.kernels.prepacked import PrepackedFactors, prepacked_kernel
from fxlower.executors.native.micro.descriptor import Microkernel
from fxlower.executors.native.micro.gemv import MOST_COLUMNS
from fxlower.executors.native.micro.table import for_weights
from fxlower.ir import Dim, DType, Op, dims
from fxlower.passes import lowering


@dataclass(frozen=True)
class Sketch:
    """A kernel whose terms still hold reads. Once they are resolved, `build(*arguments)` makes it."""

    build: Callable[..., Kernel]
    arguments: tuple[Any, ...]


class Memory(Protocol):
    """What the scheduler tells a template about its operands."""

    @property
    def isa(self) -> Isa: ...

    def is_input(self, tensor: Indexable) -> bool:
        """Whether its memory is the caller's."""

    def is_stored(self, element: Expr) -> bool:
        """Whether it lies in memory in any case, looking through views."""

    def as_formula(self, element: Expr) -> Expr | None:
        """In terms of the graph's inputs, if it is a little arithmetic on those alone, as a dequantised weight is."""

    def leading_read(self, formula: Expr) -> Expr:
        """Its read of the largest tensor."""

    def strides(self, element: Expr, *variables: Var) -> list[Index | None]:
        """How far apart in memory the element's steps along each variable lie, looking through views."""

    def in_place(self, element: Expr, *variables: Var, unit: Var | None = None, granule: int = 1) -> Expr:
        """Arrange that the element is a load with fixed strides along the variables.

        That along `unit` is 1, and the others are multiples of `granule`.
        """

    def in_place_if_strided(self, element: Expr, var: Var) -> None:
        """Have the element's tensor stored, unless its steps along the variable are consecutive already."""


def result(dtype: DType, offset: Index, number: int = 0) -> Load:
    """A kernel's first buffers are those that it writes."""
    return Load(number, dtype, offset)


def all_points(tensor: Indexable, name: str = "i") -> tuple[Var, Index, Point]:
    var, offset = ix.variable(name, tensor.numel)
    return var, offset, ix.unflatten(offset, tensor.shape)


Operands = TypeVar("Operands")


@dataclass(frozen=True)
class Contraction(Generic[Operands]):
    """A product before its epilogue is known."""

    build: Callable[[Isa, Operands, Load, Expr], Kernel]
    """Also takes the place that is written, and the value for it."""
    operands: Operands
    offset: Index
    """Of an element of the result, in the operands' variables."""
    accumulator: Expr
    """What stands for that element in the epilogue."""

    def kernel(self, isa: Isa, var: Var, epilogue: Expr) -> Kernel:
        """`epilogue` is the value to store at each offset `var`."""
        value = substitute(epilogue, var, self.offset)
        return self.build(isa, self.operands, result(epilogue.dtype, self.offset), value)


def product(forms: Forms, offset: Index, dtype: DType = DType.F32) -> Contraction[Forms]:
    factors = forms.general or forms.few_columns
    assert factors is not None
    return Contraction(product_kernel, forms, offset, Accumulator(factors.row.index + factors.column.index, dtype))


def matmul(op: ops.Matmul, memory: Memory, out: Indexable, a: Indexable, b: Indexable) -> Contraction[Forms]:
    # When every batch meets the same right operand, the batches are just more rows.
    batch_rank = 0 if ix.product(b.shape[:-2]) == ONE else len(out.shape) - 2
    batch_shape, left_shape = out.shape[:batch_rank], out.shape[batch_rank:-1]
    (batch, batches), (depth, k) = ix.variable("b", ix.product(batch_shape)), ix.variable("k", a.shape[-1])
    (left, m), (right, n) = ix.variable("m", ix.product(left_shape)), ix.variable("n", out.shape[-1])
    point = ix.unflatten(batches, batch_shape) + ix.unflatten(m, left_shape)
    from_a, from_b = a[(*point, k)], b[(*point[:-1], k, n)]
    offset = (batches * left.extent + m) * right.extent + n
    formula = None if batch_rank else memory.as_formula(from_b)
    strides = memory.strides(from_b if formula is None else memory.leading_read(formula), depth, right)

    def streaming_b() -> Factors:
        broadcast = formula or memory.in_place(from_b, right, depth)
        return Factors(batch, right, left, depth, broadcast, from_a, transposed=True)

    def streaming_a() -> Factors:
        broadcast = memory.in_place(from_a, left, depth)
        return Factors(batch, left, right, depth, broadcast, formula or from_b, transposed=right.extent == ONE)

    if formula is not None and strides[0] != ONE:
        return product(Forms(streaming_a(), None), offset)
    if _is_at_most(left.extent, MOST_COLUMNS):
        return product(Forms(None, streaming_b()), offset)
    if right.extent == ONE:
        return product(Forms(None, streaming_a()), offset)
    # The operand whose rows are consecutive along the depth streams best, and a linear layer's weight is such.
    general = (
        streaming_b()
        if strides[0] == ONE and not _is_at_most(right.extent, tuning.FEWEST_STREAMED_ROWS - 1)
        else streaming_a()
    )
    is_streamable = formula is not None or (ONE in strides and None not in strides and memory.is_stored(from_b))
    return product(Forms(general, streaming_b() if left.extent.constant is None and is_streamable else None), offset)


def _linear_axes(out: Indexable, x: Indexable) -> tuple[Var, Var, Var, Expr, Index]:
    """For rows times a matrix: the row, the column and the depth, x's element, and the result's offset."""
    (row, m), (column, n) = ix.variable("m", ix.product(out.shape[:-1])), ix.variable("n", out.shape[-1])
    depth, k = ix.variable("k", x.shape[-1])
    return row, column, depth, x[(*ix.unflatten(m, out.shape[:-1]), k)], m * column.extent + n


def int_matmul(op: ops.IntMatmul, memory: Memory, out: Indexable, a: Indexable, b: Indexable) -> Contraction[Forms]:
    """The operands have a microkernel's dtypes and whole words, and `b` is the one to broadcast."""
    left, right, depth, from_a, offset = _linear_axes(out, a)
    from_b = b[[ix.ZERO if right.extent == ONE else right.index, depth.index]]
    formula = memory.as_formula(from_b)
    if formula is None or memory.strides(memory.leading_read(formula), depth) != [ONE]:
        formula = memory.in_place(from_b, right, depth, unit=depth, granule=4 // b.dtype.itemsize)
    factors = Factors(Var("b", ONE), right, left, depth, formula, from_a, transposed=True)
    is_few, may_be_few = _is_at_most(left.extent, MOST_COLUMNS), left.extent.constant is None
    return product(Forms(None if is_few else factors, factors if is_few or may_be_few else None), offset, out.dtype)


def prepacked_matmul(
    op: lowering.PrepackedMatmul, memory: Memory, out: Indexable, x: Indexable, strips: Indexable
) -> Contraction[PrepackedFactors]:
    row, column, depth, element, offset = _linear_axes(out, x)
    left = memory.in_place(element, row, depth, unit=depth, granule=4 // x.dtype.itemsize)
    factors = PrepackedFactors(row, column, depth, left, memory.in_place(strips[[ix.ZERO] * 4]), op.is_compressed)
    return Contraction(prepacked_kernel, factors, offset, Accumulator(row.index + column.index, out.dtype))


def _is_at_most(extent: Index, limit: int) -> bool:
    return extent.constant is not None and extent.constant <= limit


@singledispatch
def own_kernels(op: Op, memory: Memory, *tensors: Indexable) -> list[Sketch]:
    """The kernels that write the op's results, in order. The tensors are those results, and then its operands."""
    raise NotImplementedError(f"{op.name} has no kernel of its own")


@own_kernels.register
def _(
    op: ops.Attention, memory: Memory, out: Indexable, q: Indexable, k: Indexable, v: Indexable, *mask: Indexable
) -> list[Sketch]:
    head, heads = ix.variable("h", ix.product(q.shape[:2]))
    (query, i), (key, j) = ix.variable("i", q.shape[2]), ix.variable("j", k.shape[2])
    (feature, e), (value_feature, f) = ix.variable("e", q.shape[3]), ix.variable("f", v.shape[3])
    image, query_head = ix.unflatten(heads, q.shape[:2])
    group = query_head if q.shape[1] == k.shape[1] else query_head * k.shape[1] // q.shape[1]
    is_few = _is_at_most(query.extent, tuning.MOST_SEPARATE_QUERIES)
    keys = memory.in_place(k[image, group, j, e], key, feature, unit=feature if is_few else None)
    values = memory.in_place(v[image, group, j, f], key, value_feature, unit=value_feature if is_few else None)
    scaled = q[image, query_head, i, e].widened() * op.scale
    bias = mask[0][image, query_head, i, j] if mask else None
    place = result(out.dtype, (heads * query.extent + i) * value_feature.extent + f)
    axes = head, query, key, feature, value_feature
    return [Sketch(_attention, (*axes, scaled, keys, values, bias, place, op, memory.isa))]


def _attention(
    head: Var,
    query: Var,
    key: Var,
    feature: Var,
    value_feature: Var,
    scaled: Expr,
    keys: Load,
    values: Load,
    bias: Expr | None,
    out: Load,
    op: ops.Attention,
    isa: Isa,
) -> Kernel:
    matrices = Matrix.of(keys, key, feature), Matrix.of(values, value_feature, key)
    heads = Heads(head, query.extent, key.extent, feature.extent, value_feature.extent, *matrices, op.causal)
    few = FewQueryAttention(heads, query, feature, scaled, key, bias or literal(0, DType.F32), value_feature, out)
    if _is_at_most(query.extent, tuning.MOST_SEPARATE_QUERIES):
        return few
    mask = None if bias is None else Packer.of(bias, key, query, whole_windows=False)
    total = Accumulator(query.index + value_feature.index)
    epilogue = Epilogue.of(out, total, value_feature, query, transposed=True)
    tiled = TiledAttention(heads, Packer.of(scaled, feature, query), mask, epilogue)
    narrow = for_weights(isa, DType.BF16)
    pays = narrow.depth == 2 and not _is_at_most(key.extent, tuning.MOST_WIDE_KEYS)
    if (
        op.may_round
        and pays
        and feature.extent.exact_quotient(ix.number(2))
        and (in_words := tiled.query.in_words(narrow))
    ):
        tiled = replace(tiled, query=in_words, narrowed=_narrowed(narrow, keys, values, key, feature, value_feature))
    may_be_few = query.extent.constant is None and heads.key.depth_stride == heads.value.row_stride == ONE
    return Choice(query.extent, tuning.MOST_SEPARATE_QUERIES, few, tiled) if may_be_few else tiled


def _narrowed(micro: Microkernel, keys: Load, values: Load, key: Var, feature: Var, value_feature: Var) -> Narrowed:
    pair, zero = Var("pair", key.extent), literal(0, values.dtype)
    numbers = pair.index * 2, pair.index * 2 + 1
    halves = [bounded([each], [key.extent], substitute(values, key, each), zero).cast(DType.BF16) for each in numbers]
    by_key = Packer(keys.cast(DType.BF16), (feature,), (key,), along_depth=True)
    return Narrowed(
        micro, by_key, Packer(Apply("word", DType.I32, halves), (value_feature,), (pair,), along_depth=True)
    )


@own_kernels.register
def _(
    op: ops.Scatter, memory: Memory, out: Indexable, data: Indexable, indices: Indexable, updates: Indexable
) -> list[Sketch]:
    var, offset, point = all_points(out)
    copy = Sketch(_copy, (var, result(out.dtype, offset), data[point]))
    if updates.numel == ix.ZERO:
        return [copy]
    extent = out.shape[op.axis]
    if op.step and op.combine == "replace":
        var, _, point = all_points(updates)
        start = Lookup(indices[[ix.ZERO] * len(point)], extent).index
        target = ix.flatten(replaced(point, op.axis, start + point[op.axis] * op.step), out.shape)
        # An input may be updated in place, and only the first thread stops at a failed check.
        serial = "replace" if memory.is_input(data) else None
        return [copy, Sketch(loop_over, (var, result(out.dtype, target), updates[point], serial))]
    # The extra axis has no steps if the data's axis is empty, since there is then nowhere to write.
    is_open = ix.size(dims.minimum(extent.as_dim(), 1))
    var, offset = ix.variable("i", is_open * updates.numel)
    point = ix.unflatten(offset, (is_open, *updates.shape))[1:]
    target = ix.flatten(replaced(point, op.axis, Lookup(indices[point], extent).index), out.shape)
    combine = {"min": "minimum", "max": "maximum"}.get(op.combine, op.combine)
    return [copy, Sketch(loop_over, (var, result(out.dtype, target), updates[point], combine))]


def _copy(var: Var, out: Load, value: Expr) -> Kernel:
    is_plain = isinstance(value, Load) and value.offset == out.offset
    return Copy(Loop((var,), out, value)) if is_plain else loop_over(var, out, value)


@own_kernels.register
def _(op: ops.Concat, memory: Memory, out: Indexable, *parts: Indexable) -> list[Sketch]:
    sketches: list[Sketch] = []
    start: Dim = 0
    for part in (part for part in parts if part.numel != ix.ZERO):
        var, _, point = all_points(part)
        # Even a known start is passed as a size, so that it does not set this part's kernel apart.
        place = ix.flatten(replaced(point, op.axis, point[op.axis] + ix.Size(start).index), out.shape)
        sketches.append(Sketch(loop_over, (var, result(out.dtype, place), part[point])))
        start += part.shape[op.axis].as_dim()
    return sketches


@own_kernels.register
def _(op: ops.Scan, memory: Memory, out: Indexable, x: Indexable) -> list[Sketch]:
    lines = replaced(x.shape, op.axis, ONE)
    (line, number), (step, index) = ix.variable("i", ix.product(lines)), ix.variable("j", x.shape[op.axis])
    point = replaced(ix.unflatten(number, lines), op.axis, index)
    return [Sketch(RunningTotal, (op.kind, line, step, result(out.dtype, ix.flatten(point, out.shape)), x[point]))]


def check(condition: Indexable) -> Sketch:
    var, _, point = all_points(condition, "k")
    return Sketch(_verify, (Fold("min", [var], condition[point]),))


def _verify(condition: Expr) -> Kernel:
    return Verify(split_folds(condition))
