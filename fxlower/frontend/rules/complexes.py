"""Complex tensors, which the core does not have. Only in memory do their parts lie together, as a last axis of 2."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fxlower import ops
from fxlower.frontend.lowering import F, Lowering
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import DType, Shape
from fxlower.ops import Operand, Tensor

PART_DTYPES = {torch.complex64: DType.F32, torch.complex128: DType.F64}
COMPLEX_DTYPES = {part: dtype for dtype, part in PART_DTYPES.items()}

COMPLEX_LOWERINGS: dict[OpOverload, Lowering] = {}


@dataclass(frozen=True, eq=False)
class Complex:
    """Two float tensors of one type. As for a `Tensor`, nothing is promoted or checked here."""

    real: Tensor
    imag: Tensor

    @staticmethod
    def from_pairs(pairs: Tensor) -> "Complex":
        """A complex tensor from a tensor whose last axis holds the two parts."""
        last = pairs.rank - 1
        return Complex(pairs.slice(last, 0, 1).squeeze(last), pairs.slice(last, 1, 1).squeeze(last))

    def pairs(self) -> Tensor:
        """The two parts along a new last axis."""
        last = self.real.rank
        return ops.concat([self.real.unsqueeze(last), self.imag.unsqueeze(last)], last)

    @property
    def shape(self) -> Shape:
        return self.real.shape

    def each(self, function: Callable[[Tensor], Tensor]) -> "Complex":
        """Apply a function to both parts."""
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def scaled(self, factor: Operand) -> "Complex":
        """The product with a real factor."""
        return self.each(lambda part: part * factor)

    def product(self, other: "Complex", multiply: Callable[[Tensor, Tensor], Tensor]) -> "Complex":
        """Extend a bilinear function of real tensors, such as a matrix product."""
        return Complex(
            multiply(self.real, other.real) - multiply(self.imag, other.imag),
            multiply(self.real, other.imag) + multiply(self.imag, other.real),
        )

    def __mul__(self, other: "Complex") -> "Complex":
        return self.product(other, Tensor.__mul__)


def lowers_complex(*targets: OpOverload) -> Callable[[F], F]:
    """Register the lowering for calls that have a complex tensor, number or dtype."""

    def register(lowering: F) -> F:
        COMPLEX_LOWERINGS.update(dict.fromkeys(targets, lowering))
        return lowering

    return register


def is_complex(argument: object) -> bool:
    """Whether a lowered argument is a complex tensor, number or dtype, or a list that has one."""
    if isinstance(argument, list | tuple):
        return any(map(is_complex, argument))
    return isinstance(argument, Complex | complex) or (isinstance(argument, torch.dtype) and argument.is_complex)
