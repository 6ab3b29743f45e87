"""Sums, extremes, moments, norms and running totals."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias

import torch

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import along, at_least_1d, aten, static_float, wrap_axes, wrap_axis
from fxlower.frontend.lowering import Context, Unsupported, core_dtype, lowers
from fxlower.frontend.rules.promotion import ARITHMETIC, accept, convert, floating
from fxlower.ir import DType, ShapeError, dims
from fxlower.ops import Operand, Tensor
from fxlower.ops.composites import LONGEST_SCAN, pivoted_mean
from fxlower.runtime.dtypes import FLOATS

Axes: TypeAlias = int | Sequence[int] | None
Extreme: TypeAlias = Literal["min", "max"]
Total: TypeAlias = Literal["sum", "prod"]


def reduced_axes(x: Tensor, dim: Axes) -> list[int]:
    """The axes that a reduction runs over. No list, or an empty one, means every axis."""
    return list(range(x.rank)) if dim is None or dim in ([], ()) else wrap_axes(dim, x.rank)


def finish(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    return x if keepdim else x.squeeze(*axes)


def orderable(x: Tensor) -> Tensor:
    """Values in the same order, in a dtype that has comparisons."""
    return x.cast(DType.U8) if x.dtype is DType.BOOL else x.widened()


def _total_dtype(x: Tensor, dtype: torch.dtype | None) -> DType:
    return core_dtype(dtype) if dtype else x.dtype if x.dtype.is_float else DType.I64


def total(
    kind: Total, ctx: Context, x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    axes, result = reduced_axes(x, dim), _total_dtype(x, dtype)
    if result is DType.BOOL:
        return finish(x.cast(result).reduce("max" if kind == "sum" else "min", axes), axes, keepdim)
    return finish(x.cast(result).widened().reduce(kind, axes).cast(result), axes, keepdim)


lowers(aten.sum.default, aten.sum.dim_IntList)(partial(total, "sum"))
lowers(aten.prod.default, aten.prod.dim_int)(partial(total, "prod"))


@lowers(aten.nansum.default)
def nansum(ctx: Context, x: Tensor, dim: Axes, keepdim: bool, *, dtype: torch.dtype | None = None) -> Tensor:
    return total("sum", ctx, floats.is_nan(x.widened()).where(0, x), dim, keepdim, dtype=dtype)


@lowers(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(ctx: Context, x: Tensor, dim: Axes) -> Tensor:
    return total("sum", ctx, x.cast(DType.BOOL), dim)


@lowers(aten.mean.default, aten.mean.dim)
def mean(
    ctx: Context, x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    axes, result = reduced_axes(x, dim), accept(core_dtype(dtype) if dtype else x.dtype, FLOATS)
    return finish(x.cast(result.widened).mean(axes).cast(result), axes, keepdim)


def _truth(kind: Extreme, ctx: Context, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """Here an empty list means no axis."""
    axes = list(range(x.rank)) if dim is None else wrap_axes(dim, x.rank)
    result = finish(x.cast(DType.BOOL).reduce(kind, axes), axes, keepdim)
    return result.cast(DType.U8) if x.dtype is DType.U8 else result


lowers(aten.any.default, aten.any.dim, aten.any.dims, aten._is_any_true.default)(partial(_truth, "max"))
lowers(aten.all.default, aten.all.dim, aten.all.dims, aten._is_all_true.default)(partial(_truth, "min"))


def require_elements(ctx: Context, x: Tensor, axes: Sequence[int], error: type[Exception]) -> None:
    for axis in axes:
        ctx.sizes.require(x.shape[axis], ">=", 1, f"Expected reduction dim {axis} to have non-zero size", error)


def extreme(kind: Extreme, ctx: Context, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    axes = reduced_axes(x, dim)
    require_elements(ctx, x, axes, ShapeError if dim in (None, [], ()) else IndexError)
    return finish(x.widened().reduce(kind, axes).cast(x.dtype), axes, keepdim)


def _position(kind: Extreme, ctx: Context, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    axes = reduced_axes(x, dim)
    require_elements(ctx, x, axes, IndexError)
    line, axis = (x, axes[0]) if len(axes) == 1 else (x.reshape([x.numel]), 0)
    kept = [1 if each in axes else size for each, size in enumerate(x.shape)]
    return finish(orderable(line).apply(ops.ArgReduce(kind, axis)).reshape(kept), axes, keepdim)


def _arg_extreme(kind: Extreme, ctx: Context, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    accept(x.dtype, ARITHMETIC)
    return _position(kind, ctx, x, dim, keepdim)


def _extreme_with_position(kind: Extreme, ctx: Context, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return extreme(kind, ctx, x, dim, keepdim), _position(kind, ctx, x, dim, keepdim)


lowers(aten.amax.default, aten.max.default)(partial(extreme, "max"))
lowers(aten.amin.default, aten.min.default)(partial(extreme, "min"))
lowers(aten.argmax.default)(partial(_arg_extreme, "max"))
lowers(aten.argmin.default)(partial(_arg_extreme, "min"))
lowers(aten.max.dim)(partial(_extreme_with_position, "max"))
lowers(aten.min.dim)(partial(_extreme_with_position, "min"))


@lowers(aten.aminmax.default)
def aminmax(ctx: Context, x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return extreme("min", ctx, x, dim, keepdim), extreme("max", ctx, x, dim, keepdim)


def moments(
    root: bool, ctx: Context, x: Tensor, dim: Axes, *, correction: "Operand | None" = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """The variance, or its root, and the mean. Eager accumulates in f64, where no square of an f32 overflows."""
    dtype, axes, wide = accept(x.dtype, FLOATS), reduced_axes(x, dim), x.cast(DType.F64)
    centre = pivoted_mean(wide, axes) if dtype is DType.F64 else wide.mean(axes)  # Equal f32s add up exactly.
    centred, count = wide - centre, wide.like(dims.product(x.shape[axis] for axis in axes))
    freedom = (count - convert(ctx, 1 if correction is None else correction, DType.F64)).map("maximum", 0)
    spread = (centred * centred).reduce("sum", axes) / freedom
    spread = spread.map("sqrt") if root else spread
    return finish(spread.cast(dtype), axes, keepdim), finish(centre.cast(dtype), axes, keepdim)


lowers(aten.var_mean.correction)(partial(moments, False))
lowers(aten.std_mean.correction)(partial(moments, True))
lowers(aten.var.correction)(lambda *args, **kwargs: moments(False, *args, **kwargs)[0])
lowers(aten.std.correction)(lambda *args, **kwargs: moments(True, *args, **kwargs)[0])


@lowers(aten.var.dim)
def var(ctx: Context, x: Tensor, dim: Axes, unbiased: bool, keepdim: bool) -> Tensor:
    return moments(False, ctx, x, dim, correction=int(unbiased), keepdim=keepdim)[0]


@lowers(aten.logsumexp.default)
def logsumexp(ctx: Context, x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    dtype, axes = floating(x.dtype), reduced_axes(x, dim)
    return finish(floats.log_sum_exp(x.cast(dtype).widened(), axes).cast(dtype), axes, keepdim)


def p_norm(x: Tensor, order: float, axes: Sequence[int]) -> Tensor:
    """Keeps the axes."""
    if order == 2:
        return (x * x).reduce("sum", axes).map("sqrt")
    if order == 0:
        return x.ne(0).cast(x.dtype).reduce("sum", axes)
    size = x.map("abs")
    if math.isinf(order):
        return size.reduce("max" if order > 0 else "min", axes)
    return size.reduce("sum", axes) if order == 1 else size.map("pow", order).reduce("sum", axes).map("pow", 1 / order)


@lowers(aten.linalg_vector_norm.default)
def vector_norm(
    ctx: Context, x: Tensor, order: Operand, dim: Axes, keepdim: bool, *, dtype: torch.dtype | None = None
) -> Tensor:
    accept(x.dtype, FLOATS)
    axes, result, order = reduced_axes(x, dim), accept(_total_dtype(x, dtype), FLOATS), static_float(order)
    if order < 0 or order == math.inf:
        require_elements(ctx, x, axes, ShapeError)
    return finish(p_norm(x.cast(result).widened(), order, axes).cast(result), axes, keepdim)


def _running(kind: Total, ctx: Context, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    result = accept(_total_dtype(x, dtype), ARITHMETIC)
    line = at_least_1d(x).cast(result).widened()
    return line.apply(ops.Scan(kind, wrap_axis(dim, x.rank))).cast(result).reshape(x.shape)


lowers(aten.cumsum.default)(partial(_running, "sum"))
lowers(aten.cumprod.default)(partial(_running, "prod"))


def _running_extreme(kind: Extreme, ctx: Context, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The extremes so far, and their places. Among equals, and among NaNs, the latest wins."""
    axis, line = wrap_axis(dim, x.rank), orderable(at_least_1d(x))
    values = line.apply(ops.RunningExtreme(kind, axis))
    records = (line.eq(values) | floats.is_nan(line)).where(along(ctx.iota(line.shape[axis]), axis, line.rank), 0)
    positions = records.apply(ops.RunningExtreme("max", axis))
    return values.cast(x.dtype).reshape(x.shape), positions.reshape(x.shape)


lowers(aten.cummax.default)(partial(_running_extreme, "max"))
lowers(aten.cummin.default)(partial(_running_extreme, "min"))


@lowers(aten.logcumsumexp.default)
def logcumsumexp(ctx: Context, x: Tensor, dim: int) -> Tensor:
    dtype, line = accept(x.dtype, FLOATS), at_least_1d(x).cast(DType.F64)
    axis = wrap_axis(dim, x.rank)
    if ctx.sizes.range(line.shape[axis]).high > LONGEST_SCAN:
        raise Unsupported("the scanned axis has no bound on its size")
    # Sums are relative to the running peak. Each pass doubles the number of terms that they hold.
    length, peak = line.shape[axis], line.apply(ops.RunningExtreme("max", axis))
    shift = peak.map("maximum", -sys.float_info.max)
    sums = (line - shift).map("exp")
    for level in range(int(max(ctx.sizes.range(length).high - 1, 0)).bit_length()):
        widths = [(2**level * (each == axis), 0) for each in range(line.rank)]
        earlier, earlier_peak = sums.pad(widths, 0), peak.pad(widths, -math.inf)
        sums += earlier.slice(axis, 0, length) * (earlier_peak.slice(axis, 0, length) - shift).map("exp")
    return floats.is_inf(peak).where(peak, peak + sums.map("log")).cast(dtype).reshape(x.shape)
