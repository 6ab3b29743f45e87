"""Puts the operands of matrix products in the forms that an executor's microkernels read."""

from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fxlower import ops
from fxlower.ir import Array, Concrete, Dim, DType, Graph, Op, Sizes, TensorType, Value, dims
from fxlower.ops import Tensor
from fxlower.ops.quantized import flip_sign_bit
from fxlower.ops.weight_formats import BIAS, WeightFormat
from fxlower.passes.once import Frozen, IsFrozen, Pass, Rebuilding
from fxlower.passes.preparation import loop_invariants
from fxlower.passes.rule import as_matrix, made_by

PRODUCTS = ops.Matmul, ops.IntMatmul, ops.Int4Matmul, ops.GroupedMatmul, ops.SparseMatmul
_FEWEST_PADDED_ROWS = 32
_FEWEST_PACKING_ROWS, _FEWEST_PACKED_COLUMNS = 256, 16
_MOST_UNPACKED_PRODUCTS = 3
"""A matrix that has more, as in an unrolled loop, is packed once in each call."""
_FEWEST_LOOPED_ROWS = 5
"""Fewer rows read a matrix nearly as fast in place, so a short loop would lose by packing it."""


class Format(NamedTuple):
    """What the microkernel for one dtype of weights takes."""

    lanes: int
    depth: int
    """The neighbours along the depth that one instruction sums."""
    broadcast: DType
    packed: DType

    @property
    def is_biased(self) -> bool:
        """Whether integer weights are stored as the u8 that stand for them."""
        return self.packed is not DType.I8


_WORDS_OF_I16 = Format(0, 2, DType.I16, DType.I16)


@dataclass(frozen=True)
class Prepack(Op):
    """[N, K] as strips of columns: [N / lanes, K / depth, lanes, depth], padded with zeros."""

    lanes: int
    depth: int
    is_preparation = True

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        strips, words = dims.ceil_div(x.shape[0], self.lanes), dims.ceil_div(x.shape[1], self.depth)
        return x.with_shape((strips, words, self.lanes, self.depth))

    def compute(self, out: Concrete, x: Array) -> Array:
        strips, words, lanes, depth = out.shape
        padded = np.pad(x, ((0, strips * lanes - x.shape[0]), (0, words * depth - x.shape[1])))
        return padded.reshape(strips, lanes, words, depth).swapaxes(1, 2)


@dataclass(frozen=True)
class PrepackedMatmul(Op):
    """x [..., K] times the transpose of a matrix that `Prepack` has made strips of."""

    columns: int
    format: WeightFormat | None = None
    """The format of the matrix's rows, if they were 4-bit blocks. Those stand for integers as `Format` has them."""
    of_windows: bool = False
    """x is a convolution's [..., groups, K], which is too large to store. Each group has its own whole strips."""
    is_heavy = True

    def infer(self, sizes: Sizes, x: TensorType, strips: TensorType) -> TensorType:
        return TensorType(DType.F32 if x.dtype.is_float else DType.I32, (*x.shape[:-1], self.columns))


@dataclass(frozen=True)
class WithSums(ops.Quantize):
    """The op's results, and then `_bias_times_sums` of each that is codes. A kernel of their own would cost more."""

    op: ops.Quantize

    def infer(self, sizes: Sizes, x: TensorType) -> tuple[TensorType, ...]:
        results = self.op.infer(sizes, x)
        return *results, *(each.with_dtype(DType.I32) for each in results[1::2])

    def expand(self, x: Tensor) -> tuple[Tensor, ...]:
        results = self.op.expand(x)
        return *results, *map(_bias_times_sums, results[::2])


@dataclass(frozen=True)
class Grouped(Op):
    """(x, stack, ends): `GroupedMatmul` with any product. Each entry of the stack is a second operand for that."""

    product: Op
    by_rows: bool = False
    """In place of the ends there is each row's group, as [rows, 1]. A group's rows are consecutive."""
    is_heavy = True

    def infer(self, sizes: Sizes, x: TensorType, stack: TensorType, ends: TensorType) -> Any:
        return self.product.infer(sizes, x, stack.with_shape(stack.shape[1:]))


@dataclass(frozen=True)
class Sparse(Op):
    """(x, strips, scales): the product, in the rows of the matrix x whose scale is not 0. The others hold anything."""

    product: PrepackedMatmul

    def infer(self, sizes: Sizes, x: TensorType, strips: TensorType, scales: TensorType) -> TensorType:
        return self.product.infer(sizes, x, strips)


@dataclass(frozen=True)
class WhereComputed(Op):
    """(sums, scales): the rows that `Sparse` has computed. For each other one it reads the first, which is in cache."""

    def infer(self, sizes: Sizes, sums: TensorType, scales: TensorType) -> TensorType:
        return sums


def for_microkernels(format_of: Callable[[DType], Format]) -> Pass:
    """Frozen weights are prepacked. Other integer operands get the dtypes and whole words that they need."""

    def run(graph: Graph, frozen: Frozen, invariants: Container[Value] = ()) -> Graph:
        if not any(isinstance(node.op, PRODUCTS) for node in graph.walk()):
            return graph
        new = Rebuilding(graph, frozen, partial(run, invariants=loop_invariants(graph)))
        uses = Counter(node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.Matmul))
        products = (node for node in graph.nodes if isinstance(node.op, PRODUCTS))
        summed = {node.inputs[0] for node in products if format_of(DType.U8).is_biased}
        for node in graph.nodes:
            new.builder.origin, fitted = node.origin, None
            if isinstance(node.op, ops.Quantize) and node.outputs[0] in summed:
                results = new[node.inputs[0]].apply_for_all(WithSums(node.op))
                new.new.update(zip(node.outputs, (each.value for each in results), strict=False))
                continue
            if isinstance(node.op, PRODUCTS):
                x, factor, *others = (new[value] for value in node.inputs)
                if isinstance(node.op, ops.GroupedMatmul):
                    fitted = _of_groups(node.op, x, factor, others[0], format_of, new.is_frozen)
                elif isinstance(node.op, ops.SparseMatmul):
                    fitted = _of_few_rows(node.op, x, factor, others[0], format_of(DType.U8))
                elif isinstance(node.op, ops.Matmul):
                    is_looped = node.inputs[1] in invariants and dims.typical(x.shape[-2]) >= _FEWEST_LOOPED_ROWS
                    is_reused = is_looped or uses[node.inputs[1]] > _MOST_UNPACKED_PRODUCTS
                    fitted = _of_floats(x, factor, format_of, new.is_frozen, is_reused=is_reused)
                else:
                    fitted = _of_integers(node.op, x, factor, format_of(DType.U8), new.is_frozen)
            new.replace(node, fitted)
        return new.finish()

    return run


def _of_floats(
    x: Tensor, factor: Tensor, format_of: Callable[[DType], Format], is_frozen: IsFrozen, *, is_reused: bool
) -> Tensor | None:
    if x.dtype.widened is not DType.F32:
        return None
    matrix, form = as_matrix(x, factor), format_of(x.dtype)
    if matrix is not None and not is_frozen(x) and (is_reused or is_frozen(matrix) or _has_many_rows(x, matrix)):
        return prepacked(x, matrix.swap_axes(0, 1), form)
    # A depth that is not known may be odd. Padding both operands costs less than widening them, unless one is thin.
    is_thin = min(dims.typical(x.shape[-2]), dims.typical(factor.shape[-1])) < _FEWEST_PADDED_ROWS
    if is_thin or form.depth == 1 or isinstance(x.shape[-1], int):
        return None
    return in_whole_words(x, form) @ in_whole_words(factor, form, axis=-2)


def _has_many_rows(x: Tensor, matrix: Tensor) -> bool:
    rows = dims.product(x.shape[:-1])
    is_tall = isinstance(rows, int) and rows >= _FEWEST_PACKING_ROWS and not made_by(x, ops.Transpose)
    return is_tall and matrix.shape[1] >= _FEWEST_PACKED_COLUMNS and is_worth_packing(matrix, rows)


def is_worth_packing(matrix: Tensor, rows: Dim) -> bool:
    """Whether to pack a matrix in every call.

    A plain product transposes its rows on the way in and out, which with many is more work.
    """
    return bool(dims.typical(rows) * sum(matrix.shape) > 2 * matrix.numel)


def _of_integers(op: Op, x: Tensor, factor: Tensor, form: Format, is_frozen: IsFrozen) -> Tensor:
    if isinstance(op, ops.Int4Matmul):
        product = prepacked(x, factor, form, op.format)
    elif x.dtype is factor.dtype is DType.I8 and is_frozen(factor) and factor.numel > 0 and not is_frozen(x):
        product = prepacked(x, flip_sign_bit(factor) if form.is_biased else factor, form)
    else:
        return _in_place(x, factor, form if x.dtype.itemsize == 1 else _WORDS_OF_I16)
    return product - _bias_times_sums(x) if form.is_biased else product


def _of_few_rows(op: ops.SparseMatmul, x: Tensor, weight: Tensor, scales: Tensor, form: Format) -> Tensor:
    rows, flat = x.reshape([scales.numel, x.shape[-1]]), scales.reshape([scales.numel, 1])
    strips = _strips(flip_sign_bit(weight) if form.is_biased and not op.format else weight, form)
    sparse = Sparse(PrepackedMatmul(weight.shape[0], op.format))
    sums = in_whole_words(rows.cast(form.broadcast), form).apply(sparse, strips, flat).apply(WhereComputed(), flat)
    sums = sums - _bias_times_sums(x).reshape(flat.shape) if form.is_biased else sums
    return (sums.cast(DType.F32) * flat).reshape([*x.shape[:-1], weight.shape[0]])


def _of_groups(
    op: ops.GroupedMatmul,
    x: Tensor,
    matrices: Tensor,
    ends: Tensor,
    format_of: Callable[[DType], Format],
    is_frozen: IsFrozen,
) -> Tensor:
    is_integer = not x.dtype.is_float
    if not (is_integer or (x.dtype.widened is DType.F32 and is_frozen(matrices) and matrices.numel > 0)):
        return x.apply(Grouped(ops.Matmul()), matrices.swap_axes(1, 2), ends)
    form, (groups, columns, _) = format_of(DType.U8 if is_integer else x.dtype), matrices.shape
    is_biased = is_integer and form.is_biased
    strips = _strips(flip_sign_bit(matrices) if is_biased and not op.format else matrices, form)
    strips = strips.reshape([groups, strips.shape[0] // groups, *strips.shape[1:]])
    grouped = Grouped(PrepackedMatmul(columns, op.format))
    product = in_whole_words(x.cast(form.broadcast), form).apply(grouped, strips, ends)
    return product - _bias_times_sums(x) if is_biased else product


def prepacked(x: Tensor, weight: Tensor, form: Format, format: WeightFormat | None = None) -> Tensor:
    """x times the transpose of the weight. With [groups, N, K] for that, x is windows."""
    op = PrepackedMatmul(weight.shape[-2], format, of_windows=weight.rank == 3)
    return in_whole_words(x.cast(form.broadcast), form).apply(op, _strips(weight, form))


def _strips(weight: Tensor, form: Format) -> Tensor:
    """The weight, prepacked. With [groups, N, K] for the weight, each group gets whole strips."""
    if weight.rank == 3:
        weight = weight.pad([(0, 0), (0, -weight.shape[1] % form.lanes), (0, 0)])
        weight = weight.reshape([dims.product(weight.shape[:2]), weight.shape[2]])
    return weight.apply(Prepack(form.lanes, form.depth))


def _in_place(x: Tensor, weight: Tensor, form: Format) -> Tensor:
    def product(packed: Tensor) -> Tensor:
        left, right = (in_whole_words(each, form) for each in (packed.cast(form.packed), weight.cast(form.broadcast)))
        return left.apply(ops.IntMatmul(), right)

    if x.dtype is DType.I8 and form.packed is DType.U8:
        return product(flip_sign_bit(x)) - _bias_times_sums(weight).swap_axes(0, 1)
    if x.dtype is DType.U8 and form.packed is DType.I8:
        return product(flip_sign_bit(x)) + _bias_times_sums(weight).swap_axes(0, 1)
    return product(x)


def _bias_times_sums(x: Tensor) -> Tensor:
    """What each row adds to a product because the other operand is biased."""
    if (node := x.value.node) and isinstance(node.op, WithSums):
        count = len(node.outputs) // 3
        return Tensor(x.builder, node.outputs[2 * count + node.outputs.index(x.value) // 2])
    return x.cast(DType.I32).reduce("sum", [x.rank - 1]) * BIAS


def in_whole_words(x: Tensor, form: Format, axis: int = -1) -> Tensor:
    depth, widths = x.shape[axis], list[tuple[Dim, Dim]]([(0, 0)] * x.rank)
    widths[axis] = 0, dims.normal(dims.ceil_div(depth, form.depth) * form.depth - depth)
    return x.pad(widths)
