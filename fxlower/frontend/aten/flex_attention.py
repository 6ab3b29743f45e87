"""`flex_attention`, a block of queries at a time, so that the scores of all pairs never exist at once.

As in eager, a block mask means what its `mask_mod` says, and its lists of blocks are not read.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import along, aten
from fxlower.frontend.lowering import Context, Unsupported, lowers_named
from fxlower.frontend.rules.promotion import expand, same_dtype
from fxlower.ir import Builder, DType, Shape, dims
from fxlower.ops import Tensor
from fxlower.ops.batching import CannotBatch, batched, shared
from fxlower.runtime.dtypes import FLOATS

_MOST_QUERIES = 64
_AXES = 4
"""The axes of the scores: batch, head, query and key."""


@lowers_named("flex_attention")
def flex_attention(
    ctx: Context,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    of_score: Sequence[Any] = (),
    of_mask: Sequence[Any] = (),
) -> list[Tensor]:
    """The result, and for each query the log-sum-exp and the largest of its scores, both in base 2 and f32."""
    dtype, captured = same_dtype(q, k, v, accepted=FLOATS), [*of_score, *of_mask]
    tensors = [each for each in (scale, *captured) if isinstance(each, Tensor)]
    if any(each.dtype is DType.OPAQUE for each in tensors):
        raise Unsupported("it captures a tensor that only PyTorch can read")
    (batch, heads, length, _), groups = q.shape, k.shape[1]
    k, v = (expand(ctx, each, (batch, *each.shape[1:])).widened() for each in (k, v))
    count = dims.ceil_div(length, _MOST_QUERIES)
    size = dims.ceil_div(length, dims.maximum(count, 1))
    modified = partial(_modified, score_mod, block_mask[-1], len(of_score))

    def product(per_head: Tensor, per_group: Tensor) -> Tensor:
        rows = per_head.reshape((batch, groups, dims.floor_div(heads, groups) * size, per_head.shape[3]))
        return (rows @ per_group).reshape((batch, heads, size, per_group.shape[3]))

    def step(number: Tensor, *operands: Tensor) -> list[Tensor]:
        results, (q, k, v, *given), inner = operands[:3], operands[3:], ctx.nested(number.builder)
        entered = {outer: type(outer)(each.builder, each.value) for outer, each in zip(tensors, given, strict=True)}
        factor, *others = (entered[each] if isinstance(each, Tensor) else each for each in (scale, *captured))
        queries = (number * size + inner.iota(size)).map("minimum", length - 1)
        scores = product(q.take(2, queries).widened(), k.swap_axes(2, 3))
        scores = _for_each_score(inner, modified, inner.call(aten.mul.Tensor, scores, factor), queries, others)
        peak = scores.reduce("max", [3])
        weights = (scores - peak.eq(-math.inf).where(0, peak)).map("exp")
        total = weights.reduce("sum", [3])
        divisor = total.eq(0).where(1, total)  # A query that sees no key gives zeros.
        if dtype.is_half:  # Eager rounds the probabilities.
            attended = product((weights / divisor).cast(dtype).widened(), v)
        else:
            attended = product(weights, v) / divisor
        normalizer = floats.is_inf(peak).where(peak, total.map("log") + peak)
        blocks = attended.cast(dtype), normalizer / math.log(2), peak / math.log(2)
        return [x.scatter(2, queries.reshape((1, 1, size, 1)), block) for x, block in zip(results, blocks, strict=True)]

    statistic = ctx.full((batch, heads, length, 1), 0, dtype.widened)
    blank = ctx.full((batch, heads, length, v.shape[3]), 0, dtype)
    result, *statistics = ops.repeat(count, [blank, statistic, statistic], [q, k, v, *tensors], step)
    return [result, *(each.squeeze(3).cast(DType.F32) for each in statistics)]


def _for_each_score(
    ctx: Context, function: Callable[..., Any], scores: Tensor, queries: Tensor, captured: Sequence[Any]
) -> Tensor:
    """Lowers a function of one score, its place and the captured values, and then applies that to all the scores."""
    places = [queries if axis == 2 else ctx.iota(size) for axis, size in enumerate(scores.shape)]
    operands = [scores, *(shared(along(x, axis, _AXES), axis) for axis, x in enumerate(places))]
    one = ctx.nested(Builder(ctx.sizes))

    def enter(x: Tensor, shape: Shape) -> Tensor:
        return type(x)(one.builder, one.builder.input(x.type.with_shape(shape)))

    arguments = [enter(x, ()) for x in operands]
    arguments += [enter(x, x.shape) if isinstance(x, Tensor) else x for x in captured]
    operands += [shared(x, _AXES) for x in captured if isinstance(x, Tensor)]
    graph = one.builder.finish([one.trace(function, *arguments).value])
    try:
        return batched(ctx.builder, graph, operands, _AXES)[0].cast(scores.dtype).broadcast(scores.shape)
    except CannotBatch as name:
        raise Unsupported(f"its score_mod or mask_mod needs {name}") from None


def _modified(score_mod: GraphModule, mask_mod: GraphModule, count: int, score: torch.Tensor, *operands: Any) -> Any:
    """One score, or -inf if it is masked. After its place come `count` values that `score_mod` captured."""
    place, captured = operands[:_AXES], operands[_AXES:]
    is_seen, hidden = _Untyped(mask_mod).run(*place, *captured[count:]), score.new_full((), -math.inf)
    return torch.where(is_seen, _Untyped(score_mod).run(score, *place, *captured[:count]), hidden)


class _Untyped(torch.fx.Interpreter):
    """Skips assertions of dtypes: the functions were traced on places in int32, and eager gives them int64."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if target is aten._assert_tensor_metadata.default else super().call_function(target, args, kwargs)
