"""Ops that are defined by their expansion into primitives. An executor claims one, or is given the expansion."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxlower.ir import Builder, Op, Sizes, TensorType, Value, dims
from fxlower.ops.elementwise import Pointwise
from fxlower.ops.tensor import Tensor, iota
from fxlower.runtime.dtypes import FLOATS, REALS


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
    """Over the last axis, without a weight."""

    eps: float

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(x.rank > 0, "there must be an axis")
        super().infer(sizes, x)
        return x

    def expand(self, x: Tensor) -> Tensor:
        return x * (1 / ((x * x).mean([x.rank - 1]) + self.eps).map("sqrt"))


@dataclass(frozen=True)
class Attention(Composite):
    """softmax(scale * q k^T + mask) v, for q [B,H,L,E], k [B,G,S,E] and v [B,G,S,V], where G divides H.

    The operands may be 16-bit floats; the result is then f32. The optional mask has the result's dtype, and rank 4 that
    broadcasts to [B,H,L,S]. If `causal`, query i sees keys 0 to i. A query whose scores are all -inf gives zeros.
    """

    scale: float
    causal: bool = False
    may_round: bool = False
    """An executor may round the operands of both products to bfloat16."""

    def infer(self, sizes: Sizes, q: TensorType, k: TensorType, v: TensorType, *mask: TensorType) -> TensorType:
        self.expect(all(each.rank == 4 for each in (q, k, v, *mask)), "operands must have rank 4")
        self.expect(q.dtype is k.dtype is v.dtype and q.dtype in FLOATS, "q, k and v must share a float dtype")
        (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
        sizes.require_same_shape(k.shape, (batch, groups, keys, width), "the keys must fit the queries")
        sizes.require_same_shape(v.shape[:3], (batch, groups, keys), "the values must fit the keys")
        if heads != groups:
            sizes.require(groups, ">=", 1, "there must be a key head")
            sizes.require_equal(dims.mod(heads, groups), 0, "the key heads must divide the query heads")
        for each in mask:
            self.expect(len(mask) == 1 and each.dtype is q.dtype.widened, "the mask must have the result's dtype")
            for have, want in zip(each.shape, (batch, heads, queries, keys), strict=True):
                if have != 1:
                    sizes.require_equal(have, want, "the mask must broadcast to the scores")
        return TensorType(q.dtype.widened, (batch, heads, queries, v.shape[3]))

    def scores(self, q: Tensor, k: Tensor, mask: Tensor | None = None) -> Tensor:
        """[B,H,L,S], before the softmax."""
        scores = _grouped_matmul(q, k.swap_axes(2, 3)) * self.scale
        if mask is not None:
            scores += mask
        if self.causal:
            visible = iota(q.builder, k.shape[2]) <= iota(q.builder, q.shape[2]).unsqueeze(1)
            scores = visible.where(scores, -math.inf)
        return scores

    def expand(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        scores = self.scores(q, k, mask)
        blind = scores.reduce("max", [3]).eq(-math.inf)
        return _grouped_matmul(blind.where(0, scores.apply(Softmax(3))), v.widened())


def pivoted_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Exact where all elements are equal, as eager's running mean is. A norm would magnify a plain sum's rounding.

    The sum is of distances from the first element, if that is finite and equals the middle one, so is no lone outlier.
    """
    first, middle, origin = x, x, iota(x.builder, 1)
    for axis in axes:
        first, middle = first.take(axis, origin), middle.take(axis, origin + dims.floor_div(x.shape[axis], 2))
    pivot = (first - middle).eq(0).where(first, 0)
    return pivot + (x - pivot).mean(axes)


def _grouped_matmul(per_head: Tensor, per_group: Tensor) -> Tensor:
    """The heads of a group become extra rows, so that keys and values are not repeated."""
    (batch, heads, rows, inner), (_, groups, _, columns) = per_head.shape, per_group.shape
    if heads != groups:
        per_head = per_head.reshape((batch, groups, dims.floor_div(heads, groups) * rows, inner))
    return (per_head @ per_group).reshape((batch, heads, rows, columns))
