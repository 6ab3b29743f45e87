"""Reading aten's arguments as eager does: axes, positions and per-axis lists. Also small helpers for shapes."""

from collections.abc import Sequence
from typing import Any

import torch

from fxlower.frontend.lowering import Context, Unsupported
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import Dim, ShapeError, dims
from fxlower.ops import Operand, Tensor

aten: Any = torch.ops.aten

Ints = Sequence[int]


def overload_named(name: str) -> OpOverload:
    """An aten op, from a name such as `add.Tensor`, or `neg` for the default overload."""
    packet, _, overload = name.partition(".")
    found: OpOverload = getattr(getattr(aten, packet), overload or "default")
    return found


def wrap_axis(axis: int, rank: int) -> int:
    """Rank 0 takes the axes that rank 1 does."""
    count = max(rank, 1)
    if not -count <= static_int(axis) < count:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {axis})")
    return axis % count


def wrap_axes(axes: int | Sequence[int], rank: int) -> list[int]:
    """The distinct axes named. Rank 0 has none, though it may be asked for one."""
    wrapped = [wrap_axis(axis, rank) for axis in as_list(axes)]
    if len(set(wrapped)) < len(wrapped):
        raise ShapeError(f"a dim appears multiple times in the list of dims {axes}")
    return wrapped if rank else []


def existing_axis(axis: int, x: Tensor, name: str) -> int:
    if x.rank == 0:
        raise IndexError(f"{name}() cannot be applied to a 0-dim tensor")
    return wrap_axis(axis, x.rank)


def as_list(entries: Dim | Sequence[Dim]) -> list[Dim]:
    return list(entries) if isinstance(entries, Sequence) else [entries]


def static_int(number: Dim) -> int:
    if not isinstance(number, int):
        raise Unsupported("an argument that must be fixed varies between calls")
    return number


def static_float(number: Operand) -> float:
    return number if isinstance(number, float) else float(static_int(number))


def per_axis(entries: Dim | Sequence[Dim], count: int, *, least: int = 1) -> tuple[int, ...]:
    """A window's sizes, strides or the like. One entry serves every axis."""
    numbers = tuple(map(static_int, as_list(entries)))
    if len(numbers) not in (1, count) or min(numbers) < least:
        raise Unsupported(f"{list(numbers)} is not valid for {count} spatial axes")
    return numbers * (count // len(numbers))


def is_negative(ctx: Context, number: Dim) -> Dim:
    """1 or 0."""
    return ctx.sizes.simplify(dims.minimum(dims.maximum(-number, 0), 1))


def from_end(ctx: Context, position: Dim, size: Dim) -> Dim:
    """A negative position counts from the end."""
    return ctx.sizes.simplify(position + size * is_negative(ctx, position))


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else x.reshape([1])


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shape a vector so that it broadcasts along `axis` of a tensor of that rank."""
    return vector.reshape([vector.numel, *[1] * (rank - axis - 1)])


def with_dim(shape: Sequence[Dim], axis: int, *entries: Dim) -> list[Dim]:
    """The shape with one axis replaced by any number of others."""
    return [*shape[:axis], *entries, *shape[axis + 1 :]]


def flatten_from(x: Tensor, axis: int) -> Tensor:
    return x.reshape([*x.shape[:axis], dims.product(x.shape[axis:])])


def require_rank(x: Tensor, name: str, *ranks: int) -> None:
    if x.rank not in ranks:
        raise ShapeError(f"{name} must have rank {' or '.join(map(str, ranks))}, but it is {x.type}")
