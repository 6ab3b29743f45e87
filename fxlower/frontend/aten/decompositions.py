"""The ops that are lowered through torch's own decompositions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fxlower.frontend.aten.arguments import overload_named
from fxlower.frontend.lowering import core_dtype
from fxlower.frontend.rules.promotion import ARITHMETIC, EVERY_DTYPE, accept
from fxlower.frontend.torch_private import OpOverload, decomposition_of
from fxlower.ir import DType
from fxlower.runtime.dtypes import FLOATS

_EXACT_IN_TORCH = {
    EVERY_DTYPE: "_chunk_cat addr block_diag heaviside rot90 tril_indices triu_indices",
    ARITHMETIC: "isin.Scalar_Tensor isin.Tensor_Scalar isin.Tensor_Tensor trace",
    FLOATS: """
        _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _euclidean_dist
        _fused_rms_norm_backward _prelu_kernel_backward _weight_norm_interface affine_grid_generator batch_norm_backward
        binary_cross_entropy_backward binary_cross_entropy_with_logits dist elu_backward glu_backward hann_window
        hann_window.periodic hardsigmoid_backward hardswish_backward huber_loss huber_loss_backward
        log_sigmoid_backward logit_backward mse_loss mse_loss_backward norm.Scalar norm.ScalarOpt_dim
        norm.ScalarOpt_dim_dtype norm.ScalarOpt_dtype renorm rrelu_with_noise_backward smooth_l1_loss
        smooth_l1_loss_backward soft_margin_loss_backward softplus_backward
    """,
}
"""The ops whose decomposition in torch is exact, by the dtypes that eager takes as a first operand.

None of these hides a check that eager makes on data.
"""


def _decompose(target: OpOverload, accepted: frozenset[DType], first: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(first, torch.Tensor):
        accept(core_dtype(first.dtype), accepted)
    return decomposition_of(target)(first, *args, **kwargs)


DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    target: partial(_decompose, target, accepted)
    for accepted, names in _EXACT_IN_TORCH.items()
    for target in map(overload_named, names.split())
}
