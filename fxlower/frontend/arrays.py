"""From torch tensors to numpy arrays."""

import numpy as np
import torch

from fxlower.frontend import torch_private
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Array


def to_array(tensor: torch.Tensor) -> Array:
    """A dense copy. It crosses as bytes, since numpy has no bfloat16 of its own."""
    with torch_private.real_tensors():
        flat = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return np.from_dlpack(flat.view(torch.uint8)).view(CORE_DTYPES[tensor.dtype].numpy).reshape(tensor.shape)
