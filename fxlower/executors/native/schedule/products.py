"""Templates for matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxlower import ops
from fxlower.executors.native import dialect
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable
from fxlower.executors.native.expr.elements import Accumulator, Expr, Load
from fxlower.executors.native.expr.index import ONE, Index, Point, Var
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.gemm import Factors, Forms, product_kernel
from fxlower.executors.native.kernels.groups import ByEnds, ByRows, EachGroup, Groups, NonzeroRows
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.plain_gemm import PlainGemm
from fxlower.executors.native.kernels.prepacked import PrepackedFactors, prepacked_kernel
from fxlower.executors.native.micro.gemv import MOST_COLUMNS
from fxlower.executors.native.schedule.templates import Contraction, Memory, is_at_most
from fxlower.ir import DType, Op


def product(forms: Forms, offset: Index, dtype: DType = DType.F32) -> Contraction[Forms]:
    factors = forms.general or forms.few_columns
    assert factors is not None
    return Contraction(product_kernel, forms, offset, Accumulator(factors.row.index + factors.column.index, dtype))


def plain_product(factors: Factors, offset: Index, dtype: DType) -> Contraction[Factors]:
    return Contraction(PlainGemm.of, factors, offset, Accumulator(factors.row.index + factors.column.index, dtype))


def matmul(op: ops.Matmul, memory: Memory, out: Indexable, a: Indexable, b: Indexable) -> Contraction[Any]:
    # When every batch meets the same right operand, the batches are just more rows.
    batch_rank = 0 if ix.product(b.shape[:-2]) == ONE else len(out.shape) - 2
    batch_shape, left_shape = out.shape[:batch_rank], out.shape[batch_rank:-1]
    (batch, batches), (depth, k) = ix.variable("b", ix.product(batch_shape)), ix.variable("k", a.shape[-1])
    (left, m), (right, n) = ix.variable("m", ix.product(left_shape)), ix.variable("n", out.shape[-1])
    point = ix.unflatten(batches, batch_shape) + ix.unflatten(m, left_shape)
    from_a, from_b = a[(*point, k)], b[(*point[:-1], k, n)]
    offset = (batches * left.extent + m) * right.extent + n
    if out.dtype is not DType.F32:
        factors = Factors(batch, left, right, depth, memory.in_place(from_a, left, depth), from_b)
        return plain_product(factors, offset, out.dtype)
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
    if is_at_most(left.extent, MOST_COLUMNS):
        return product(Forms(None, streaming_b(), memory.is_in_a_loop), offset)
    if right.extent == ONE:
        return product(Forms(None, streaming_a()), offset)
    # The operand whose rows are consecutive along the depth streams best, and a linear layer's weight is such.
    streams_b = strides[0] == ONE and not is_at_most(right.extent, tuning.FEWEST_STREAMED_ROWS - 1)
    general = streaming_b() if streams_b else streaming_a()
    is_streamable = formula is not None or (ONE in strides and None not in strides and memory.is_stored(from_b))
    may_be_few = is_streamable and (streams_b or left.extent.constant is None)
    return product(Forms(general, streaming_b() if may_be_few else None, memory.is_in_a_loop), offset)


def int_matmul(op: ops.IntMatmul, memory: Memory, out: Indexable, a: Indexable, b: Indexable) -> Contraction[Forms]:
    """The operands have a microkernel's dtypes and whole words, and `b` is the one to broadcast."""
    (left, m), (right, n), (depth, k) = map(
        ix.variable, "mnk", (ix.product(out.shape[:-1]), out.shape[-1], a.shape[-1])
    )
    from_a, offset = a[(*ix.unflatten(m, out.shape[:-1]), k)], m * right.extent + n
    from_b = b[[ix.ZERO if right.extent == ONE else right.index, depth.index]]
    formula = memory.as_formula(from_b)
    if formula is None or memory.strides(memory.leading_read(formula), depth) != [ONE]:
        formula = memory.in_place(from_b, right, depth, unit=depth, granule=4 // b.dtype.itemsize)
    factors = Factors(Var("b", ONE), right, left, depth, formula, from_a, transposed=True)
    is_few, may_be_few = is_at_most(left.extent, MOST_COLUMNS), left.extent.constant is None
    return product(Forms(None if is_few else factors, factors if is_few or may_be_few else None), offset, out.dtype)


def prepacked_matmul(
    op: dialect.PrepackedMatmul, memory: Memory, out: Indexable, x: Indexable, strips: Indexable
) -> Contraction[PrepackedFactors]:
    (group, g), (column, n), (depth, k) = map(
        ix.variable, "gnk", (out.shape[-2] if op.of_windows else ONE, out.shape[-1], x.shape[-1])
    )
    row, m = ix.variable("m", ix.product(places := out.shape[: -1 - op.of_windows]))
    left = x[(*ix.unflatten(m, places), *[g] * op.of_windows, k)]
    granule = 4 // x.dtype.itemsize
    is_staged = op.of_windows and not (group.extent == ONE and _is_regular(memory.strides(left, row, depth), granule))
    left = left if is_staged else memory.in_place(left, row, depth, unit=depth, granule=granule)
    weights, offset = memory.in_place(strips[[ix.ZERO] * 4]), (m * group.extent + g) * column.extent + n
    factors = PrepackedFactors(row, group, column, depth, left, weights, op.format, is_staged)
    return Contraction(prepacked_kernel, factors, offset, Accumulator(row.index + column.index, out.dtype))


@dataclass(frozen=True)
class _Part(Indexable):
    """Some consecutive entries along a tensor's first axis, or with one axis less, a single entry."""

    whole: Indexable
    start: Index

    @staticmethod
    def of(whole: Indexable, start: Index, *length: Index) -> _Part:
        return _Part(whole.number, whole.dtype, (*length, *whole.shape[1:]), whole, start)

    def __getitem__(self, point: Sequence[Index]) -> Expr:
        own: Point = (ix.ZERO, *point[len(point) - len(self.shape) :])[-len(self.whole.shape) :]
        return self.whole[(own[0] + self.start, *own[1:])]


InGroups = tuple[Groups, Contraction[Any]]


def grouped(
    op: dialect.Grouped, memory: Memory, out: Indexable, x: Indexable, stack: Indexable, ends: Indexable
) -> Contraction[InGroups]:
    number, row = Var("group", stack.shape[0]), Var("row", x.shape[0])
    if op.by_rows:
        groups: Groups = ByRows(*_own_rows(x), number, row, memory.in_place(ends[row.step, ix.ZERO], row))
    else:
        groups = ByEnds(*_own_rows(x), number, memory.in_place(ends[[number.step]], number))
    return _in_groups(op.product, groups, memory, out, x, _Part.of(stack, number.step))


def sparse(
    op: dialect.Sparse, memory: Memory, out: Indexable, x: Indexable, strips: Indexable, scales: Indexable
) -> Contraction[InGroups]:
    row = Var("row", x.shape[0])
    groups = NonzeroRows(*_own_rows(x), row, memory.in_place(scales[row.step, ix.ZERO], row))
    return _in_groups(op.product, groups, memory, out, x, strips)


def _own_rows(x: Indexable) -> tuple[Var, Var]:
    return Var("start", x.shape[0]), Var("length", x.shape[0] + 1)


def _in_groups(
    op: Op, groups: Groups, memory: Memory, out: Indexable, x: Indexable, factor: Indexable
) -> Contraction[InGroups]:
    own_out, own_x = (_Part.of(each, groups.start.step, groups.length.index) for each in (out, x))
    template: Any = matmul if isinstance(op, ops.Matmul) else prepacked_matmul
    product = template(op, memory, own_out, own_x, factor)
    offset = product.offset + groups.start.step * out.shape[1]
    return Contraction(_each_group, (groups, product), offset, product.accumulator)


def _each_group(isa: Isa, operands: InGroups, out: Load, value: Expr) -> Kernel:
    groups, product = operands
    return EachGroup(groups, product.build(isa, product.operands, out, value))


def _is_regular(strides: list[Index | None], granule: int) -> bool:
    """Whether rows that have these strides can be read in place, as windows on a line can."""
    row, depth = strides
    return depth == ONE and row is not None and row.exact_quotient(ix.number(granule)) is not None
