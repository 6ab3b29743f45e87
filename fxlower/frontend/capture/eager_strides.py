"""Rewrites made during capture, of ops whose fake tensors lack the strides, aliasing or dtype of eager's results.

A rewrite that calls its own op does so on operands for which it declines. Its contiguous copies cost nothing:
core values have no strides.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.torch_private import OpOverload, is_known_contiguous, memory_format


def _is_reordered(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and not is_known_contiguous(x)


def _contiguous(x: Any) -> Any:
    return x.clone(memory_format=torch.contiguous_format) if _is_reordered(x) else x


def _always_contiguous(target: OpOverload, *args: Any) -> Any:
    return target(*map(_contiguous, args)) if any(map(_is_reordered, args)) else NotImplemented


def _laid_out_like(model: Callable[..., torch.Tensor], target: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if not any(map(_is_reordered, args)):
        return NotImplemented
    result = target(*map(_contiguous, args), **kwargs)
    return aten.copy(torch.empty_like(model(*args), dtype=result.dtype), result)


def _keeping_format(target: OpOverload, x: torch.Tensor, *args: Any) -> Any:
    layout = memory_format(x)
    if layout is torch.contiguous_format:
        return NotImplemented
    return target(x.clone(memory_format=torch.contiguous_format), *args).contiguous(memory_format=layout)


def _roll(x: torch.Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Any:
    return _keeping_format(aten.roll.default, x, shifts, axes) if axes else NotImplemented


def _batch_norm(target: OpOverload, x: torch.Tensor, *args: Any) -> Any:
    """Eager's result is contiguous or channels_last, whatever its input."""
    dense = x.contiguous(memory_format=memory_format(x))
    return NotImplemented if dense is x else target(dense, *args)


def _threshold_backward(grad: torch.Tensor, x: torch.Tensor, limit: float) -> Any:
    dtype = torch.result_type(grad, x)
    return NotImplemented if dtype is grad.dtype else aten.threshold_backward(grad.to(dtype), x.to(dtype), limit)


def _angle(x: torch.Tensor) -> Any:
    return _always_contiguous(aten.angle.default, x) if x.is_complex() else NotImplemented


def _mish_backward(grad: torch.Tensor, x: torch.Tensor) -> Any:
    dtype = torch.result_type(grad, x)
    return NotImplemented if dtype is x.dtype else aten.mish_backward(grad, x.to(dtype)).to(x.dtype)


_BATCH_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
    aten._batch_norm_with_update_functional.default,
    aten._batch_norm_no_update.default,
)
_LIKE_A_PRODUCT = (
    aten.copysign.Tensor,
    aten.div.Tensor_mode,
    aten.floor_divide.default,
    aten.heaviside.default,
    aten.logaddexp.default,
    aten.logaddexp2.default,
    aten.logical_and.default,
    aten.logical_or.default,
    aten.logical_xor.default,
    aten.special_xlog1py.default,
    aten.xlogy.Tensor,
)
_KEEPING_FORMAT = (
    aten.channel_shuffle.default,
    aten.max_unpool2d.default,
    aten.reflection_pad3d.default,
    aten.replication_pad3d.default,
)
_ALWAYS_CONTIGUOUS = (aten.nll_loss2d_forward.default, aten.pow.Scalar, aten.rrelu_with_noise_functional.default)

BEFORE_CAPTURE: dict[OpOverload, Callable[..., Any]] = {
    **{target: partial(_batch_norm, target) for target in _BATCH_NORMS},
    **{target: partial(_laid_out_like, torch.mul, target) for target in _LIKE_A_PRODUCT},
    **{target: partial(_keeping_format, target) for target in _KEEPING_FORMAT},
    **{target: partial(_always_contiguous, target) for target in _ALWAYS_CONTIGUOUS},
    aten.angle.default: _angle,
    aten.ldexp.Tensor: partial(_laid_out_like, lambda x, exponent: x * _contiguous(exponent), aten.ldexp.Tensor),
    aten.mish_backward.default: _mish_backward,
    aten.roll.default: _roll,
    aten.threshold_backward.default: _threshold_backward,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.as_strided_copy.default: lambda *args: aten.as_strided(*args).clone(memory_format=torch.contiguous_format),
}
