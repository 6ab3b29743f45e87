"""Complex tensors, which the core does not have. Only in memory do their parts lie together, as a last axis of 2."""

from collections.abc import Callable
from dataclasses import dataclass

from fxlower.ir import Shape
from fxlower.ops.tensor import Operand, Tensor, concat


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
        return concat([self.real.unsqueeze(last), self.imag.unsqueeze(last)], last)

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
