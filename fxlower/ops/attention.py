"""Attention, and the two ops that train it."""

import math
from dataclasses import dataclass

from fxlower.ir import Dim, Sizes, TensorType, dims
from fxlower.ops.composites import Composite, Softmax
from fxlower.ops.tensor import Tensor, iota
from fxlower.runtime.dtypes import FLOATS, REALS


@dataclass(frozen=True)
class Attending(Composite):
    """The scores are scale * q k^T + mask, for q [B,H,L,E], k [B,G,S,E] and v [B,G,S,V], where G divides H.

    The operands may be 16-bit floats; results are then f32. The optional mask has the result's dtype, and rank 4 that
    broadcasts to [B,H,L,S]. If `causal`, query i sees keys 0 to i.
    """

    scale: float
    causal: bool = False
    is_heavy = True

    def _result(self, sizes: Sizes, q: TensorType, k: TensorType, v: TensorType, *mask: TensorType) -> TensorType:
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
        return self.hiding_later_keys(scores, iota(q.builder, q.shape[2]))

    def hiding_later_keys(self, scores: Tensor, queries: Tensor) -> Tensor:
        """The scores with later keys hidden, if it is causal. `queries` has the position of each row of the scores."""
        if not self.causal:
            return scores
        return (iota(scores.builder, scores.shape[3]) <= queries.unsqueeze(1)).where(scores, -math.inf)

    def attended(self, scores: Tensor, v: Tensor) -> Tensor:
        blind = scores.reduce("max", [3]).eq(-math.inf)
        return _grouped_matmul(blind.where(0, scores.apply(Softmax(3))), v.widened())


@dataclass(frozen=True)
class Attention(Attending):
    """softmax(scores) v. A query whose scores are all -inf gives zeros."""

    may_round: bool = False
    """An executor may round the softmax and the values to bfloat16. Not q or k: the exponential would magnify that."""

    def infer(self, sizes: Sizes, *operands: TensorType) -> TensorType:
        return self._result(sizes, *operands)

    def expand(self, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor:
        return self.attended(self.scores(q, k, *mask), v)


@dataclass(frozen=True)
class AttentionWithNormalizer(Attending):
    """`Attention`, and [B,H,L,1] logarithms of what its softmax divides by. A query that sees nothing has 0 there."""

    def infer(self, sizes: Sizes, *operands: TensorType) -> tuple[TensorType, TensorType]:
        result = self._result(sizes, *operands)
        return result, result.with_dim(3, 1)

    def expand(self, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scores(q, k, *mask)
        peak = scores.reduce("max", [3])
        shift = peak.map("abs").eq(math.inf).where(0, peak)
        normalizer = (scores - shift).map("exp").reduce("sum", [3]).map("log") + shift
        return self.attended(scores, v), normalizer.eq(-math.inf).where(0, normalizer)


@dataclass(frozen=True)
class AttentionGradients(Attending):
    """The gradients of q, k and v, from (grad, normalizer, expectation, q, k, v, mask). No operand is a 16-bit float.

    `grad` is the result's gradient, and `expectation` its dot product with the result for each query. An executor
    claims this op and `AttentionWithNormalizer` together, since the two must round the scores alike.
    """

    def infer(
        self, sizes: Sizes, grad: TensorType, normalizer: TensorType, expectation: TensorType, *operands: TensorType
    ) -> tuple[TensorType, ...]:
        result = self._result(sizes, *operands)
        self.expect(operands[0].dtype in REALS, "the operands must be f32 or f64")
        grad.meet(sizes, result)
        for each in (normalizer, expectation):
            each.meet(sizes, result.with_dim(3, 1))
        return operands[:3]

    def expand(
        self, grad: Tensor, normalizer: Tensor, expectation: Tensor, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor
    ) -> tuple[Tensor, ...]:
        groups = k.shape[1]
        weights, grad = _by_group((self.scores(q, k, *mask) - normalizer).map("exp"), groups), _by_group(grad, groups)
        of_scores = weights * (grad @ v.swap_axes(2, 3) - _by_group(expectation, groups)) * self.scale
        of_queries = (of_scores @ k).reshape(q.shape)
        return of_queries, of_scores.swap_axes(2, 3) @ _by_group(q, groups), weights.swap_axes(2, 3) @ grad


def _by_group(x: Tensor, groups: Dim) -> Tensor:
    """The heads of a group become extra rows, so that keys and values are not repeated."""
    batch, heads, rows, width = x.shape
    return x if heads == groups else x.reshape((batch, groups, dims.floor_div(heads, groups) * rows, width))


def _grouped_matmul(per_head: Tensor, per_group: Tensor) -> Tensor:
    return (_by_group(per_head, per_group.shape[1]) @ per_group).reshape((*per_head.shape[:3], per_group.shape[3]))
