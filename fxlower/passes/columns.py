"""Looks along the last axis of an attention's mask, without computing all of it."""

import math

import numpy as np

from fxlower import ops
from fxlower.ir import Dim, DType
from fxlower.ops import Elementwise, Tensor
from fxlower.passes.rule import made_by, operands_of, uniform_value


def shown_columns(mask: Tensor) -> Tensor:
    """A count past which all of an additive mask's columns are -inf."""
    choice = operands_of(mask, ops.Where())
    if choice and uniform_value(choice[2]) == -math.inf and (bound := _true_columns(choice[0])) is not None:
        return bound
    if (source := _rearranged(mask)) is not None:
        return shown_columns(source)
    is_shown = mask.ne(-math.inf).reduce("max", range(mask.rank - 1)).reshape([mask.shape[-1]])
    return largest(is_shown.where(ops.iota(mask.builder, mask.shape[-1]) + 1, 0))


def first_columns(x: Tensor, count: Dim) -> Tensor:
    """The slice, taken of what `x` is computed from, so that the other columns are never computed."""
    if x.rank == 0 or x.shape[-1] == 1:
        return x
    if _is_column_number(x):
        return ops.iota(x.builder, count).reshape((*x.shape[:-1], count))
    if (source := _rearranged(x)) is not None:
        part, shape = first_columns(source, count), (*x.shape[:-1], count)
        return part.reshape(shape) if made_by(x, ops.Reshape) else part.broadcast(shape)
    if found := made_by(x, ops.Pointwise):
        first, *others = (first_columns(each, count) for each in found[1])
        return first.apply(found[0], *others)
    return x.slice(x.rank - 1, 0, count)


def largest(x: Tensor) -> Tensor:
    return x.reduce("max", range(x.rank)).reshape(())


def _true_columns(condition: Tensor) -> Tensor | None:
    """A count past which all columns are false, if the condition compares their numbers with something."""
    if (source := _rearranged(condition)) is not None:
        return _true_columns(source)
    if parts := operands_of(condition, Elementwise("and")):
        return next((bound for bound in map(_true_columns, parts) if bound is not None), None)
    for function, inclusive in (("le", 1), ("lt", 0)):
        if (sides := operands_of(condition, Elementwise(function))) and _is_column_number(sides[0]):
            return largest(sides[1]).map("minimum", sides[0].shape[-1]) + inclusive
    return None


def _rearranged(x: Tensor) -> Tensor | None:
    """What `x` is a reshape or a broadcast of, if that has the same columns."""
    if not ((node := x.value.node) and isinstance(node.op, ops.Reshape | ops.Broadcast)):
        return None
    source = Tensor(x.builder, node.inputs[0])
    return source if source.type.ranked and source.shape[-1:] == x.shape[-1:] else None


def _is_column_number(x: Tensor) -> bool:
    if x.dtype is not DType.I64 or x.rank == 0 or x.numel != x.shape[-1]:
        return False
    if (array := ops.constant_of(x.value)) is not None:
        return np.array_equal(array.reshape(-1), np.arange(array.size))
    return made_by(x, ops.Iota) is not None or ((source := _rearranged(x)) is not None and _is_column_number(source))
