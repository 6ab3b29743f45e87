"""Bounds on values. They decide comparisons of positions: masks and index checks are full of `arange(n) >= 0`."""

from fxlower import ops
from fxlower.ir import Dim, DType
from fxlower.ops import Elementwise, Tensor
from fxlower.passes.folding import MOST_ELEMENTS
from fxlower.passes.rule import rule

_DEEPEST = 6
_FAR_FROM_OVERFLOW = 2**24


def value_range(x: Tensor, depth: int = 0) -> tuple[Dim, Dim] | None:
    """Bounds, both inclusive, on the elements of an i64 tensor that is made of sizes and small constants."""
    node = x.value.node
    if node is None or x.dtype is not DType.I64 or depth > _DEEPEST:
        return None
    operands = (value_range(Tensor(x.builder, value), depth + 1) for value in node.inputs)
    match node.op:
        case ops.Constant(array) if 0 < array.size <= MOST_ELEMENTS:
            low, high = int(array.min()), int(array.max())
            return (low, high) if max(-low, high) < _FAR_FROM_OVERFLOW else None
        case ops.Iota(size):
            return 0, size - 1
        case ops.DimValue(dim) if x.sizes.is_at_least(dim, -_FAR_FROM_OVERFLOW):
            return dim, dim
        case ops.Reshape() | ops.Transpose() | ops.Broadcast() | ops.Slice():
            return next(operands)
        case Elementwise("add") if (a := next(operands)) and (b := next(operands)):
            return a[0] + b[0], a[1] + b[1]
    return None


def is_never_negative(x: Tensor, depth: int = 0) -> bool:
    """Whether a float tensor is sure to have no finite element below zero, as a ReLU's result is."""
    node = x.value.node
    if node is None or not x.dtype.is_float or depth > _DEEPEST:
        return False
    operands = (is_never_negative(Tensor(x.builder, value), depth + 1) for value in node.inputs)
    match node.op:
        case ops.Constant(array):
            return bool(array.size <= MOST_ELEMENTS and (array >= 0).all())
        case Elementwise("abs") | ops.Sigmoid():
            return True
        case Elementwise("maximum"):
            return any(operands)
        case Elementwise("minimum" | "add" | "mul" | "div") | ops.Concat() | ops.Pad():
            return all(operands)
        case ops.Reshape() | ops.Transpose() | ops.Broadcast() | ops.Slice() | ops.Take() | ops.Cast() | ops.Pool():
            return next(operands)
    return False


@rule(Elementwise)
def decide_comparison(op: Elementwise, *operands: Tensor) -> Tensor | None:
    if op.function not in ("lt", "le") or not ((a := value_range(operands[0])) and (b := value_range(operands[1]))):
        return None
    sizes, is_strict = operands[0].sizes, op.function == "lt"
    always, never = sizes.is_at_least(b[0], a[1] + int(is_strict)), sizes.is_at_least(a[0], b[1] + int(not is_strict))
    if not (always or never):
        return None
    return ops.full(operands[0].builder, op.infer(sizes, *(x.type for x in operands)).shape, always, DType.BOOL)


RULES = [decide_comparison]
