"""Rules for pointwise ops. All are exact: NaN, infinities, signed zeros and explicit rounding stay as they are."""

import math

from fxlower import ops
from fxlower.ir import DType, Shape
from fxlower.ops import Tensor
from fxlower.passes.rule import Declined, made_by, rule, uniform_value

_HOLDS_EXACTLY: dict[DType, set[DType]] = {
    DType.BOOL: set(DType) - {DType.OPAQUE},
    DType.U8: {DType.I16, DType.I32, DType.I64},
    DType.I8: {DType.I16, DType.I32, DType.I64},
    DType.I16: {DType.I32, DType.I64},
    DType.I32: {DType.I64},
    DType.F16: {DType.F32, DType.F64},
    DType.BF16: {DType.F32, DType.F64},
    DType.F32: {DType.F64},
}
_RIGHT_IDENTITIES = {"add": -0.0, "sub": 0.0, "mul": 1.0, "div": 1.0, "or": 0.0, "xor": 0.0}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor"}


def _result_shape(*operands: Tensor) -> Shape:
    return operands[0].sizes.simplify_all(ops.broadcast_shapes(operands[0].sizes, *(x.shape for x in operands)))


@rule(ops.Cast)
def merge_casts(op: ops.Cast, x: Tensor) -> Tensor | Declined | None:
    if not (inner := made_by(x, ops.Cast)):
        return None
    (source,) = inner[1]
    if x.dtype not in _HOLDS_EXACTLY.get(source.dtype, ()):
        return Declined("first_cast_is_exact")
    return source.cast(op.dtype)


@rule(ops.Elementwise)
def drop_identity_operand(op: ops.Elementwise, *operands: Tensor) -> Tensor | Declined | None:
    is_all_true = op.function == "and" and operands[0].dtype is DType.BOOL
    identity = 1.0 if is_all_true else _RIGHT_IDENTITIES.get(op.function)
    if identity is None:
        return None
    for kept, other in (operands, operands[::-1]) if op.function in _COMMUTATIVE else (operands,):
        if (value := uniform_value(other)) == identity:
            if kept.dtype.is_float and math.copysign(1, value) != math.copysign(1, identity):
                return Declined("keeps_signed_zero")
            return kept.broadcast(_result_shape(*operands))
    return None


@rule(ops.Where)
def choose_known_branch(op: ops.Where, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor | None:
    if (value := uniform_value(condition)) is None:
        return None
    return (then if value else otherwise).broadcast(_result_shape(condition, then, otherwise))


@rule(ops.Pointwise)
def sink_broadcast(op: ops.Pointwise, *operands: Tensor) -> Tensor | None:
    """Compute on the distinct elements, and stretch afterwards if that is still needed."""
    sources = [found[1][0] if (found := made_by(x, ops.Broadcast)) else x for x in operands]
    if all(source is x for source, x in zip(sources, operands, strict=True)):
        return None
    return sources[0].apply(op, *sources[1:]).broadcast(_result_shape(*operands))


@rule(ops.Pointwise)
def sink_reshape(op: ops.Pointwise, *operands: Tensor) -> Tensor | Declined | None:
    """f(reshape(x)) becomes reshape(f(x)), which then meets and cancels the next reshape. No rule moves one back."""
    sources = [found[1][0] if (found := made_by(x, ops.Reshape)) else None for x in operands]
    if not any(source is not None for source in sources):
        return None
    shape = _result_shape(*operands)
    views = {at: source for at, source in enumerate(sources) if source is not None and operands[at].shape == shape}
    if not views:
        return Declined("view_is_not_broadcast")
    if not all(source.type.ranked for source in views.values()):
        return Declined("source_is_ranked")
    inner_shape, *others = (source.shape for source in views.values())
    # Equal element counts are not enough: [2,3] and [3,2] would not pair the same elements, and [6,1] would broadcast.
    if any(other != inner_shape for other in others):
        return Declined("sources_share_a_shape")
    # Any other operand stays as it is, so it must mean the same against both shapes: a bias does, a residual does not.
    staying = [x for at, x in enumerate(operands) if at not in views and x.numel != 1]
    if any(shape[-x.rank :] != inner_shape[-x.rank :] for x in staying):
        return Declined("other_operands_span_kept_axes")
    moved = [views.get(at, x.reshape(()) if x.numel == 1 else x) for at, x in enumerate(operands)]
    return moved[0].apply(op, *moved[1:]).reshape(shape)


RULES = [merge_casts, drop_identity_operand, choose_known_branch, sink_broadcast, sink_reshape]
