"""Convolutions that multiply 8-bit integers."""

from dataclasses import dataclass

from fxlower.ir import Dim, DType, Sizes, TensorType, dims
from fxlower.ops.composites import Composite
from fxlower.ops.heavy import Windowed
from fxlower.ops.quantized import LARGEST_FLOAT, IntMatmul, Quantize, quantized_product, without_nan
from fxlower.ops.tensor import Tensor, iota


@dataclass(frozen=True)
class NarrowConv(Composite, Windowed):
    """(x, codes, scales): a convolution in one group. Each filter is a row [*window, channels] of i8, and a scale."""

    window: tuple[int, ...]

    def infer(self, sizes: Sizes, x: TensorType, codes: TensorType, scales: TensorType) -> TensorType:
        self._check_geometry(x, self.window)
        self.expect(min(self.window) > 0 and codes.rank == 2, "bad window or codes")
        rows, wanted_scales = Quantize().infer(sizes, x.with_shape((codes.shape[0], self._depth(x))))
        codes.meet(sizes, self._stored(x, rows))
        scales.meet(sizes, wanted_scales)
        return TensorType(DType.F32, (x.shape[0], codes.shape[0], *self._positions(sizes, x.shape[2:], self.window)))

    def _stored(self, x: TensorType, rows: TensorType) -> TensorType:
        """The codes' type, given the one that `Quantize` would make."""
        return rows

    def _depth(self, x: TensorType) -> Dim:
        return dims.product((*self.window, x.shape[1]))

    def _windows(self, x: Tensor) -> Tensor:
        """[batch, *places, window and channels]."""
        places, count = list(self._positions(x.sizes, x.shape[2:], self.window)), len(self.window)
        windows = x.pad([(0, 0), (0, 0), *self.padding]).move_axis(1, -1)
        for at in reversed(range(count)):
            starts = iota(x.builder, places[at]).unsqueeze(1) * self.strides[at]
            windows = windows.take(1 + at, starts + iota(x.builder, self.window[at]) * self.dilations[at])
        windows = windows.transpose([0, *range(1, 2 * count, 2), *range(2, 2 * count + 1, 2), 2 * count + 1])
        return windows.reshape((x.shape[0], *places, self._depth(x.type)))


@dataclass(frozen=True)
class QuantizedConv(NarrowConv):
    """`Quantize` has made the weight, and makes a row of each window: a pixel's scale could not leave the sum."""

    def expand(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return quantized_product(self._windows(x), codes, scales).move_axis(-1, 1)


@dataclass(frozen=True)
class ImageConv(NarrowConv):
    """Each image of x has one scale, and nothing is rotated. So all windows are read from one copy of its codes.

    An image that is not finite gives results that are not.
    """

    is_signed: bool
    """If not, x has no negative element, and its codes use all 8 bits."""

    @property
    def code_dtype(self) -> DType:
        return DType.I8 if self.is_signed else DType.U8

    def _stored(self, x: TensorType, rows: TensorType) -> TensorType:
        self.expect(isinstance(filters := rows.shape[0], int) and filters > 0, "the filters must have a known number")
        return rows.with_shape((filters, self._depth(x)))

    def in_steps(self, x: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor]:
        """The images in units of their codes, and their scales."""
        largest = self.code_dtype.highest
        return x.widened() * (largest / peaks).map("minimum", LARGEST_FLOAT), peaks * (1 / largest)

    def expand(self, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        scaled, steps = self.in_steps(x, x.widened().map("abs").reduce("max", range(1, x.rank)))
        sums = self._windows(without_nan(scaled).map("round").cast(self.code_dtype)).apply(IntMatmul(), codes)
        return (sums.cast(DType.F32) * (scales.reshape([scales.numel]) * steps)).move_axis(-1, 1)
