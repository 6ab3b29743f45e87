"""Sees through small integer tensors that are assembled from constants and sizes."""

import numpy as np

from fxlower import ops
from fxlower.ir import Array, Concrete, DType, Value

_MOST_ELEMENTS = 64
_DEEPEST = 8


def known_entries(value: Value, depth: int = 0) -> Array:
    """An object array of the value's shape: a dim for each element that is known while compiling, else None."""
    node, out = value.node, Concrete(np.dtype(object), value.type.shape)
    if node and depth < _DEEPEST and not (isinstance(node.op, ops.Slice) and node.op.dims()):
        small = all(each.type.is_static and each.type.numel <= _MOST_ELEMENTS for each in node.inputs)
        match node.op:
            case ops.Constant(array):
                return array.astype(object)
            case ops.DimValue(dim):
                return np.array(dim, object)
            case ops.Cast(DType.I64) if node.inputs[0].type.dtype.is_integer:
                return known_entries(node.inputs[0], depth + 1)
            case ops.Reshape() | ops.Slice() | ops.Concat() | ops.Broadcast() | ops.TensorStaticInfoCast() if small:
                return np.asarray(node.op.compute(out, *(known_entries(each, depth + 1) for each in node.inputs)))
    return np.full(out.shape, None, object)
