"""From torch tensors to numpy arrays."""

import numpy as np
import torch

from fxlower.frontend import torch_private
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Array
from fxlower.runtime.arrays import array_at, extent


def borrowed_array(tensor: torch.Tensor) -> Array:
    """A view of its memory, for reading, which does not keep it alive. Torch's own exports count as writes."""
    dtype = CORE_DTYPES[tensor.dtype].numpy
    memory = array_at(torch_private.address_of(tensor), dtype, (extent(tensor.shape, tensor.stride()),))
    return np.ndarray(
        tensor.shape, dtype, memory.view(np.uint8), strides=[each * dtype.itemsize for each in tensor.stride()]
    )


def to_array(tensor: torch.Tensor) -> Array:
    """A dense copy. That of a complex tensor has the parts along a last axis."""
    with torch_private.real_tensors():
        plain = torch_private.resolved(tensor)
        plain = torch.view_as_real(plain.resolve_conj()) if plain.is_complex() else plain
        return np.array(borrowed_array(plain), order="C")
