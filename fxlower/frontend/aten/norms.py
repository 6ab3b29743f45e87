"""Layer, RMS, batch and group normalisation, and their gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import along, aten, flatten_from, static_float
from fxlower.frontend.lowering import TORCH_DTYPES, Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import accept, convert, same_dtype
from fxlower.ir import Dim, DType, ShapeError, dims
from fxlower.ops import Operand, Tensor
from fxlower.ops.composites import pivot_of, pivoted_mean
from fxlower.runtime.dtypes import FLOATS

Results = tuple[Tensor | None, ...]


def _parameter_dtype(x: Tensor, *parameters: Tensor | None) -> DType:
    """The parameters share the input's dtype, or are f32 beside a 16-bit input."""
    accept(x.dtype, FLOATS)
    if all(each is None for each in parameters):
        return x.dtype
    return same_dtype(*parameters, accepted=(x.dtype, x.dtype.widened))


class _Statistics(NamedTuple):
    """A tensor's statistics over some axes, which are kept."""

    mean: Tensor
    variance: Tensor
    inverse_deviation: Tensor


def _statistics(ctx: Context, x: Tensor, axes: Sequence[int], eps: Operand) -> _Statistics:
    mean = pivoted_mean(x, axes)
    centred = x - mean
    variance = (centred * centred).mean(axes)
    return _Statistics(mean, variance, floats.rsqrt(variance + convert(ctx, eps, x.dtype)))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias


def _input_gradient(grad: Tensor, normalized: Tensor, inverse_deviation: Tensor, axes: Sequence[int]) -> Tensor:
    return (grad - grad.mean(axes) - normalized * (grad * normalized).mean(axes)) * inverse_deviation


def _wanted(grads: Sequence[Tensor], dtypes: Sequence[DType], wanted: Sequence[bool]) -> Results:
    return tuple(grad.cast(dtype) if wish else None for grad, dtype, wish in zip(grads, dtypes, wanted, strict=True))


def _trailing(ctx: Context, x: Tensor, shape: Sequence[Dim], *parameters: Tensor | None) -> int:
    """The first normalised axis."""
    if not 0 < len(shape) <= x.rank:
        raise ShapeError(f"normalized_shape={list(shape)} does not fit the input {x.type}")
    for actual in (x.shape[-len(shape) :], *(each.shape for each in parameters if each is not None)):
        ctx.sizes.require_same_shape(actual, tuple(shape), "the input and the parameters must end in normalized_shape")
    return x.rank - len(shape)


@lowers(aten.native_layer_norm.default)
def layer_norm(
    ctx: Context, x: Tensor, shape: Sequence[Dim], weight: Tensor | None, bias: Tensor | None, eps: Operand
) -> Results:
    _parameter_dtype(x, weight, bias)
    first = _trailing(ctx, x, shape, weight, bias)
    rows = flatten_from(x.widened(), first)
    scale, shift = (
        ctx.full(rows.shape[-1:], neutral, rows.dtype) if each is None else flatten_from(each.widened(), 0)
        for each, neutral in ((weight, 1), (bias, 0))
    )
    mean, _, inverse_deviation = _statistics(ctx, rows, [first], eps)
    if isinstance(eps, Tensor):
        result = _affine((rows - mean) * inverse_deviation, scale, shift)
    else:
        result = rows.apply(ops.LayerNorm(static_float(eps)), scale, shift)
    mean = mean if rows.shape[-1] != 0 else ctx.full(mean.shape, 0, mean.dtype)
    kept = [*x.shape[:first], *[1] * len(shape)]
    return result.cast(x.dtype).reshape(x.shape), *(
        each.cast(x.dtype).reshape(kept) for each in (mean, inverse_deviation)
    )


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    ctx: Context,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Dim],
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Results:
    dtype, first = _parameter_dtype(x, weight, bias), _trailing(ctx, x, shape)
    grad, inverse_deviation = grad.widened(), inverse_deviation.widened()
    normalized = (x.widened() - mean.widened()) * inverse_deviation
    scaled = grad if weight is None else grad * weight.widened()
    x_grad = _input_gradient(scaled, normalized, inverse_deviation, range(first, x.rank))
    weight_grad, bias_grad = (each.reduce("sum", range(first)).reshape(shape) for each in (grad * normalized, grad))
    wanted = [wanted[0], wanted[1] and weight is not None, wanted[2] and bias is not None]
    return _wanted((x_grad, weight_grad, bias_grad), (x.dtype, dtype, dtype), wanted)


@lowers(aten._fused_rms_norm.default)
def rms_norm(ctx: Context, x: Tensor, shape: Sequence[Dim], weight: Tensor | None, eps: "Operand | None") -> Results:
    dtype, first = accept(x.dtype, FLOATS), _trailing(ctx, x, shape, weight)
    rows = flatten_from(x.widened(), first)
    eps = torch.finfo(TORCH_DTYPES[rows.dtype]).eps if eps is None else static_float(eps)
    result = rows.apply(ops.RmsNorm(eps)).reshape(x.shape)
    result = result if weight is None else ctx.call(aten.mul.Tensor, result, weight)
    return result.cast(dtype), floats.rsqrt((rows * rows).mean([first]) + eps).reshape(
        [*x.shape[:first], *[1] * len(shape)]
    )


def _per_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    if x.rank < 2:
        raise ShapeError(f"expected an input with batch and channel dimensions, but got {x.type}")
    for count in (each.numel for each in vectors if each is not None):
        x.sizes.require_equal(count, x.shape[1], "a parameter or statistic must have an entry for each channel")
    return [None if each is None else along(each.widened(), 1, x.rank) for each in vectors]


def _beside_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.rank)]


@lowers(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    ctx: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: Operand,
    eps: Operand,
) -> Results:
    """The result, the batch's mean and inverse deviation, and the new running statistics, widened."""
    dtype, wide = _parameter_dtype(x, weight, bias, running_mean, running_variance), x.widened()
    weight, bias, old_mean, old_variance = _per_channel(x, weight, bias, running_mean, running_variance)

    def vector(statistic: Tensor) -> Tensor:
        return statistic.reshape(x.shape[1:2])

    if not training:
        if old_mean is None or old_variance is None:
            raise Unsupported("evaluation needs running statistics")
        scale = _affine(floats.rsqrt(old_variance + convert(ctx, eps, wide.dtype)), weight, None)
        shift = -old_mean * scale if bias is None else bias - old_mean * scale
        nothing = ctx.full([0], 0, x.dtype)
        return (wide * scale + shift).cast(x.dtype), nothing, nothing, vector(old_mean), vector(old_variance)

    def updated(old: Tensor | None, new: Tensor) -> Tensor | None:
        share = convert(ctx, momentum, new.dtype)
        return None if old is None else vector(share * new + (1 - share) * old).cast(dtype).widened()

    count = dims.product(x.shape[axis] for axis in _beside_channels(x))
    ctx.sizes.require(x.numel, ">=", 1, "input tensor must have at least one element")
    mean, variance, inverse_deviation = _statistics(ctx, wide, _beside_channels(x), eps)
    result = _affine(wide - mean, _affine(inverse_deviation, weight, None), bias).cast(x.dtype)
    saved = (vector(each).cast(x.dtype) for each in (mean, inverse_deviation))
    return result, *saved, updated(old_mean, mean), updated(old_variance, variance * count / (count - 1))


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_evaluation(
    ctx: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, *rest: Operand
) -> Results:
    return batch_norm(ctx, x, weight, bias, mean, variance, False, *rest)[:3]


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    ctx: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, *rest: Operand
) -> Results:
    return batch_norm(ctx, x, weight, bias, None, None, training, *rest)[:3]


@lowers(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm_in_place(
    ctx: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    *rest: Operand,
) -> Results:
    if training and not (mean is None and variance is None):
        raise Unsupported("it updates its statistics in place")
    return batch_norm(ctx, x, weight, bias, mean, variance, training, *rest)[:3]


@lowers(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    ctx: Context,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    batch_mean: Tensor | None,
    batch_inverse_deviation: Tensor | None,
    training: bool,
    eps: Operand,
    wanted: Sequence[bool],
) -> Results:
    dtype, axes, grad = _parameter_dtype(x, weight), _beside_channels(x), grad.widened()
    statistics = (batch_mean, batch_inverse_deviation) if training else (running_mean, running_variance)
    weight, mean, spread = _per_channel(x, weight, *statistics)
    if mean is None or spread is None:
        raise Unsupported("its statistics are missing")
    inverse_deviation = spread if training else floats.rsqrt(spread + convert(ctx, eps, spread.dtype))
    normalized, scale = (x.widened() - mean) * inverse_deviation, _affine(inverse_deviation, weight, None)
    x_grad = _input_gradient(grad, normalized, scale, axes) if training else grad * scale
    weight_grad, bias_grad = (each.reduce("sum", axes).reshape(x.shape[1:2]) for each in (grad * normalized, grad))
    return _wanted((x_grad, weight_grad, bias_grad), (x.dtype, dtype, dtype), wanted)


@lowers(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    ctx: Context, grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    dtype, axes = same_dtype(grad, direction, accepted=FLOATS), [axis for axis in range(grad.rank) if axis != dim]
    grad, direction = grad.widened(), direction.widened()
    along_direction = (grad * direction).reduce("sum", axes)
    scale, norms = (each.widened().reshape(along_direction.shape) for each in (length, norms))
    of_direction = scale / norms * (grad - direction * (along_direction / (norms * norms)))
    return of_direction.cast(dtype), (along_direction / norms).reshape(length.shape).cast(length.dtype)


def _by_group(x: Tensor, batch: Dim, channels: Dim, plane: Dim, groups: Dim) -> Tensor:
    x.sizes.require(groups, ">=", 1, "Expected num_groups to be greater than 0")
    x.sizes.require_equal(dims.mod(channels, groups), 0, "Expected number of channels to be divisible by num_groups")
    return x.widened().reshape([batch, groups, dims.floor_div(channels, groups), plane])


def _group_parameter(parameter: Tensor | None, grouped: Tensor) -> Tensor | None:
    return None if parameter is None else parameter.widened().reshape([*grouped.shape[1:3], 1])


@lowers(aten.native_group_norm.default)
def group_norm(
    ctx: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    n: Dim,
    c: Dim,
    hw: Dim,
    groups: Dim,
    eps: Operand,
) -> Results:
    _parameter_dtype(x, weight, bias)
    grouped = _by_group(x, n, c, hw, groups)
    planes, members = grouped.reshape([n, c, hw]), grouped.shape[2]

    # Each pass over the elements works by channel, so that it suits any layout.
    def for_each_channel(statistic: Tensor) -> Tensor:
        return statistic.reshape([n, groups, 1]).take(1, ctx.iota(c) / members)

    def group_mean(elements: Tensor) -> Tensor:
        return elements.reduce("sum", [2]).reshape([n, groups, members, 1]).reduce("sum", [2]) / (members * hw)

    pivot = pivot_of(grouped, [2, 3])
    mean = pivot + group_mean(planes - for_each_channel(pivot))
    centred = planes - for_each_channel(mean)
    inverse_deviation = floats.rsqrt(group_mean(centred * centred) + convert(ctx, eps, planes.dtype))
    weight, bias = _per_channel(planes, weight, bias)
    result = _affine(centred, _affine(for_each_channel(inverse_deviation), weight, None), bias)
    statistics = (each.squeeze(2, 3).cast(x.dtype) for each in (mean, inverse_deviation))
    return result.cast(x.dtype).reshape(x.shape), *statistics


@lowers(aten.native_group_norm_backward.default)
def group_norm_backward(
    ctx: Context,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    n: Dim,
    c: Dim,
    hw: Dim,
    groups: Dim,
    wanted: Sequence[bool],
) -> Results:
    dtype, grad = _parameter_dtype(x, weight), _by_group(grad, n, c, hw, groups)
    mean, inverse_deviation = (each.widened().reshape([n, groups, 1, 1]) for each in (mean, inverse_deviation))
    normalized = (_by_group(x, n, c, hw, groups) - mean) * inverse_deviation
    x_grad = _input_gradient(_affine(grad, _group_parameter(weight, grad), None), normalized, inverse_deviation, [2, 3])
    weight_grad, bias_grad = (each.reduce("sum", [0, 3]).reshape([c]) for each in (grad * normalized, grad))
    return _wanted((x_grad.reshape(x.shape), weight_grad, bias_grad), (x.dtype, dtype, dtype), wanted)
