"""Rules that find a composite in its pieces, or tell one more of its operands."""

from dataclasses import replace

import numpy as np

from fxlower import ops
from fxlower.ir import Shape, dims
from fxlower.ops import Elementwise, Tensor
from fxlower.passes.rule import Declined, made_by, operands_of, rule, uniform_value

_ADD, _MUL, _DIV, _SQRT = map(Elementwise, ("add", "mul", "div", "sqrt"))


@rule(Elementwise)
def recognise_rms_norm(op: Elementwise, *operands: Tensor) -> Tensor | Declined | None:
    """x * (1 / sqrt(sum(x * x) / n + eps))"""
    for x, factor in (operands, operands[::-1]) if op == _MUL else ():
        if not ((reciprocal := operands_of(factor, _DIV)) and uniform_value(reciprocal[0]) == 1):
            continue
        if not ((root := operands_of(reciprocal[1], _SQRT)) and (shifted := operands_of(root[0], _ADD))):
            continue
        if not ((mean := operands_of(shifted[0], _DIV)) and (total := made_by(mean[0], ops.Reduce))):
            continue
        if not (square := operands_of(total[1][0], _MUL)) or any(each.value is not x.value for each in square):
            continue
        if total[0] != ops.Reduce("sum", (x.rank - 1,)):
            return Declined("sums_the_last_axis")
        if not _is_size(mean[1], x.shape[-1]):
            return Declined("divides_by_the_length")
        if (eps := uniform_value(shifted[1])) is None or factor.shape != mean[0].shape or factor.rank != x.rank:
            return Declined("eps_is_one_constant")
        return x.apply(ops.RmsNorm(eps))
    return None


def _is_size(x: Tensor, size: dims.Dim) -> bool:
    if (cast := made_by(x, ops.Cast)) and (value := made_by(cast[1][0], ops.DimValue)):
        return x.sizes.is_equal(value[0].dim, size)
    return x.rank == 0 and uniform_value(x) == size


@rule(ops.Attention)
def group_repeated_heads(op: ops.Attention, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor | Declined | None:
    """Models spell grouped heads by repeating each key and value head, which copies the whole cache."""
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys is None and values is None:
        return None
    if keys is None or values is None or keys.shape[1] != values.shape[1]:
        return Declined("keys_and_values_repeat_alike")
    return q.apply(op, keys, values, *mask)


def _unrepeated(x: Tensor) -> Tensor | None:
    """[B,G,S,E], if `x` is that broadcast to [B,G,n,S,E] and reshaped to [B,G*n,S,E]."""
    if not ((merged := made_by(x, ops.Reshape)) and (stretched := made_by(merged[1][0], ops.Broadcast))):
        return None
    (batch, _, *rest), wide, (source,) = x.shape, stretched[0].shape, stretched[1]
    if len(wide) != 5 or (wide[0], *wide[3:]) != (batch, *rest) or source.shape != (*wide[:2], 1, *rest):
        return None
    return source.reshape((*wide[:2], *rest))


@rule(ops.Attention)
def simplify_mask(op: ops.Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor | None:
    """Attention broadcasts its mask itself, and can skip what a causal one hides."""
    if mask is None:
        return None
    if uniform_value(mask) == 0:
        return q.apply(op, k, v)
    if stretched := made_by(mask, ops.Broadcast):
        (source,) = stretched[1]
        return q.apply(op, k, v, source.reshape((1,) * (4 - source.rank) + source.shape))
    is_whole = mask.shape[2:] == (q.shape[2], k.shape[2])
    return q.apply(replace(op, causal=True), k, v) if is_whole and _is_causal(mask) else None


def _is_causal(mask: Tensor) -> bool:
    """0 where column <= row and -inf elsewhere: folded, or still as that comparison."""
    if constant := made_by(mask, ops.Constant):
        array = constant[0].array
        return bool((array == np.where(np.tri(array.shape[2], array.shape[3]), 0, -np.inf)).all())
    if not (choice := operands_of(mask, ops.Where())) or list(map(uniform_value, choice[1:])) != [0, -np.inf]:
        return False
    sides = operands_of(choice[0], Elementwise("le"))
    return sides is not None and _counts(sides[0], mask.shape[3:]) and _counts(sides[1], (mask.shape[2], 1))


def _counts(x: Tensor, last_axes: Shape) -> bool:
    """Whether `x` is 0, 1, 2 ... in the given shape, after any leading 1s."""
    if x.shape != (1,) * (x.rank - len(last_axes)) + last_axes:
        return False
    if constant := made_by(x, ops.Constant):
        return np.array_equal(constant[0].array.reshape(-1), np.arange(x.numel))
    return made_by(reshaped[1][0] if (reshaped := made_by(x, ops.Reshape)) else x, ops.Iota) is not None


RULES = [group_repeated_heads, simplify_mask]
