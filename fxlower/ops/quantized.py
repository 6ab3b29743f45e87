"""Integer matrix products, and the ops that make their operands."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fxlower.ir import DType, Sizes, TensorType, dims
from fxlower.ops.casts import Bitcast
from fxlower.ops.composites import Composite
from fxlower.ops.tensor import Tensor, constant
from fxlower.ops.weight_formats import BIAS, GROUP, INT4_64, LARGEST, Grid, WeightFormat

BLOCK = 64
SCALE_OF_PEAK = 1 / (LARGEST * BLOCK**0.5)
"""The root undoes what the rotation adds to a vector's length."""
LARGEST_FLOAT = float(np.finfo(np.float32).max)
DEEPEST_SUM = 1 << 17
"""Products of quantised numbers that always fit an i32 together."""
COARSE = 2
RESIDUAL_GAIN = 2 * LARGEST
"""Rounding loses at most half a step."""

HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6)


@dataclass(frozen=True)
class Quantize(Composite):
    """Rows of floats as i8, and an f32 scale for each, such that scaled dot products of rows stay nearly the same.

    A row is padded to whole blocks, and each block is multiplied by a Hadamard matrix. That rotation spreads a few
    large elements, which would leave the others no bits. A row that is not finite gets a scale that is not.
    """

    is_preparation = True

    def infer(self, sizes: Sizes, x: TensorType) -> tuple[TensorType, ...]:
        self.expect(x.dtype.widened is DType.F32 and x.rank > 0, "the operand must be floats of up to 32 bits")
        *rows, depth = x.shape
        self.expect(isinstance(depth, int) and depth > 0, "a row must have a known length")
        return TensorType(DType.I8, (*rows, depth + -depth % BLOCK)), TensorType(DType.F32, (*rows, 1))

    def expand(self, x: Tensor) -> tuple[Tensor, ...]:
        scaled, scale = _scaled(rotated(x))
        return _codes(scaled), scale


@dataclass(frozen=True)
class QuantizeTwice(Quantize):
    """`Quantize`, and then codes and a scale for what its rounding has lost. For an ordinary row those are zeros.

    A few rows of a transformer hold a value thousands of times the others, too large for the rotation to spread. A row
    is taken for such a one if over half of its elements come within `COARSE` steps of zero.
    """

    def infer(self, sizes: Sizes, x: TensorType) -> tuple[TensorType, ...]:
        return super().infer(sizes, x) * 2

    def expand(self, x: Tensor) -> tuple[Tensor, ...]:
        scaled, scale = _scaled(rotated(x))
        coarse = (scaled.map("abs") < COARSE).cast(DType.I32).reduce("sum", [x.rank - 1])
        is_lost = coarse * 2 > scaled.shape[-1]
        residual = is_lost.where((scaled - scaled.map("round")) * RESIDUAL_GAIN, 0)
        return _codes(scaled), scale, _codes(residual), is_lost.where(scale * (1 / RESIDUAL_GAIN), 0)


def rotated(x: Tensor) -> Tensor:
    padded = x.widened().pad([*[(0, 0)] * (x.rank - 1), (0, -x.shape[-1] % BLOCK)])
    blocks = padded.reshape((dims.floor_div(padded.numel, BLOCK), BLOCK))
    return (blocks @ constant(x.builder, HADAMARD)).reshape(padded.shape)


def _scaled(rows: Tensor) -> tuple[Tensor, Tensor]:
    return in_steps(rows, peaks_of(rows))


def peaks_of(rows: Tensor) -> Tensor:
    return rows.map("abs").reduce("max", [rows.rank - 1])


def in_steps(rows: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """Rotated rows in units of their codes, and their scales."""
    return rows * (LARGEST / peaks).map("minimum", LARGEST_FLOAT), peaks * SCALE_OF_PEAK


def _codes(scaled: Tensor) -> Tensor:
    return without_nan(scaled).map("round").cast(DType.I8)


def without_nan(x: Tensor) -> Tensor:
    return x.eq(x).where(x, 0)


@dataclass(frozen=True)
class IntMatmul(Composite):
    """a [..., K] times the transpose of b [N, K], summed in i32, which wraps. Each is u8, i8 or i16."""

    is_heavy = True

    def infer(self, sizes: Sizes, a: TensorType, b: TensorType) -> TensorType:
        self.expect({a.dtype, b.dtype} <= {DType.U8, DType.I8, DType.I16}, "bad dtypes")
        self.expect(a.rank >= 2 == b.rank, "bad ranks")
        sizes.require_equal(a.shape[-1], b.shape[1], f"shapes cannot be multiplied ({a} and the transpose of {b})")
        return TensorType(DType.I32, (*a.shape[:-1], b.shape[0]))

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        """Float64 holds the sums exactly, and has fast libraries."""
        return (a.cast(DType.F64) @ b.cast(DType.F64).swap_axes(0, 1)).cast(DType.I64).cast(DType.I32)


@dataclass(frozen=True)
class Compress(Composite):
    """Rows of i8, or of f32 in that range, as 4-bit blocks that come near them."""

    format: WeightFormat = INT4_64
    is_preparation = True

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(x.dtype in (DType.I8, DType.F32) and x.rank == 2 and x.is_static, "bad operand")
        self.expect(x.shape[1] % self.format.block == 0, "a row must be whole blocks")
        return TensorType(DType.U8, (x.shape[0], x.shape[1] // self.format.block * self.format.block_bytes))

    def expand(self, x: Tensor) -> Tensor:
        groups = x.reshape([x.shape[0], x.shape[1] // GROUP, GROUP]).cast(DType.F32)
        grid = Grid.fitted(groups, 2)
        return self.format.packed(grid.codes(groups), grid)


def quantized(matrix: Tensor, format: WeightFormat | None) -> list[Tensor]:
    """The codes and the scales of its rows. Without a format, the codes are i8."""
    if format is None:
        return matrix.apply_for_all(Quantize())
    scaled, scales = _scaled(rotated(matrix))
    return [without_nan(scaled).apply(Compress(format)), scales]


@dataclass(frozen=True)
class Int4Matmul(Composite):
    """`IntMatmul` of i8 rows and a matrix of 4-bit blocks."""

    format: WeightFormat = INT4_64
    is_heavy = True

    def infer(self, sizes: Sizes, a: TensorType, b: TensorType) -> TensorType:
        self.expect((a.dtype, b.dtype, b.rank) == (DType.I8, DType.U8, 2) and b.is_static, "bad operands")
        blocks, remainder = divmod(b.shape[1], self.format.block_bytes)
        self.expect(remainder == 0, "a row must be whole blocks")
        return IntMatmul().infer(sizes, a, TensorType(DType.I8, (b.shape[0], blocks * self.format.block)))

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        return a.apply(IntMatmul(), flip_sign_bit(self.format.unpacked(b)))


@dataclass(frozen=True)
class SparseMatmul(Composite):
    """(a, b, scales): `IntMatmul`, or with a format `Int4Matmul`, times a scale for each row of a, as f32.

    Nearly all scales are expected to be 0, so an executor need multiply only the other rows.
    """

    format: WeightFormat | None = None

    def infer(self, sizes: Sizes, a: TensorType, b: TensorType, scales: TensorType) -> TensorType:
        self.expect(
            a.dtype is DType.I8 and b.dtype is (DType.U8 if self.format else DType.I8) and b.is_static, "bad operands"
        )
        scales.meet(sizes, TensorType(DType.F32, (*a.shape[:-1], 1)))
        return integer_product(self.format).infer(sizes, a, b).with_dtype(DType.F32)

    def expand(self, a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
        if self.format:
            return a.apply(SparseMatmul(), flip_sign_bit(self.format.unpacked(b)), scales)
        return a.apply(IntMatmul(), b).cast(DType.F32) * scales


def integer_product(format: WeightFormat | None) -> IntMatmul | Int4Matmul:
    """The product of i8 rows with a matrix of i8, or of 4-bit blocks."""
    return Int4Matmul(format) if format else IntMatmul()


def quantized_product(
    x: Tensor, weight: Tensor, scales: Tensor, format: WeightFormat | None = None, *, with_residuals: bool = False
) -> Tensor:
    """Rows of floats times the transpose of a matrix that is quantised already."""
    return product_of_codes(x.apply_for_all(QuantizeTwice() if with_residuals else Quantize()), weight, scales, format)


def product_of_codes(x: Sequence[Tensor], weight: Tensor, scales: Tensor, format: WeightFormat | None = None) -> Tensor:
    """`quantized_product`, from the results of `Quantize` or `QuantizeTwice`."""
    rows, row_scales, *residuals = x
    sums, scales = rows.apply(integer_product(format), weight).cast(DType.F32), scales.reshape([scales.numel])
    if not residuals:
        return sums * scales * row_scales
    return (sums * row_scales + residuals[0].apply(SparseMatmul(format), weight, residuals[1])) * scales


def dequantized(codes: Tensor, scales: Tensor, depth: int) -> Tensor:
    """The rows of that depth from which `Quantize` made these, but for its rounding."""
    return rotated(codes.cast(DType.F32)).slice(codes.rank - 1, 0, depth) * (scales / math.sqrt(BLOCK))


def flip_sign_bit(x: Tensor) -> Tensor:
    """An i8 plus `BIAS` as u8, or a u8 minus `BIAS` as i8."""
    if x.dtype is DType.I8:
        return x.apply(Bitcast(DType.U8)) ^ BIAS
    return (x ^ BIAS).apply(Bitcast(DType.I8))
