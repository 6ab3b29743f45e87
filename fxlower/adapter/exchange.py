"""Between tensors and numpy arrays, without a copy, for a caller who has the one and a program that takes the other."""

from typing import Any

import numpy as np
import torch

from fxlower.adapter.tensors import TENSORS
from fxlower.adapter.vetting import as_ordinary, require_memory, require_untraced
from fxlower.frontend.interpret.arrays import borrowed_array
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.runtime.dtypes import DType, is_supported


def tensor_of(x: Any, name: str, *, is_written: bool) -> Any:
    """Anything but a plain array is left for the program to judge."""
    if type(x) is not np.ndarray and not isinstance(x, np.memmap | np.generic):
        return x
    if not is_supported(array := np.asarray(x)):
        raise TypeError(f"input {name!r} has the dtype {x.dtype}, which no program takes")
    if not (array.flags.writeable and array.flags.aligned and min(array.strides, default=0) >= 0):
        if is_written:
            raise ValueError(f"input {name!r} is updated in place, so it must be writeable, aligned and not reversed")
        array = array.copy()
    return TENSORS.from_numpy(array)


def array_of(x: Any, name: str, *, is_written: bool) -> Any:
    """The caller must keep the tensor alive."""
    if not isinstance(x, torch.Tensor):
        return x
    require_untraced()
    plain = require_memory(as_ordinary(x, name))
    if plain.dtype not in CORE_DTYPES:
        raise TypeError(f"input {name!r} has the dtype {plain.dtype}, which no saved program takes")
    if plain is not x:
        if is_written:
            raise ValueError("a tensor that is updated in place cannot be lazily negated")
        return borrowed_array(plain).copy()
    if is_written:
        TENSORS.address_for_writing(x)
        torch.autograd.graph.increment_version(x)
    return borrowed_array(x)


def tensor_of_result(result: Any) -> Any:
    return TENSORS.from_numpy(result) if isinstance(result, np.ndarray) else result


def array_of_result(result: Any) -> Any:
    if not isinstance(result, torch.Tensor):
        return result
    return result.view(torch.int16).numpy().view(DType.BF16.numpy) if result.dtype is torch.bfloat16 else result.numpy()
