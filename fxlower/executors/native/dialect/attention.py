"""Attention in the dtypes that have no fused kernel."""

from dataclasses import replace

from fxlower import ops
from fxlower.ir import DType
from fxlower.ops import Tensor
from fxlower.passes.once import IsFrozen, one_shot

_MOST_QUERIES_AT_ONCE = 64


@one_shot(ops.Attention)
def attention_in_blocks(op: ops.Attention, is_frozen: IsFrozen, q: Tensor, *others: Tensor) -> Tensor | None:
    """Expands attention for a few queries at a time, so that the scores take memory in proportion to the keys alone."""
    if q.dtype.widened is DType.F32:
        return None

    def block(take: ops.TakeBlock, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor:
        mask = tuple(each if each.shape[2] == 1 else take(each, 2) for each in mask)
        scores = replace(op, causal=False).scores(take(q, 2), k, *mask)
        return op.attended(op.hiding_later_keys(scores, take(ops.iota(q.builder, q.shape[2]), 0)), v)

    shape = (*q.shape[:3], others[1].shape[3])
    return ops.in_blocks(shape, q.dtype, 2, _MOST_QUERIES_AT_ONCE, [q, *others], block)
