"""Lowerings of prims ops, which torch's decompositions and `TorchRefsMode` produce.

Most are an aten op under another name. Those here differ: they are stricter, or take their arguments otherwise.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fxlower.frontend.aten import reductions, views
from fxlower.frontend.aten.arguments import aten, with_dim, wrap_axes, wrap_axis
from fxlower.frontend.lowering import Context, Unsupported, core_dtype, lowers
from fxlower.frontend.rules.promotion import convert, expand, result_type
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import Dim, ShapeError, dims
from fxlower.ops import Operand, Tensor

prims: Any = torch.ops.prims

_SAME_AS_DEFAULT = """
    abs acos acosh asin asinh atan atanh cos cosh bitwise_not ceil erf exp expm1 exp2 floor isfinite log log1p log2
    log10 reciprocal neg round rsqrt sign signbit sin sinh sqrt tan tanh trunc atan2 fmax fmin hypot maximum minimum
    clone cat full full_like scalar_tensor empty_strided empty_permuted
"""
_SAME_AS_TENSOR_OVERLOAD = "add sub mul bitwise_and bitwise_or bitwise_xor eq ne ge gt le lt fmod remainder"
_RENAMED: dict[OpOverload, OpOverload] = {
    **{getattr(prims, name).default: getattr(aten, name).default for name in _SAME_AS_DEFAULT.split()},
    **{getattr(prims, name).default: getattr(aten, name).Tensor for name in _SAME_AS_TENSOR_OVERLOAD.split()},
    prims.pow.default: aten.pow.Tensor_Tensor,
    prims.shift_left.default: aten.bitwise_left_shift.Tensor,
    prims.shift_right_arithmetic.default: aten.bitwise_right_shift.Tensor,
    prims.where.default: aten.where.self,
    prims.fill.default: aten.fill.Scalar,
    prims.rev.default: aten.flip.default,
    prims.transpose.default: aten.permute.default,
    prims.view_of.default: aten.alias.default,
    prims.view_of_dtype.default: aten.view.dtype,
    prims.empty.default: aten.empty.memory_format,
}


def _as_aten(target: OpOverload, ctx: Context, *args: Any, requires_grad: bool = False, **kwargs: Any) -> Any:
    return ctx.call(target, *args, **kwargs)


for _prim, _target in _RENAMED.items():
    lowers(_prim)(partial(_as_aten, _target))


@lowers(prims.div.default)
def div(ctx: Context, left: Operand, right: Operand) -> Any:
    return ctx.call(
        aten.div.Tensor_mode, left, right, rounding_mode=None if result_type(left, right).is_float else "trunc"
    )


@lowers(prims.convert_element_type.default)
def convert_element_type(ctx: Context, x: Operand, dtype: torch.dtype) -> Tensor:
    return convert(ctx, x, core_dtype(dtype))


@lowers(prims.device_put.default)
def device_put(ctx: Context, x: Tensor, device: torch.device, non_blocking: bool) -> Any:
    return ctx.call(aten._to_copy.default, x, device=device)


@lowers(prims.copy_strided.default)
def copy_strided(ctx: Context, x: Tensor, strides: object) -> Tensor:
    return x


@lowers(prims.iota.default)
def iota(
    ctx: Context, length: Dim, *, start: Dim, step: Dim, dtype: torch.dtype, device: torch.device, **_: Any
) -> Tensor:
    if torch.device(device).type != "cpu":
        raise Unsupported("its result is not in CPU memory")
    return (ctx.iota(length) * step + start).cast(core_dtype(dtype))


@lowers(prims.squeeze.default)
def squeeze(ctx: Context, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Unlike aten's, it refuses an axis whose size is not 1."""
    return x.squeeze(*wrap_axes(axes, x.rank))


@lowers(prims.reshape.default)
def reshape(ctx: Context, x: Tensor, shape: Sequence[Dim]) -> Tensor:
    return x.reshape(shape)


lowers(prims.collapse_view.default, prims.collapse.default)(views.flatten)


@lowers(prims.split_dim.default)
def split_dim(ctx: Context, x: Tensor, dim: int, outer: Dim) -> Tensor:
    axis = wrap_axis(dim, x.rank)
    ctx.sizes.require(outer, ">=", 1, "the outer length must be positive")
    inner = dims.floor_div(x.shape[axis], outer)
    ctx.sizes.require_equal(outer * inner, x.shape[axis], "the outer length must divide the dimension")
    return x.reshape(with_dim(x.shape, axis, outer, inner))


@lowers(prims.broadcast_in_dim.default)
def broadcast_in_dim(ctx: Context, x: Tensor, shape: Sequence[Dim], places: Sequence[int]) -> Tensor:
    if len(places) != x.rank or list(places) != sorted(set(places) & set(range(len(shape)))):
        raise ShapeError(f"{list(places)} must give, in order, the place of each axis of {x.type} in the result")
    sizes = dict(zip(places, x.shape, strict=True))
    return expand(ctx, x.reshape(sizes.get(axis, 1) for axis in range(len(shape))), shape)


def _reduction(
    target: OpOverload, ctx: Context, x: Tensor, axes: Sequence[int] | None, *, output_dtype: Any = None
) -> Tensor:
    """Nothing is promoted."""
    result: Tensor = ctx.call(target, x, axes)
    return result.cast(core_dtype(output_dtype) if output_dtype else x.dtype)


lowers(prims.sum.default)(partial(_reduction, aten.sum.dim_IntList))
lowers(prims.prod.default)(partial(_reduction, aten.prod.dim_int))
lowers(prims.amax.default)(partial(_reduction, aten.amax.default))
lowers(prims.amin.default)(partial(_reduction, aten.amin.default))


@lowers(prims.var.default)
def var(
    ctx: Context, x: Tensor, axes: Sequence[int] | None, correction: "Operand | None", *, output_dtype: Any = None
) -> Tensor:
    variance, _ = reductions.moments(False, ctx, x, axes, correction=correction)
    return variance.cast(core_dtype(output_dtype) if output_dtype else x.dtype)
