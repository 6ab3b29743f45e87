"""The ops that PT2E quantisation leaves in a model. Each takes eager's steps in eager's dtypes, and so rounds alike."""

from collections.abc import Callable
from functools import partial

import torch

from fxlower.frontend.aten.arguments import along, aten, require_rank, static_int, wrap_axis
from fxlower.frontend.aten.binary import add, clamp, div, mul, sub
from fxlower.frontend.lowering import Context, F, Scalar, Unsupported, core_dtype, lowers_named
from fxlower.frontend.rules.promotion import accept, convert
from fxlower.ir import Dim, DType, dims
from fxlower.ops import Operand, Tensor

_FLOATS = (DType.F16, DType.BF16, DType.F32)
_CODES = (DType.U8, DType.I8, DType.I16, DType.I32)


def _lowers(name: str, *overloads: str) -> Callable[[F], F]:
    return lowers_named(*(f"quantized_decomposed::{name}{each}" for each in ("", *overloads)))


def _number(ctx: Context, x: Operand) -> Scalar:
    """The value as `item` would give it."""
    return Scalar(ctx.builder, convert(ctx, x, DType.F64).reshape(()).value)


def _rounded(x: Tensor) -> Tensor:
    return x.widened().map("round").cast(x.dtype)


def _codes(ctx: Context, x: Tensor, low: Operand, high: Operand, dtype: torch.dtype) -> Tensor:
    codes = accept(core_dtype(dtype), _CODES)
    is_wide_enough = (_number(ctx, low) >= codes.lowest) & (_number(ctx, high) <= codes.highest)
    is_wide_enough.check(RuntimeError, f"quant_min and quant_max must be within the range of {dtype}")
    return clamp(ctx, x, _number(ctx, low), _number(ctx, high)).cast(codes)


def _require_codes(x: Tensor, dtype: torch.dtype) -> None:
    accept(x.dtype, [accept(core_dtype(dtype), _CODES)])


def _quantized(ctx: Context, x: Tensor, scale: Operand, zero: Operand) -> Tensor:
    """Rounded before the zero point is added, and not yet clamped."""
    accept(x.dtype, _FLOATS)
    return add(ctx, _rounded(mul(ctx, x.widened(), scale)), zero)


@_lowers("quantize_per_tensor", ".tensor", ".tensor2")
def quantize_per_tensor(
    ctx: Context, x: Tensor, scale: Operand, zero: Operand, low: Operand, high: Operand, dtype: torch.dtype
) -> Tensor:
    _number(ctx, scale).ne(0).check(ZeroDivisionError, "the scale is zero")
    shifted = _quantized(ctx, x, _number(ctx, 1 / _number(ctx, scale)), _number(ctx, zero))
    return _codes(ctx, shifted, low, high, dtype)


@_lowers("dequantize_per_tensor", ".tensor", ".tensor2")
def dequantize_per_tensor(
    ctx: Context,
    x: Tensor,
    scale: Operand,
    zero: Operand,
    low: Operand,
    high: Operand,
    dtype: torch.dtype,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    _require_codes(x, dtype)
    return mul(ctx, sub(ctx, x.cast(core_dtype(out_dtype or torch.float32)), _number(ctx, zero)), _number(ctx, scale))


@_lowers("quantize_per_channel")
def quantize_per_channel(
    ctx: Context, x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: Dim, high: Dim, dtype: torch.dtype
) -> Tensor:
    scales, zeros = (along(each, wrap_axis(axis, x.rank), x.rank) for each in (scales, zeros))
    return _codes(ctx, _quantized(ctx, x, div(ctx, 1.0, scales), zeros), low, high, dtype)


def _dequantized(ctx: Context, x: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    return mul(ctx, x if zeros is None else sub(ctx, x, zeros), scales).cast(core_dtype(dtype or torch.float32))


@_lowers("dequantize_per_channel")
def dequantize_per_channel(
    ctx: Context,
    x: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    axis: int,
    low: Dim,
    high: Dim,
    dtype: torch.dtype,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    _require_codes(x, dtype)
    spread = partial(along, axis=wrap_axis(axis, x.rank), rank=x.rank)
    return _dequantized(ctx, x, spread(scales), None if zeros is None else spread(zeros), out_dtype)


@_lowers("quantize_per_token")
def quantize_per_token(
    ctx: Context, x: Tensor, scales: Tensor, zeros: Tensor, low: Dim, high: Dim, dtype: torch.dtype
) -> Tensor:
    """Here the zero point is added before the rounding."""
    for each in (scales, zeros):
        ctx.sizes.require_equal(each.numel, dims.product(x.shape[:-1]), "each token needs a scale and a zero point")
    return _codes(ctx, _rounded(add(ctx, mul(ctx, x, div(ctx, 1.0, scales)), zeros)), low, high, dtype)


@_lowers("dequantize_per_token")
def dequantize_per_token(
    ctx: Context, x: Tensor, scales: Tensor, zeros: Tensor, low: Dim, high: Dim, dtype: torch.dtype, out: torch.dtype
) -> Tensor:
    return _dequantized(ctx, x, scales, zeros, out)


def _in_groups(ctx: Context, x: Tensor, scales: Tensor, size: Dim) -> Tensor:
    """The matrix with a row for each scale. A matrix that is narrower than a group has one group in a row."""
    require_rank(x, "the input", 2)
    if static_int(size) <= 1:
        raise Unsupported("a group must have more than one element")
    size = dims.minimum(size, x.shape[1]) if scales.shape[-1] == 1 else size
    ctx.sizes.require_equal(dims.mod(x.shape[1], size), 0, "the last axis must be a whole number of groups")
    return x.reshape((x.shape[0] * dims.floor_div(x.shape[1], size), size))


@_lowers("quantize_per_channel_group")
def quantize_per_group(
    ctx: Context, x: Tensor, scales: Tensor, zeros: Tensor, low: Dim, high: Dim, dtype: torch.dtype, size: Dim
) -> Tensor:
    x.widened().eq(x.widened()).check(RuntimeError, "the input must not contain NaNs")
    groups = _in_groups(ctx, x, scales, size)
    scales, zeros = (along(each, 0, 2).broadcast((groups.shape[0], 1)) for each in (scales, zeros))
    return quantize_per_token(ctx, groups, scales, zeros, low, high, dtype).reshape(x.shape)


@_lowers("dequantize_per_channel_group")
def dequantize_per_group(
    ctx: Context,
    x: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    low: Dim,
    high: Dim,
    dtype: torch.dtype,
    size: Dim,
    out: torch.dtype,
) -> Tensor:
    zeros = None if zeros is None else along(zeros, 0, 2)
    return _dequantized(ctx, _in_groups(ctx, x, scales, size), along(scales, 0, 2), zeros, out).reshape(x.shape)


def _range_around_zero(ctx: Context, x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """Keeps the axes. No axes stand for all."""
    accept(x.dtype, _FLOATS)
    least, most = (ctx.call(each.default, x, axes, True) for each in (aten.amin, aten.amax))
    return clamp(ctx, least, None, 0), clamp(ctx, most, 0, None)


@lowers_named("quantized_decomposed::choose_qparams.tensor")
def choose_parameters(ctx: Context, x: Tensor, low: Dim, high: Dim, eps: float, dtype: torch.dtype) -> list[Tensor]:
    least, most = (each.reshape([1]) for each in _range_around_zero(ctx, x, []))
    scale = div(ctx, sub(ctx, most, least), _steps(low, high)).widened().map("maximum", eps)
    zero = low - (least.widened() / scale).map("round").cast(DType.I32)
    return [scale.cast(DType.F64), clamp(ctx, zero, low, high).cast(DType.I64)]


@lowers_named("quantized_decomposed::choose_qparams_symmetric.tensor")
def choose_symmetric(ctx: Context, x: Tensor, low: Dim, high: Dim, eps: float, dtype: torch.dtype) -> list[Tensor]:
    least, most = (each.reshape([1]).widened() for each in _range_around_zero(ctx, x, []))
    scale = div(ctx, most.map("maximum", -least).cast(x.dtype), _steps(low, high) / 2).widened().map("maximum", eps)
    return [scale.cast(DType.F64), ctx.full([1], 128 if dtype is torch.uint8 else 0, DType.I64)]


def _steps(low: Dim, high: Dim) -> float:
    if not static_int(low) <= 0 <= static_int(high) or low == high:
        raise Unsupported("the range of the codes must include 0, and more than that")
    return float(high - low)


@_lowers("choose_qparams_per_token_asymmetric")
def choose_for_tokens(ctx: Context, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    (least, most), low, high = _range_around_zero(ctx, x, [-1]), -128, 127
    scale = clamp(ctx, div(ctx, sub(ctx, most, least), _steps(low, high)), torch.finfo(torch.float32).eps)
    least, most = div(ctx, least, scale), div(ctx, most, scale)
    is_lopsided = add(ctx, add(ctx, least, low), add(ctx, most, high)).widened() > 0
    zero = clamp(ctx, is_lopsided.where(sub(ctx, low, least), sub(ctx, high, most)), low, high)
    return [scale.cast(DType.F64), _rounded(zero).cast(DType.I64)]


@lowers_named("quantized_decomposed::convert_element_type.no_fuse")
def convert_element_type(ctx: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.cast(core_dtype(dtype))
