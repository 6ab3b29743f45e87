"""Real tensors, their memory, and the state of the thread that calls."""

import contextlib
import operator
from collections.abc import Callable, Sequence

import torch
from torch._subclasses.fake_tensor import (
    is_fake,
)
from torch.autograd import forward_ad
from torch.jit._trace import is_tracing
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

with _disable_current_modes(), torch.inference_mode(False):
    _ORDINARY_KEYS = torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper of `vmap`, `grad` or their kin, which hides its storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether something watches or transforms this thread's ops, such as `make_fx`, `vmap` or a FLOP counter."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active() or is_tracing()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements are just what its memory holds: it is no wrapper, lazy negation, batch or sparse tensor."""
    return torch._C._dispatch_keys(tensor).raw_repr() | _ORDINARY_KEYS == _ORDINARY_KEYS


def are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    kinds = set(map(torch._C.DispatchKeySet.raw_repr, map(torch._C._dispatch_keys, tensors)))
    return all(keys | _ORDINARY_KEYS == _ORDINARY_KEYS for keys in kinds)


def only_pretends(tensor: torch.Tensor) -> bool:
    """Whether it has no elements in memory, and no way for AOTAutograd to unwrap it."""
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) and not is_fake(tensor)
    return tensor._is_zerotensor() or (is_wrapper and not is_traceable_wrapper_subclass(tensor))


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """With memory that holds its values, if it is lazily negated or one of autograd's zeros without storage."""
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def same_kind_as(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the same classes, dtypes, devices, flags, sizes and strides."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


address_of: Callable[[torch.Tensor], int] = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]
"""A tensor's address, for reading. `data_ptr` would copy a tensor that is copy-on-write."""

version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def version_counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose version is the other's from now on. It keeps neither that nor its memory alive."""
    with _disable_current_modes(), torch.inference_mode(False):
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)
    return counter


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The tensors' counts of most in-place updates. A tensor made in inference mode has no counter."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps gaps and the storage offset too, which `clone` does not."""
    clone: torch.Tensor = torch._prims_common.clone_preserve_strides(tensor.detach())
    return clone


empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
"""A CPU tensor from (shape, strides, dtype). It skips the dispatcher, which is most of a small allocation's cost."""


def autocast_disabled() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled
