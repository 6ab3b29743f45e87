"""A value under construction, with the notation that lowerings, expansions and rewrites share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fxlower.ir import Array, Builder, Dim, DType, Op, Shape, Sizes, TensorType, Value, dims
from fxlower.ops.casts import Cast, Check
from fxlower.ops.elementwise import Elementwise, Where
from fxlower.ops.heavy import Matmul
from fxlower.ops.indexing import Combine, Gather, Scatter, Take
from fxlower.ops.movement import Broadcast, Concat, Pad, Reshape, Slice, SliceScatter, Transpose
from fxlower.ops.reduction import Reduce, Reducer
from fxlower.ops.sources import Constant, DimValue, Iota

Number: TypeAlias = bool | float | Dim
Operand: TypeAlias = "Tensor | Number"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value under construction.

    Each method appends core ops, and means just what they do: nothing is promoted, wrapped or checked here.

    A number beside a tensor takes the tensor's dtype. Methods that would change nothing append nothing.
    """

    builder: Builder
    value: Value

    @property
    def sizes(self) -> Sizes:
        return self.builder.sizes

    @property
    def type(self) -> TensorType:
        return self.value.type.simplified(self.sizes)

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.require_ranked().shape

    @property
    def rank(self) -> int:
        return self.value.type.require_ranked().rank

    @property
    def numel(self) -> Dim:
        return self.type.numel

    def apply(self, op: Op, *others: "Tensor") -> "Tensor":
        return emit(self.builder, op, self, *others)

    def apply_for_all(self, op: Op, *others: "Tensor") -> list["Tensor"]:
        """Applies an op that has several results."""
        node = self.builder.add(op, self.value, *(other.value for other in others))
        return [Tensor(self.builder, value) for value in node.outputs]

    def like(self, other: Operand) -> "Tensor":
        return other if isinstance(other, Tensor) else scalar(self.builder, other, self.dtype)

    def map(self, function: str, *others: Operand) -> "Tensor":
        """Applies any row of the elementwise table: `x.map("exp")`, `x.map("maximum", 0)`."""
        return self.apply(Elementwise(function), *(self.like(other) for other in others))

    def cast(self, dtype: DType) -> "Tensor":
        return self if dtype is self.dtype else self.apply(Cast(dtype))

    def widened(self) -> "Tensor":
        return self.cast(self.dtype.widened)

    def where(self, then: Operand, otherwise: Operand) -> "Tensor":
        """Chooses between two branches. This tensor is the condition. At least one branch is a tensor."""
        model = then if isinstance(then, Tensor) else otherwise
        assert isinstance(model, Tensor)
        return self.apply(Where(), model.like(then), model.like(otherwise))

    def check(self, error: "ErrorType", message: str) -> None:
        self.builder.add(Check(error, message), self.value)

    def reshape(self, shape: Iterable[Dim]) -> "Tensor":
        shape = self.sizes.simplify_all(tuple(shape))
        return self if self.type.ranked and shape == self.shape else self.apply(Reshape(shape))

    def unsqueeze(self, axis: int) -> "Tensor":
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, *axes: int) -> "Tensor":
        for axis in axes:
            self.sizes.require_equal(self.shape[axis], 1, f"axis {axis} of {self.type} must have size 1 to be squeezed")
        return self.reshape(dim for axis, dim in enumerate(self.shape) if axis not in axes)

    def transpose(self, permutation: Iterable[int]) -> "Tensor":
        permutation = tuple(permutation)
        return self if permutation == tuple(range(self.rank)) else self.apply(Transpose(permutation))

    def swap_axes(self, first: int, second: int) -> "Tensor":
        permutation = list(range(self.rank))
        permutation[first], permutation[second] = permutation[second], permutation[first]
        return self.transpose(permutation)

    def move_axis(self, source: int, destination: int) -> "Tensor":
        permutation = list(range(self.rank))
        permutation.insert(destination % self.rank, permutation.pop(source))
        return self.transpose(permutation)

    def broadcast(self, shape: Iterable[Dim]) -> "Tensor":
        shape = self.sizes.simplify_all(tuple(shape))
        return self if shape == self.shape else self.apply(Broadcast(shape))

    def slice(self, axis: int, start: Dim, size: Dim, step: int = 1) -> "Tensor":
        whole = step == 1 and self.sizes.is_equal(start, 0) and self.sizes.is_equal(size, self.shape[axis])
        return self if whole else self.apply(Slice(axis, start, size, step))

    def with_slice(self, source: "Tensor", axis: int, start: Dim, step: int = 1) -> "Tensor":
        """The tensor with the source in place of the slice that has its size."""
        size = source.shape[axis]
        whole = step == 1 and self.sizes.is_equal(size, self.shape[axis])
        return source if whole else self.apply(SliceScatter(axis, start, size, step), source)

    def pad(self, widths: Iterable[tuple[Dim, Dim]], fill: Operand = 0) -> "Tensor":
        widths = tuple((before, after) for before, after in widths)
        return self if all(pair == (0, 0) for pair in widths) else self.apply(Pad(widths), self.like(fill))

    def take(self, axis: int, indices: "Tensor") -> "Tensor":
        return self.apply(Take(axis), indices)

    def gather(self, axis: int, indices: "Tensor") -> "Tensor":
        return self.apply(Gather(axis), indices)

    def scatter(self, axis: int, indices: "Tensor", updates: "Tensor", combine: Combine = "replace") -> "Tensor":
        return self.apply(Scatter(axis, combine), indices, updates)

    def reduce(self, kind: Reducer, axes: Iterable[int]) -> "Tensor":
        """Keeps the axes, with size 1. No axes means no change."""
        axes = tuple(sorted(axes))
        return self.apply(Reduce(kind, axes)) if axes else self

    def mean(self, axes: Sequence[int]) -> "Tensor":
        return self.reduce("sum", axes) / dims.product(self.shape[axis] for axis in axes)

    def eq(self, other: Operand) -> "Tensor":
        return self.map("eq", other)

    def ne(self, other: Operand) -> "Tensor":
        return ~self.eq(other)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value at compile time")

    def __neg__(self) -> "Tensor":
        return self.map("neg")

    def __invert__(self) -> "Tensor":
        return self.map("not")

    def __add__(self, other: Operand) -> "Tensor":
        return self.map("add", other)

    def __radd__(self, other: Number) -> "Tensor":
        return self + other

    def __sub__(self, other: Operand) -> "Tensor":
        return self.map("sub", other)

    def __rsub__(self, other: Number) -> "Tensor":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Tensor":
        return self.map("mul", other)

    def __rmul__(self, other: Number) -> "Tensor":
        return self * other

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.map("div", other)

    def __rtruediv__(self, other: Number) -> "Tensor":
        return self.like(other) / self

    def __matmul__(self, other: "Tensor") -> "Tensor":
        return self.apply(Matmul(), other)

    def __and__(self, other: Operand) -> "Tensor":
        return self.map("and", other)

    def __or__(self, other: Operand) -> "Tensor":
        return self.map("or", other)

    def __xor__(self, other: Operand) -> "Tensor":
        return self.map("xor", other)

    def __rshift__(self, other: Operand) -> "Tensor":
        return self.map("shift_right", other)

    def __lt__(self, other: Operand) -> "Tensor":
        return self.map("lt", other)

    def __le__(self, other: Operand) -> "Tensor":
        return self.map("le", other)

    def __gt__(self, other: Operand) -> "Tensor":
        return self.like(other).map("lt", self)

    def __ge__(self, other: Operand) -> "Tensor":
        return self.like(other).map("le", self)


ErrorType: TypeAlias = type[Exception]


def emit(builder: Builder, op: Op, *operands: Tensor) -> Tensor:
    return Tensor(builder, builder.add(op, *(operand.value for operand in operands)).output)


def constant(builder: Builder, array: Array) -> Tensor:
    return emit(builder, Constant(array))


def scalar(builder: Builder, number: Number, dtype: DType) -> Tensor:
    """A rank-0 tensor. The number converts as `cast` would, so integers wrap."""
    if not isinstance(number, int | float):
        number = builder.sizes.simplify(number)
        if not isinstance(number, int):
            return emit(builder, DimValue(number)).cast(dtype)
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        number = float(number) if dtype.is_float else (number + 2**63) % 2**64 - 2**63
    with np.errstate(all="ignore"):
        return constant(builder, Cast(dtype).compute(TensorType(dtype, ()).concrete({}), np.array(number)))


def full(builder: Builder, shape: Iterable[Dim], number: Number, dtype: DType) -> Tensor:
    return scalar(builder, number, dtype).broadcast(shape)


def iota(builder: Builder, size: Dim) -> Tensor:
    return emit(builder, Iota(size))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else parts[0].apply(Concat(axis), *parts[1:])
