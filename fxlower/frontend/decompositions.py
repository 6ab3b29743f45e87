"""The ops that are lowered through torch's own decompositions, and those that are rewritten while being captured."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.torch_private import OpOverload, decomposition_of, is_provably

_EXACT_IN_TORCH = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _chunk_cat _euclidean_dist
    _fused_rms_norm_backward _prelu_kernel_backward _unsafe_masked_index _unsafe_masked_index_put_accumulate
    _weight_norm_interface addr affine_grid_generator batch_norm_backward binary_cross_entropy_backward
    binary_cross_entropy_with_logits block_diag channel_shuffle dist elu_backward glu_backward hann_window
    hann_window.periodic hardshrink hardsigmoid_backward hardswish_backward heaviside huber_loss huber_loss_backward
    isin.Scalar_Tensor isin.Tensor_Scalar isin.Tensor_Tensor linalg_cross log_sigmoid_backward logit_backward mse_loss
    mse_loss_backward norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype norm.ScalarOpt_dtype renorm rot90
    smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward softplus_backward softshrink trace
    tril_indices triu_indices
"""
"""None of these has a lowering, and none hides a check that eager makes on data."""


def _overload(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    found: OpOverload = getattr(getattr(aten, packet), overload or "default")
    return found


DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    target: decomposition_of(target) for target in map(_overload, _EXACT_IN_TORCH.split())
}


def _roll(x: torch.Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Any:
    """Eager concatenates, and so keeps channels_last."""
    if x.dim() not in (4, 5) or not is_provably(x.stride(1) == 1) or len(shifts) != len(axes):
        return NotImplemented
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % torch.sym_max(x.shape[axis], 1)
        x = torch.cat([x.narrow(axis, cut, x.shape[axis] - cut), x.narrow(axis, 0, cut)], axis)
    return x


BEFORE_CAPTURE: dict[OpOverload, Callable[..., Any]] = {aten.roll.default: _roll}
"""Fake tensors give these ops other strides than eager does, and it is the fake strides that fxlower reproduces."""
