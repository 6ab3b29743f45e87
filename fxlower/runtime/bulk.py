"""A call may pass hundreds of tensors, with cold caches. These handle them all with no Python call for each."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxlower import ops
from fxlower.frontend import torch_private
from fxlower.frontend.lowering import TORCH_DTYPES
from fxlower.ir import Bindings, Shape, Value, dims


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], list[Any]]:
    """Takes the items at these positions."""
    if len(positions) < 2:  # `itemgetter` would not give a tuple.
        return lambda items: [items[at] for at in positions]
    pick = operator.itemgetter(*positions)
    return lambda items: list(pick(items))


def allocator(values: Sequence[Value]) -> Callable[[Bindings], list[torch.Tensor]]:
    """Makes a new tensor for each value."""
    shapes = dims.evaluator_of_each(value.type.shape for value in values)
    strides = dims.evaluator_of_each(map(_strides, values))
    dtypes = [TORCH_DTYPES[value.type.dtype] for value in values]
    return lambda sizes: list(map(torch_private.empty_strided, shapes(sizes), strides(sizes), dtypes))


def _strides(value: Value) -> Shape:
    op, shape = value.node.op if value.node else None, value.type.shape
    if isinstance(op, ops.Materialize) and op.strides != dims.dense_strides(shape):
        return op.strides
    return dims.dense_strides(tuple(dims.maximum(dim, 1) for dim in shape))  # As torch has them for an empty axis.
