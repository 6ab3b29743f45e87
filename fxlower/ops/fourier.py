"""The discrete Fourier transform along one axis."""

from dataclasses import dataclass
from typing import Literal

from fxlower.ir import Dim, Sizes, TensorType, dims
from fxlower.ops import dft
from fxlower.ops.complexes import Complex
from fxlower.ops.composites import Composite
from fxlower.ops.tensor import Tensor
from fxlower.runtime.dtypes import REALS

FourierKind = Literal["forward", "inverse", "of_real", "to_real"]


@dataclass(frozen=True)
class Fourier(Composite):
    """(real part, imaginary part), or for "of_real" the signal alone. A complex result has a last axis of 2.

    Neither direction divides by the length. The spectrum of a real signal is its first `length // 2 + 1` frequencies.
    """

    kind: FourierKind
    axis: int
    length: Dim
    is_heavy = True

    def infer(self, sizes: Sizes, x: TensorType, *others: TensorType) -> TensorType:
        self.expect(x.dtype in REALS and 0 <= self.axis < x.rank, "bad operand")
        self.expect([each.is_same(sizes, x) for each in others] == [True] * (self.kind != "of_real"), "bad parts")
        half = dims.floor_div(self.length, 2) + 1
        given, found = (half if self.kind == each else self.length for each in ("to_real", "of_real"))
        sizes.require(self.length, ">=", 1, "a signal must have a point")
        sizes.require_equal(x.shape[self.axis], given, "the operand must fit the signal's length")
        shape = (*x.shape[: self.axis], found, *x.shape[self.axis + 1 :])
        return x.with_shape(shape if self.kind == "to_real" else (*shape, 2))

    def expand(self, *parts: Tensor) -> Tensor:
        count, *others = parts[0].move_axis(self.axis, 0).shape
        real, *imag = (part.move_axis(self.axis, 0).reshape([count, dims.product(others)]) for part in parts)

        def in_place_of_axis(columns: Tensor) -> Tensor:
            return columns.reshape([columns.shape[0], *others]).move_axis(0, self.axis)

        match self.kind:
            case "to_real":
                return in_place_of_axis(dft.inverse_of_half(Complex(real, *imag), self.length))
            case "of_real":
                result = dft.of_real(real, dims.floor_div(self.length, 2) + 1)
            case "forward":
                result = dft.of_complex(Complex(real, *imag))
            case "inverse":  # It is the forward transform with the two parts exchanged, before and after.
                exchanged = dft.of_complex(Complex(imag[0], real))
                result = Complex(exchanged.imag, exchanged.real)
        return result.each(in_place_of_axis).pairs()
