"""Factories and dtype conversions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fxlower.frontend.aten.arguments import aten, static_float
from fxlower.frontend.lowering import Context, Unsupported, core_dtype, lowers
from fxlower.frontend.rules.promotion import (
    ARITHMETIC,
    accept,
    convert,
    convert_checked,
    default_float,
    is_tensor,
    result_type,
)
from fxlower.ir import Dim, DType, dims
from fxlower.ops import Operand, Tensor


def chosen_dtype(default: DType, options: dict[str, Any]) -> DType:
    """Reads a factory's keywords. Memory format is no matter here: strides are restored at the graph's edge."""
    if torch.device(options.get("device") or "cpu").type != "cpu" or options.get("pin_memory"):
        raise Unsupported("its result is not in ordinary CPU memory")
    if options.get("layout") not in (None, torch.strided):
        raise Unsupported(f"its result has the layout {options['layout']}")
    return core_dtype(options["dtype"]) if options.get("dtype") else default


@lowers(aten._to_copy.default)
def to_copy(ctx: Context, x: Operand, **options: Any) -> Tensor:
    return convert(ctx, x, chosen_dtype(result_type(x), options))


@lowers(aten.full.default)
def full(ctx: Context, shape: Sequence[Dim], value: Operand, **options: Any) -> Tensor:
    return convert_checked(ctx, value, chosen_dtype(result_type(value), options)).broadcast(shape)


@lowers(aten.new_full.default)
def new_full(ctx: Context, x: Tensor, shape: Sequence[Dim], value: Operand, **options: Any) -> Tensor:
    return convert_checked(ctx, value, chosen_dtype(x.dtype, options)).broadcast(shape)


@lowers(aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def full_like(ctx: Context, x: Tensor, value: Operand, **options: Any) -> Tensor:
    if is_tensor(value) and value.rank:
        raise RuntimeError(f"fill only supports a 0-dimension value tensor, but got {value.type}")
    return new_full(ctx, x, x.shape, value, **options)


@lowers(aten.scalar_tensor.default)
def scalar_tensor(ctx: Context, value: Operand, **options: Any) -> Tensor:
    dtype = chosen_dtype(default_float(), options)
    return convert(ctx, value, dtype) if dtype.is_half else convert_checked(ctx, value, dtype)


def _filled(value: int, ctx: Context, shape: Sequence[Dim], strides: object = None, **options: Any) -> Tensor:
    return ctx.full(shape, value, chosen_dtype(default_float(), options))


def _new_filled(
    value: int, ctx: Context, x: Tensor, shape: Sequence[Dim], strides: object = None, **options: Any
) -> Tensor:
    return new_full(ctx, x, shape, value, **options)


# Uninitialised memory may hold anything, so it holds zeros.
lowers(aten.zeros.default, aten._efficientzerotensor.default, aten.empty.memory_format)(partial(_filled, 0))
lowers(aten.empty_strided.default, aten.empty_permuted.default)(partial(_filled, 0))
lowers(aten.ones.default)(partial(_filled, 1))
lowers(aten.new_zeros.default, aten.new_empty.default, aten.new_empty_strided.default)(partial(_new_filled, 0))
lowers(aten.new_ones.default)(partial(_new_filled, 1))
lowers(aten.zeros_like.default, aten.empty_like.default, aten.zero.default)(partial(full_like, value=0))
lowers(aten.ones_like.default)(partial(full_like, value=1))


@lowers(aten.arange.default)
def arange_from_zero(ctx: Context, end: Dim, **options: Any) -> Tensor:
    return arange(ctx, 0, end, **options)


@lowers(aten.arange.start, aten.arange.start_step)
def arange(ctx: Context, start: Dim, end: Dim, step: Dim = 1, **options: Any) -> Tensor:
    dtype = accept(chosen_dtype(result_type(0, start, end, step), options), ARITHMETIC)
    is_whole = all(dims.is_dim(n) or (isinstance(n, float) and n.is_integer()) for n in (start, end, step))
    if dtype.is_integer and not is_whole:
        raise Unsupported("an integer range has fractional bounds")
    if step == 0:
        raise RuntimeError("step must be nonzero")
    message = "upper bound and lower bound inconsistent with step sign"
    if is_whole:
        start, end, step = (int(n) if isinstance(n, float) else n for n in (start, end, step))
        direction = -1 if (ctx.sizes.hint(step) or 1) < 0 else 1
        ctx.sizes.require(direction * step, ">=", 1, "step must be nonzero")
        ctx.sizes.require(direction * (end - start), ">=", 0, message)
        steps = ctx.iota(dims.ceil_div(direction * (end - start), direction * step))
    else:
        count = (static_float(end) - static_float(start)) / static_float(step)
        if not 0 <= count < math.inf:
            raise RuntimeError(f"{message}, or the range is not finite")
        steps = ctx.iota(math.ceil(count)).cast(DType.F64)
    steps = steps if step == 1 else steps * step
    return (steps if start == 0 else steps + start).cast(dtype)


def _evenly_spaced(ctx: Context, start: Operand, end: Operand, count: Dim, working: DType) -> Tensor:
    """Evenly spaced numbers. Each half is measured from its own end, so that both ends are exact."""
    ctx.sizes.require(count, ">=", 0, "number of steps must be non-negative")
    first, last = (convert(ctx, bound, working).reshape([]) for bound in (start, end))
    index, step = ctx.iota(count), (last - first) / dims.maximum(count - 1, 1)
    step = (ctx.scalar(count, DType.I64) > 1).where(step, -0.0)  # A lone entry is the start, even beside an infinity.
    from_start, from_end = (
        first + step * index.cast(working),
        last - step * (index.like(count - 1) - index).cast(working),
    )
    return (index < dims.maximum(dims.floor_div(count, 2), 1)).where(from_start, from_end)


@lowers(aten.linspace)
def linspace(ctx: Context, start: Operand, end: Operand, count: Dim, **options: Any) -> Tensor:
    dtype = accept(chosen_dtype(default_float(), options), ARITHMETIC)
    if dtype.is_half:
        raise Unsupported("eager's rounding of 16-bit steps depends on the vector width")
    start, end = (convert_checked(ctx, bound, dtype) for bound in (start, end))
    return _evenly_spaced(ctx, start, end, count, dtype if dtype.is_float else DType.F64).cast(dtype)


@lowers(aten.logspace)
def logspace(ctx: Context, start: Operand, end: Operand, count: Dim, base: float, **options: Any) -> Tensor:
    dtype = accept(chosen_dtype(default_float(), options), (DType.F32, DType.F64))
    start, end = (convert_checked(ctx, bound, dtype) for bound in (start, end))
    return convert(ctx, base, DType.F64).map("pow", _evenly_spaced(ctx, start, end, count, DType.F64)).cast(dtype)


@lowers(aten.eye.default, aten.eye.m)
def eye(ctx: Context, rows: Dim, columns: "Dim | None" = None, **options: Any) -> Tensor:
    on_diagonal = ctx.iota(rows).unsqueeze(1).eq(ctx.iota(rows if columns is None else columns))
    return on_diagonal.cast(chosen_dtype(default_float(), options))
