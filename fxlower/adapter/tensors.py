"""PyTorch's tensors, as the arrays that a plan runs on."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fxlower.adapter.vetting import require_memory
from fxlower.frontend import torch_private
from fxlower.frontend.lowering import TORCH_DTYPES
from fxlower.runtime.arrays import Arrays, extent
from fxlower.runtime.artifact import Artifact
from fxlower.runtime.dtypes import Array, DType, is_bfloat16
from fxlower.runtime.function import LoadedFunction
from fxlower.runtime.preparation import Weights
from fxlower.runtime.steps import Foreign


class Tensors(Arrays):
    """Use it with gradients off."""

    threads = staticmethod(torch.get_num_threads)
    empty = staticmethod(torch_private.empty_strided)  # type: ignore[assignment]
    address = staticmethod(torch_private.address_of)  # type: ignore[assignment]
    address_for_writing = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]
    mark_written = staticmethod(torch.autograd.graph.increment_version)  # type: ignore[assignment]
    same_kind_as = staticmethod(torch_private.same_kind_as)

    def dtype(self, dtype: DType) -> torch.dtype:
        return TORCH_DTYPES[dtype]

    def from_number(self, number: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(number, dtype=dtype, device="cpu")

    def from_numpy(self, array: Array) -> torch.Tensor:
        if is_bfloat16(array):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def lasting(self, array: Array) -> torch.Tensor:
        with torch.inference_mode(False):  # So that it can be written in any mode.
            return self.from_numpy(array)

    def to_numpy(self, x: torch.Tensor) -> Array:
        if x.dtype is torch.bfloat16:
            return self.to_numpy(x.view(torch.int16)).view(DType.BF16.numpy)
        return np.from_dlpack(self.dense(x).detach())

    def require_memory(self, x: torch.Tensor) -> torch.Tensor:
        return require_memory(x) if torch_private.is_plain(x) else x

    def dense(self, x: torch.Tensor) -> torch.Tensor:
        if torch_private.is_plain(x):
            return require_memory(x).contiguous()
        return torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)  # Such as a lazy negation that an op gave.

    def are_dense(self, tensors: Sequence[torch.Tensor]) -> bool:
        """A KV cache is a hundred tensors, so this makes no Python call for each."""
        held = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))
        return (
            torch_private.are_plain(tensors)
            and all(map(torch.Tensor.is_contiguous, tensors))
            and not any(map(torch.Tensor.storage_offset, tensors))
            and all(map(operator.le, map(operator.attrgetter("nbytes"), tensors), held))
        )

    def permuted(self, x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        return require_memory(x).permute(*order)

    def spanned(self, x: torch.Tensor) -> tuple[torch.Tensor, Sequence[int]]:
        return require_memory(x).as_strided((extent(x.shape, x.stride()),), (1,)), x.stride()

    def write_back(self, destination: Any, value: Any, *, shares_memory: bool) -> None:
        if shares_memory:
            destination.set_(value)
        else:
            self.require_memory(destination).copy_(value)

    def recorder(self) -> Callable[[str], contextlib.AbstractContextManager[Any]] | None:
        return torch.profiler.record_function if torch_private.profiler_is_on() else None


TENSORS = Tensors()


def load_on_tensors(artifact: Artifact, foreign: Sequence[Foreign], weights: Weights | None = None) -> LoadedFunction:
    return LoadedFunction(artifact, TENSORS, list(map(_without_autocast, foreign)), weights)


def _without_autocast(function: Foreign) -> Foreign:
    """A backward graph may be called under autocast, although it was traced without."""

    def call(operands: Sequence[Any], integers: Sequence[int]) -> Sequence[Any]:
        with torch_private.autocast_disabled():
            return function(operands, integers)

    return call
