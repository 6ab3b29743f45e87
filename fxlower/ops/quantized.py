"""Integer matrix products, and the ops that make their operands.

A 4-bit *block* is 36 bytes for 64 integers in two groups of 32. Each group has 16 bytes of codes, whose low halves are
its first 16 and whose high halves its last. Then come the first group's step and offset, and the second's.
A code stands for code * step + offset - 128, which is always an i8.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from fxlower.ir import Dim, DType, Sizes, TensorType, dims
from fxlower.ops.casts import Bitcast
from fxlower.ops.composites import Composite
from fxlower.ops.heavy import Windowed
from fxlower.ops.tensor import Tensor, concat, constant, iota

BLOCK = 64
GROUP = 32
BLOCK_BYTES = BLOCK // 2 + 4
LARGEST = 127
SCALE_OF_PEAK = 1 / (LARGEST * BLOCK**0.5)
"""The root undoes what the rotation adds to a vector's length."""
LARGEST_FLOAT = float(np.finfo(np.float32).max)
DEEPEST_SUM = 1 << 17
"""Products of quantised numbers that always fit an i32 together."""
BIAS = 128
"""The difference between an i8 and the u8 that stands for it."""
COARSE = 2
RESIDUAL_GAIN = 2 * LARGEST
"""Rounding loses at most half a step."""

_COVERED_RANGE = 0.95
"""Clipping a group's extremes a little costs less than the finer step gains."""
HADAMARD = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6)


def _regrouped(x: Tensor, *last: Dim, instead_of: int = 1) -> Tensor:
    return x.reshape((*x.shape[:-instead_of], *last))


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
        scaled, scale = _scaled(_rotated(x))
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
        scaled, scale = _scaled(_rotated(x))
        coarse = (scaled.map("abs") < COARSE).cast(DType.I32).reduce("sum", [x.rank - 1])
        is_lost = coarse * 2 > scaled.shape[-1]
        residual = is_lost.where((scaled - scaled.map("round")) * RESIDUAL_GAIN, 0)
        return _codes(scaled), scale, _codes(residual), is_lost.where(scale * (1 / RESIDUAL_GAIN), 0)


def _rotated(x: Tensor) -> Tensor:
    padded = x.widened().pad([*[(0, 0)] * (x.rank - 1), (0, -x.shape[-1] % BLOCK)])
    blocks = padded.reshape((dims.floor_div(padded.numel, BLOCK), BLOCK))
    return (blocks @ constant(x.builder, HADAMARD)).reshape(padded.shape)


def _scaled(rows: Tensor) -> tuple[Tensor, Tensor]:
    peak = rows.map("abs").reduce("max", [rows.rank - 1])
    return rows * (LARGEST / peak).map("minimum", LARGEST_FLOAT), peak * SCALE_OF_PEAK


def _codes(scaled: Tensor) -> Tensor:
    return scaled.eq(scaled).where(scaled, 0).map("round").cast(DType.I8)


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
    """Rows of i8 as 4-bit blocks that come near them."""

    is_preparation = True

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(x.dtype is DType.I8 and x.rank == 2 and x.is_static, "the operand must be a known matrix of i8")
        self.expect(x.shape[1] % BLOCK == 0, "a row must be whole blocks")
        return TensorType(DType.U8, (x.shape[0], x.shape[1] // BLOCK * BLOCK_BYTES))

    def expand(self, x: Tensor) -> Tensor:
        blocks = x.shape[1] // BLOCK
        groups = _regrouped(x, blocks, 2, GROUP).cast(DType.F32)
        low, high = groups.reduce("min", [3]), groups.reduce("max", [3])
        step = _clamped((high - low) * (_COVERED_RANGE / 15), 1, 16)

        def fitted(offset: Tensor) -> tuple[Tensor, Tensor]:
            offset = _clamped(offset, -LARGEST, LARGEST - step * 15)
            return offset, _clamped((groups - offset) / step, 0, 15)

        _, codes = fitted((low + high - step * 15) * 0.5)
        offset, codes = fitted((groups - codes * step).mean([3]))
        pairs = codes.slice(3, 0, GROUP // 2) + codes.slice(3, GROUP // 2, GROUP // 2) * 16
        parts = (
            _regrouped(each, each.shape[3] * 2, instead_of=2) for each in (pairs, concat([step, offset + BIAS], 3))
        )
        return _regrouped(concat([each.cast(DType.U8) for each in parts], 2), blocks * BLOCK_BYTES, instead_of=2)


def _clamped(x: Tensor, low: int, high: Tensor | int) -> Tensor:
    return x.map("round").map("maximum", low).map("minimum", high)


@dataclass(frozen=True)
class Int4Matmul(Composite):
    """`IntMatmul` of i8 rows and a matrix of 4-bit blocks."""

    is_heavy = True

    def infer(self, sizes: Sizes, a: TensorType, b: TensorType) -> TensorType:
        self.expect((a.dtype, b.dtype, b.rank) == (DType.I8, DType.U8, 2) and b.is_static, "bad operands")
        self.expect(b.shape[1] % BLOCK_BYTES == 0, "a row must be whole blocks")
        return IntMatmul().infer(sizes, a, TensorType(DType.I8, (b.shape[0], b.shape[1] // BLOCK_BYTES * BLOCK)))

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        return a.apply(IntMatmul(), _decompressed(b))


def _decompressed(rows: Tensor) -> Tensor:
    count = rows.shape[1] // BLOCK_BYTES
    blocks = _regrouped(rows, count, BLOCK_BYTES)
    pairs = _regrouped(blocks.slice(2, 0, GROUP), 2, GROUP // 2)
    step, offset = (_regrouped(blocks.slice(2, GROUP + at, 2, 2), 2, 1) for at in range(2))
    biased = concat([pairs & 15, pairs.map("shift_right", 4)], 3) * step + offset
    return _regrouped(flip_sign_bit(biased), count * BLOCK, instead_of=3)


@dataclass(frozen=True)
class QuantizedConv(Composite, Windowed):
    """A convolution in one group, of x and a weight whose rows [*window, channels] `Quantize` has made (codes, scales).

    Each window of x is quantised as one row, since a scale for each pixel could not be taken out of the sum.
    """

    window: tuple[int, ...]

    def infer(self, sizes: Sizes, x: TensorType, codes: TensorType, scales: TensorType) -> TensorType:
        self._check_geometry(x, self.window)
        self.expect(min(self.window) > 0 and codes.rank == 2, "bad window or codes")
        rows = x.with_shape((codes.shape[0], dims.product((*self.window, x.shape[1]))))
        for given, wanted in zip((codes, scales), Quantize().infer(sizes, rows), strict=True):
            given.meet(sizes, wanted)
        return TensorType(DType.F32, (x.shape[0], codes.shape[0], *self._positions(sizes, x.shape[2:], self.window)))

    def expand(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        places, count = self.infer(x.sizes, x.type, codes.type, scales.type).shape[2:], len(self.window)
        windows = x.pad([(0, 0), (0, 0), *self.padding]).move_axis(1, -1)
        for at in reversed(range(count)):
            starts = iota(x.builder, places[at]).unsqueeze(1) * self.strides[at]
            windows = windows.take(1 + at, starts + iota(x.builder, self.window[at]) * self.dilations[at])
        windows = windows.transpose([0, *range(1, 2 * count, 2), *range(2, 2 * count + 1, 2), 2 * count + 1])
        rows = windows.reshape((x.shape[0], *places, dims.product(windows.shape[1 + count :])))
        return quantized_product(rows, codes, scales).move_axis(-1, 1)


@dataclass(frozen=True)
class SparseMatmul(Composite):
    """(a, b, scales): `IntMatmul` or `Int4Matmul`, by b's dtype, times a scale for each row of a, as f32.

    Nearly all scales are expected to be 0, so an executor need multiply only the other rows.
    """

    def infer(self, sizes: Sizes, a: TensorType, b: TensorType, scales: TensorType) -> TensorType:
        self.expect(a.dtype is DType.I8 and b.dtype in (DType.I8, DType.U8) and b.is_static, "bad operands")
        scales.meet(sizes, TensorType(DType.F32, (*a.shape[:-1], 1)))
        return integer_product(b.dtype).infer(sizes, a, b).with_dtype(DType.F32)

    def expand(self, a: Tensor, b: Tensor, scales: Tensor) -> Tensor:
        if b.dtype is DType.U8:
            return a.apply(self, _decompressed(b), scales)
        return a.apply(IntMatmul(), b).cast(DType.F32) * scales


def integer_product(weight: DType) -> IntMatmul | Int4Matmul:
    """The product of i8 rows with a matrix of i8, or of 4-bit blocks."""
    return IntMatmul() if weight is DType.I8 else Int4Matmul()


def quantized_product(x: Tensor, weight: Tensor, scales: Tensor, *, with_residuals: bool = False) -> Tensor:
    """Rows of floats times the transpose of a matrix that is quantised already."""
    rows, row_scales, *residuals = x.apply_for_all(QuantizeTwice() if with_residuals else Quantize())
    sums, scales = rows.apply(integer_product(weight.dtype), weight).cast(DType.F32), scales.reshape([scales.numel])
    if not residuals:
        return sums * scales * row_scales
    return (sums * row_scales + residuals[0].apply(SparseMatmul(), weight, residuals[1])) * scales


def dequantized(codes: Tensor, scales: Tensor, depth: int) -> Tensor:
    """The rows of that depth from which `Quantize` made these, but for its rounding."""
    return _rotated(codes.cast(DType.F32)).slice(codes.rank - 1, 0, depth) * (scales / math.sqrt(BLOCK))


def flip_sign_bit(x: Tensor) -> Tensor:
    """An i8 plus `BIAS` as u8, or a u8 minus `BIAS` as i8."""
    if x.dtype is DType.I8:
        return x.apply(Bitcast(DType.U8)) ^ BIAS
    return (x ^ BIAS).apply(Bitcast(DType.I8))
