"""The fast paths of `nn.TransformerEncoderLayer` and `nn.MultiheadAttention`."""

import math
from collections.abc import Sequence
from typing import Any

from fxlower import ops
from fxlower.frontend.aten.arguments import aten, require_rank, static_int
from fxlower.frontend.aten.linear import linear
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import same_dtype
from fxlower.ir import DType
from fxlower.ops import Tensor
from fxlower.runtime.dtypes import FLOATS

_MASKS_KEYS = 1
"""The `mask_type` of a [batch, keys] mask. The others already broadcast to the scores."""


@lowers(aten._native_multi_head_attention.default)
def multi_head_attention(
    ctx: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    needs_weights: bool,
    averages_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    """Any nonzero entry of the mask hides a key, and a query that sees none gives NaN."""
    dtype, depth = same_dtype(query, key, value, accepted=FLOATS), static_int(width) // static_int(heads)
    require_rank(query, "the query", 3)
    if query.numel == 0:
        raise Unsupported("its input is empty")
    q, k, v = (
        linear(ctx, x, in_weight.slice(0, at * width, width), in_bias.slice(0, at * width, width))
        .reshape([*x.shape[:2], heads, depth])
        .swap_axes(1, 2)
        for at, x in enumerate((query, key, value))
    )
    op, masks = ops.Attention(1 / math.sqrt(depth)), []
    if mask is not None:
        shape = (
            [mask.shape[0], 1, 1, mask.shape[1]] if mask_type == _MASKS_KEYS else [1] * (4 - mask.rank) + [*mask.shape]
        )
        hidden = mask.cast(DType.BOOL).reshape(shape)
        masks.append(hidden.where(ctx.scalar(-math.inf, dtype.widened), 0))
    mixed = q.apply(op, k, v, *masks)
    if mask is not None:
        mixed = hidden.reduce("min", [3]).where(math.nan, mixed)
    result = linear(ctx, mixed.cast(dtype).swap_axes(1, 2).reshape(query.shape), out_weight, out_bias)
    if not needs_weights:
        return result, None
    weights = op.scores(q, k, *masks).apply(ops.Softmax(3))
    return result, (weights.mean([1]).squeeze(1) if averages_weights else weights).cast(dtype)


@lowers(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(ctx: Context, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norm_first, eps), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = rest[15:]

    def attend(x: Tensor) -> Tensor:
        arguments = x, x, x, width, heads, *projections, mask, False, False, mask_type
        attended: Tensor = ctx.call(aten._native_multi_head_attention.default, *arguments)[0]
        return attended

    def feed_forward(x: Tensor) -> Tensor:
        hidden = ctx.call(aten.gelu.default if uses_gelu else aten.relu.default, linear(ctx, x, *dense[:2]))
        return linear(ctx, hidden, *dense[2:])

    def normalize(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        normalized: Tensor = ctx.call(aten.native_layer_norm.default, x, [width], *parameters, eps)[0]
        return normalized

    for block, parameters in ((attend, norms[:2]), (feed_forward, norms[2:])):
        x = ctx.call(aten.add.Tensor, x, block(normalize(x, parameters) if norm_first else x))
        x = x if norm_first else normalize(x, parameters)
    return x
