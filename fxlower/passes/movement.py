"""Rules that shorten chains of movement ops."""

from dataclasses import replace

from fxlower import ops
from fxlower.ops import Tensor
from fxlower.passes.rule import Declined, made_by, operands_of, rule, uniform_value


@rule(ops.TensorStaticInfoCast)
def drop_static_info_cast(op: ops.TensorStaticInfoCast, x: Tensor) -> Tensor:
    """What it learned is in the graph's sizes by now. Only a rank is news to the operand."""
    return x if x.type.ranked or not op.declared.ranked else x.reshape(op.declared.shape)


@rule(ops.Reshape)
def merge_reshapes(op: ops.Reshape, x: Tensor) -> Tensor | None:
    if inner := made_by(x, ops.Reshape):
        return inner[1][0].reshape(op.shape)
    return x if x.type.ranked and x.shape == op.shape else None


@rule(ops.Transpose)
def merge_transposes(op: ops.Transpose, x: Tensor) -> Tensor | None:
    if inner := made_by(x, ops.Transpose):
        return inner[1][0].transpose(inner[0].permutation[axis] for axis in op.permutation)
    return None


@rule(ops.Transpose)
def transpose_of_unit_axes_is_reshape(op: ops.Transpose, x: Tensor) -> Tensor | None:
    moved = [axis for axis in op.permutation if x.shape[axis] != 1]
    return x.reshape(x.shape[axis] for axis in op.permutation) if moved == sorted(moved) else None


@rule(ops.Broadcast)
def merge_broadcasts(op: ops.Broadcast, x: Tensor) -> Tensor | None:
    if inner := made_by(x, ops.Broadcast):
        return inner[1][0].broadcast(op.shape)
    adds_only_unit_axes = (1,) * (len(op.shape) - x.rank) + x.shape == op.shape
    return x.reshape(op.shape) if adds_only_unit_axes else None


@rule(ops.Reshape, ops.Transpose, ops.Slice)
def move_one_element(op: ops.Reshape | ops.Transpose | ops.Slice, x: Tensor) -> Tensor | None:
    """However a broadcast scalar is rearranged, it is one still."""
    inner = made_by(x, ops.Broadcast)
    if not inner or inner[1][0].rank:
        return None
    return inner[1][0].broadcast(op.infer(x.sizes, x.type).shape)


@rule(ops.Slice)
def merge_slices(op: ops.Slice, x: Tensor) -> Tensor | None:
    if (inner := made_by(x, ops.Slice)) and inner[0].axis == op.axis:
        first, (source,) = inner
        return source.slice(op.axis, first.start + op.start * first.step, op.size, first.step * op.step)
    is_whole = op.step == 1 and op.start == 0 and op.size == x.shape[op.axis]
    return x if is_whole else None


@rule(ops.Concat)
def drop_empty_parts(op: ops.Concat, *parts: Tensor) -> Tensor | None:
    filled = [part for part in parts if part.shape[op.axis] != 0] or [parts[0]]
    return ops.concat(filled, op.axis) if len(filled) < len(parts) else None


@rule(ops.Concat)
def rejoin_slices(op: ops.Concat, *parts: Tensor) -> Tensor | None:
    """The parts of a complex tensor are taken from pairs, and often go back unchanged."""
    if not (first := made_by(parts[0], ops.Slice)):
        return None
    (source,) = first[1]
    start = stop = first[0].start
    for part in parts:
        found = operands_of(part, ops.Slice(op.axis, stop, part.shape[op.axis], 1))
        if not found or found[0].value is not source.value:
            return None
        stop += part.shape[op.axis]
    return source.slice(op.axis, start, stop - start)


@rule(ops.Take)
def take_of_iota_is_slice(op: ops.Take, x: Tensor, indices: Tensor) -> Tensor | None:
    if made_by(indices, ops.Iota) and x.sizes.is_at_least(x.shape[op.axis], indices.numel):
        return x.slice(op.axis, 0, indices.numel)
    return None


@rule(ops.Conv)
def convolution_pads_itself(op: ops.Conv, x: Tensor, weight: Tensor) -> Tensor | Declined | None:
    """Models that come from TensorFlow pad apart, since their padding can be uneven."""
    if op.transposed or not (inner := made_by(x, ops.Pad)):
        return None
    (batch, channels, *spatial), (source, fill) = inner[0].widths, inner[1]
    if uniform_value(fill) != 0:
        return Declined("pads_with_zeros")
    known = [(before, after) for before, after in spatial if isinstance(before, int) and isinstance(after, int)]
    if not batch == channels == (0, 0) or known != spatial:
        return Declined("pads_space_by_known_widths")
    padding = tuple((a + b, c + d) for (a, c), (b, d) in zip(known, op.padding, strict=True))
    return source.apply(replace(op, padding=padding), weight)


RULES = [
    merge_reshapes,
    merge_transposes,
    transpose_of_unit_axes_is_reshape,
    merge_broadcasts,
    move_one_element,
    merge_slices,
    drop_empty_parts,
    rejoin_slices,
    take_of_iota_is_slice,
    convolution_pads_itself,
]
