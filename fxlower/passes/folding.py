"""Computes at compile time what depends on no input. The values come from the ops' own definitions."""

import numpy as np

from fxlower import ops
from fxlower.ir import Array, Node

FOLD_RULE = "fold"

MOST_ELEMENTS = 4096
"""A larger result is folded only if it takes no more memory than one of its operands."""


def fold(node: Node) -> ops.Constant | None:
    out = node.outputs[0].type
    if isinstance(node.op, ops.Constant | ops.Composite) or not (out.is_static and out.ranked):
        return None
    if out.numel == 0:
        return ops.Constant(np.empty(out.shape, out.dtype.numpy))
    operands = _constant_operands(node)
    if operands is None or node.op.dims():
        return None
    # A broadcast costs an executor nothing, and says more than its elements do.
    cap = 1 if isinstance(node.op, ops.Broadcast) else MOST_ELEMENTS
    if out.numel > cap and out.numel * out.dtype.itemsize > max((each.nbytes for each in operands), default=0):
        return None
    return ops.Constant(*ops.evaluate(node, operands, {}))


def is_passed_check(node: Node) -> bool:
    """A check that fails is left to fail when it runs."""
    condition = node.inputs[0].node
    if condition and isinstance(condition.op, ops.Broadcast):
        condition = condition.inputs[0].node
    return condition is not None and isinstance(condition.op, ops.Constant) and bool(condition.op.array.all())


def _constant_operands(node: Node) -> list[Array] | None:
    arrays = [value.node.op.array for value in node.inputs if value.node and isinstance(value.node.op, ops.Constant)]
    return arrays if len(arrays) == len(node.inputs) else None
