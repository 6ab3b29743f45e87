"""Ops that are defined by their expansion into primitives. An executor claims one, or is given the expansion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fxlower.ir import Builder, DType, Op, Sizes, TensorType, Value, dims
from fxlower.ops.elementwise import Pointwise
from fxlower.ops.reduction import Scan
from fxlower.ops.tensor import Tensor, full, iota
from fxlower.runtime.dtypes import NUMBERS, REALS

LONGEST_SCAN = 2**32


@dataclass(frozen=True)
class Composite(Op):
    def infer(self, sizes: Sizes, x: TensorType, *args: Any, **kwargs: Any) -> Any:
        self.expect(x.dtype in REALS and not args, "the one operand must be f32 or f64")
        return x

    def expand(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        """`expand(*operands)`: the op's definition, which may use other composites."""
        raise NotImplementedError

    def expansion(self, builder: Builder, operands: Sequence[Value]) -> tuple[Value, ...]:
        results = self.expand(*(Tensor(builder, value) for value in operands))
        return tuple(each.value for each in (results if isinstance(results, tuple) else (results,)))


@dataclass(frozen=True)
class Sigmoid(Composite, Pointwise):
    def expand(self, x: Tensor) -> Tensor:
        return 1 / (1 + (-x).map("exp"))


@dataclass(frozen=True)
class Gelu(Composite, Pointwise):
    approximate: bool = False
    """Use the tanh formula."""

    def expand(self, x: Tensor) -> Tensor:
        if self.approximate:
            return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).map("tanh"))
        return 0.5 * x * (1 + (x * math.sqrt(0.5)).map("erf"))


@dataclass(frozen=True)
class Softmax(Composite):
    """A row of nothing but -inf gives NaN."""

    axis: int

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank, "bad axis")
        super().infer(sizes, x)
        return x

    def expand(self, x: Tensor) -> Tensor:
        weights = (x - x.reduce("max", [self.axis])).map("exp")
        return weights / weights.reduce("sum", [self.axis])


@dataclass(frozen=True)
class LayerNorm(Composite):
    """(x, weight, bias) over the last axis; weight and bias have rank 1. A constant row gives exactly the bias."""

    eps: float

    def infer(self, sizes: Sizes, x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
        for each in (weight, bias):
            self.expect(each.dtype is x.dtype and each.rank == 1, "weight and bias must be vectors of x's dtype")
            sizes.require_same_shape(each.shape, x.shape[-1:], "weight and bias must have the normalized shape")
        super().infer(sizes, x)
        return x

    def expand(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        centred = x - pivoted_mean(x, [x.rank - 1])
        return RmsNorm(self.eps).expand(centred) * weight + bias


@dataclass(frozen=True)
class RmsNorm(Composite):
    """Divides by the root mean square over the last axis, without a weight."""

    eps: float

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(x.rank > 0, "there must be an axis")
        super().infer(sizes, x)
        return x

    def expand(self, x: Tensor) -> Tensor:
        return x * (1 / ((x * x).mean([x.rank - 1]) + self.eps).map("sqrt"))


@dataclass(frozen=True)
class RunningExtreme(Composite):
    """An inclusive running minimum or maximum, in which NaN wins. The axis has at most `LONGEST_SCAN` elements."""

    kind: Literal["min", "max"]
    axis: int

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank and x.dtype in NUMBERS, "bad axis or dtype")
        sizes.require(LONGEST_SCAN, ">=", x.shape[self.axis], "the axis is too long to scan")
        return x

    def expand(self, x: Tensor) -> Tensor:
        place, longest = iota(x.builder, x.shape[self.axis]), min(x.sizes.range(x.shape[self.axis]).high, LONGEST_SCAN)
        for level in range(int(max(longest - 1, 0)).bit_length()):  # Before the start, `take` clamps to the first.
            x = x.take(self.axis, place - 2**level).map(f"{self.kind}imum", x)
        return x


@dataclass(frozen=True)
class SegmentSum(Composite):
    """Sums of consecutive rows of x [N, D], in order. Sum s takes the rows from bounds[s] up to bounds[s + 1].

    Bounds are clamped into range, and one that falls counts as the highest before it.
    """

    def infer(self, sizes: Sizes, x: TensorType, bounds: TensorType) -> TensorType:
        self.expect((x.rank, bounds.rank, bounds.dtype) == (2, 1, DType.I64) and x.dtype in NUMBERS, "bad operands")
        sizes.require(bounds.numel, ">=", 1, "there must be a bound")
        return x.with_dim(0, dims.normal(bounds.numel - 1))

    def expand(self, x: Tensor, bounds: Tensor) -> Tensor:
        (rows, width), count = x.shape, bounds.numel
        rising = bounds.apply(RunningExtreme("max", 0))
        starts = full(x.builder, [rows + 1], 0, DType.I64).scatter(0, rising, bounds.like(1).broadcast([count]), "add")
        passed = starts.slice(0, 0, rows).apply(Scan("sum", 0)).unsqueeze(1)
        # The first sum and the last take the rows outside all bounds.
        return full(x.builder, [count + 1, width], 0, x.dtype).scatter(0, passed, x, "add").slice(0, 1, count - 1)


def pivot_of(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The first element, if that is finite and equals the middle one, so is no lone outlier. Otherwise 0."""
    first, middle, origin = x, x, iota(x.builder, 1)
    for axis in axes:
        first, middle = first.take(axis, origin), middle.take(axis, origin + dims.floor_div(x.shape[axis], 2))
    return (first - middle).eq(0).where(first, 0)


def pivoted_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Exact where all elements are equal, as eager's running mean is. A norm would magnify a plain sum's rounding."""
    pivot = pivot_of(x, axes)
    return pivot + (x - pivot).mean(axes)
