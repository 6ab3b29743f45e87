"""Ops that torch traces through Python definitions which do not do what eager does, and what capture uses instead."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch

from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.aten.recurrent import RECURRENT_LAYERS
from fxlower.frontend.aten.resampling import SAMPLERS
from fxlower.frontend.capture.random_fills import RANDOM_FILLS
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.frontend.torch_private import (
    OpOverload,
    by_eagers_definition,
    check,
    memory_format,
    positional_arguments,
    python_definition,
    supply_fake_kernel,
)
from fxlower.ir import DType
from fxlower.runtime.dtypes import FLOATS, REALS


def _dropout(x: torch.Tensor, chance: float, train: bool) -> Any:
    """A dropout that does nothing gives its input, so a write to the result must reach that."""
    return aten.native_dropout(x, chance, train)[0] if train and chance != 0 else x


def _resample(target: OpOverload, x: torch.Tensor, size: Sequence[int] | None, *options: Any) -> Any:
    """Eager's definition, which hands the op on whole, but for symbolic sizes too."""
    *flags, factors = options
    check((size is None) != (factors is None), "Must specify exactly one of output_size and scale_factors")
    if size is None:
        check(len(factors) == x.dim() - 2, "there must be a scale factor for each spatial axis")
        size = [n * int(f) if f == int(f) else torch.sym_int(n * f) for n, f in zip(x.shape[2:], factors, strict=True)]
    if isinstance(x.shape[0], int) and x.shape[0] == 0:  # torch cannot type that, so it gets a sample to drop.
        return target(torch.cat([x, x.new_zeros(1, *x.shape[1:])]), size, *flags, *factors or ())[:0].clone()
    return target(x, size, *flags, *factors or ())


def _fake_source_gradient(name: str, grad: torch.Tensor, size: Sequence[int], shape: Sequence[int], *_: Any) -> Any:
    is_contiguous = "bicubic" in name or (grad.dim() == 5 and "nearest" in name)
    layout = torch.contiguous_format if is_contiguous else memory_format(grad)
    return grad.new_empty(shape).contiguous(memory_format=layout)


def _one_hot(x: torch.Tensor, count: int = -1) -> Any:
    check(x.dtype is torch.int64, "one_hot is only applicable to index tensor of type LongTensor.")
    count = int(x.max().item()) + 1 if count == -1 else count
    check(count > 0, "one_hot: num_classes should be positive")
    _require((x >= 0) & (x < count), "one_hot: Class values must be non-negative and smaller than num_classes.")
    return (x.contiguous().unsqueeze(-1) == torch.arange(count, device=x.device)).long()


def _require(condition: torch.Tensor, message: str) -> None:
    aten._assert_async.msg(condition.all(), message)


def _pad_sequence(sequences: Sequence[torch.Tensor], *options: Any) -> Any:
    """Eager copies each into place, which broadcasts."""
    stretched = [each.expand(each.shape[0], *sequences[0].shape[1:]) for each in sequences]
    return _IN_TORCH[aten.pad_sequence.default](stretched, *options)


def _istft(*args: Any) -> Any:
    """torch's definition divides by the overlapped windows without eager's check that they leave no gap."""
    (x, size, hop, width, window, is_centred, _, _, length, _), _ = positional_arguments(aten.istft.default, args, {})
    window = torch.ones(width or size) if window is None else window
    margin, hop, frames = size - window.shape[0], hop or size // 4, x.shape[-1]
    squares = aten.constant_pad_nd(window * window, [margin // 2, margin - margin // 2]).expand(frames, size)
    cover = aten.unfold_backward(squares, [size + hop * (frames - 1)], 0, size, hop)
    start = size // 2 if is_centred else 0
    end = cover.shape[0] - start if length is None else start + length
    _require(~(cover[start:end].abs() < 1e-11), "istft: the windows must overlap and add to more than zero")
    return _IN_TORCH[aten.istft.default](*args)


def _needs_gradient(x: torch.Tensor) -> bool:
    """Eager picks some kernels by this. It takes any traced tensor for one that does."""
    return x.requires_grad and torch.is_grad_enabled()


def _require_dtype(x: torch.Tensor, name: str, accepted: Collection[DType]) -> None:
    if CORE_DTYPES.get(x.dtype) not in accepted:
        raise NotImplementedError(f"{name} is not implemented for {x.dtype}")


def _max_pool1d(x: torch.Tensor, *window: Any) -> Any:
    if not _needs_gradient(x) and x.is_cpu:
        _require_dtype(x, "max_pool1d", FLOATS)
        x = x.contiguous()
    return aten.max_pool1d_with_indices(x, *window)[0]


def _singular_values(x: torch.Tensor, *, driver: str | None = None) -> Any:
    return aten._linalg_svd(x, False, _needs_gradient(x), driver=driver)[1]


def _hinge(excess: torch.Tensor, counted: torch.Tensor) -> torch.Tensor:
    """Neither NaN nor a tie is a loss, or has a gradient."""
    return excess.where((excess > 0) & counted, 0)


def _reduced(losses: torch.Tensor, reduction: int) -> torch.Tensor:
    return losses if reduction == 0 else losses.mean() if reduction == 1 else losses.sum()


def _multi_margin_loss(
    x: torch.Tensor,
    target: torch.Tensor,
    power: float = 1,
    margin: float = 1,
    weight: torch.Tensor | None = None,
    reduction: int = 1,
) -> torch.Tensor:
    """Dynamo has run torch's definition, which checks the shapes."""
    _require_dtype(x, "multi_margin_loss", REALS)
    scores, classes = torch.atleast_2d(x), target.reshape(-1, 1)
    others = torch.arange(scores.shape[1], device=x.device) != classes
    losses = _hinge(margin - scores.gather(1, classes) + scores, others) ** power
    losses = losses if weight is None else losses * weight.reshape(-1)[classes]
    return _reduced(losses.mean(1).reshape(target.shape), reduction)


def _multilabel_margin_loss(x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    _require_dtype(x, "multilabel_margin_loss", REALS)
    scores, labels = torch.atleast_2d(x, target)
    classes = torch.arange(scores.shape[1], device=x.device)
    _require((labels >= -1) & (labels < scores.shape[1]), "multilabel_margin_loss: a target is out of range")
    listed = ((labels < 0).cumsum(1) == 0).unsqueeze(2)
    is_target = (listed & (labels.unsqueeze(2) == classes)).any(1, keepdim=True)
    losses = _hinge(1 - scores.gather(1, labels.clamp(min=0)).unsqueeze(2) + scores.unsqueeze(1), listed & ~is_target)
    losses = losses.sum((1, 2)).reshape(x.shape[:-1]) / scores.shape[1]
    return _reduced(losses, reduction), is_target.to(x.dtype).reshape(target.shape).contiguous()


_IN_TORCH = {op: python_definition(op) for op in (aten.istft.default, aten.pad_sequence.default)}
_RESAMPLERS = [getattr(aten, name) for name in SAMPLERS]
for _target in (aten.hardshrink_backward.default, aten.softshrink_backward.default):
    supply_fake_kernel(_target, lambda grad, x, limit: grad * x)
for _name in SAMPLERS:
    supply_fake_kernel(getattr(aten, f"{_name}_backward").default, partial(_fake_source_gradient, _name))


def _pad_circular(x: torch.Tensor, padding: Sequence[int]) -> Any:
    """Pads as one concatenation for each axis. Eager's definition would be a chain of writes to slices."""
    axes = range(-1, -1 - len(padding) // 2, -1)
    is_plain = len(padding) % 2 == 0 and x.dim() - len(axes) in (1, 2)
    if not (is_plain and all(0 <= width <= x.shape[axes[at // 2]] for at, width in enumerate(padding))):
        return by_eagers_definition(aten._pad_circular.default, x, padding)
    for axis, before, after in zip(axes, padding[::2], padding[1::2], strict=True):
        x = torch.cat([x.narrow(axis, x.shape[axis] - before, before), x, x.narrow(axis, 0, after)], axis)
    return x.clone(memory_format=torch.contiguous_format)


EAGER_KERNELS: dict[OpOverload, Callable[..., Any] | None] = {
    aten._pad_circular.default: _pad_circular,
    aten.dropout.default: _dropout,
    aten.hardshrink.default: None,
    aten.istft.default: _istft,
    aten.linalg_svdvals.default: _singular_values,
    aten.max_pool1d.default: _max_pool1d,
    aten.multi_margin_loss.default: _multi_margin_loss,
    aten.multilabel_margin_loss_forward.default: _multilabel_margin_loss,
    aten.one_hot.default: _one_hot,
    aten.pad_sequence.default: _pad_sequence,
    aten.softshrink.default: None,
    **RANDOM_FILLS,
    **RECURRENT_LAYERS,
    **{packet.default: None for packet in _RESAMPLERS},
    **{packet.vec: partial(_resample, packet.default) for packet in _RESAMPLERS},
}
"""The definitions to trace in place of torch's Python ones. None stands for eager's own definition."""
