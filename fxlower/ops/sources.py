"""Ops that make a value from nothing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fxlower.ir import Array, Concrete, Dim, DType, Op, Sizes, TensorType, Value

_MOST_BYTES_COMPARED = 4096


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """Nobody may write to `array`. It can be strided: make it contiguous before taking its address."""

    array: Array

    def infer(self, sizes: Sizes) -> TensorType:
        return TensorType(DType.of(self.array), self.array.shape)

    def compute(self, out: Concrete) -> Array:
        return self.array

    @cached_property
    def uniform_value(self) -> float | None:
        """The value that all elements have, bit for bit. A large constant is not searched for one."""
        if not 0 < self.array.nbytes <= _MOST_BYTES_COMPARED:
            return None
        first = self.array.reshape(-1)[:1]
        return first.item() if self.array.tobytes() == first.tobytes() * self.array.size else None

    @cached_property
    def _key(self) -> object:
        # By bytes, since 0.0 == -0.0 and NaN != NaN.
        content = self.array.tobytes() if self.array.nbytes <= _MOST_BYTES_COMPARED else id(self.array)
        return self.array.dtype, self.array.shape, content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def constant_of(value: Value) -> Array | None:
    return value.node.op.array if value.node and isinstance(value.node.op, Constant) else None


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ... `size` - 1, as i64."""

    size: Dim
    unprinted = ("size",)

    def infer(self, sizes: Sizes) -> TensorType:
        sizes.require(self.size, ">=", 0, "a size cannot be negative")
        return TensorType(DType.I64, (self.size,))

    def compute(self, out: Concrete) -> Array:
        return np.arange(out.shape[0], dtype=out.dtype)


@dataclass(frozen=True)
class DimValue(Op):
    """A size, or another symbolic integer, as a rank-0 i64."""

    dim: Dim

    def infer(self, sizes: Sizes) -> TensorType:
        return TensorType(DType.I64, ())

    def compute(self, out: Concrete) -> Array:
        return np.array(self.dim, out.dtype)
