"""Executors read raw memory. This makes sure that each tensor is just what its memory holds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from fxlower.frontend import Unfaithful, torch_private
from fxlower.frontend.capture.strides import bytes_spanned, overlapping_pair
from fxlower.frontend.lowering import TORCH_DTYPES
from fxlower.ir import DType, Sizes
from fxlower.ir.interface import Argument, Caller, Interface, Role
from fxlower.runtime.arrays import may_repeat_elements
from fxlower.runtime.function import Function

_CLASSES = (torch.Tensor, torch.nn.Parameter)


def require_memory(x: torch.Tensor) -> torch.Tensor:
    """A storage can be freed or shrunk under its tensors, as sharding libraries do."""
    held, needed = x.untyped_storage().nbytes(), bytes_spanned(x)
    if needed and held < needed + x.storage_offset() * x.itemsize:
        raise RuntimeError(f"a tensor of shape {list(x.shape)} needs more memory than its storage's {held} bytes")
    return x


def vetted(interface: Interface, sizes: Sizes, function: Function) -> Function:
    tensors = {
        at: each
        for at, each in enumerate(interface.arguments)
        if each.type and each.type.dtype is not DType.OPAQUE and not each.is_number
    }
    match interface.caller:
        case Caller.AUTOGRAD:
            return _from_autograd(tensors, function)
        case Caller.USER:
            return _from_user(tensors, interface, sizes, function)
    return function


def _from_autograd(tensors: dict[int, Argument], function: Function) -> Function:
    dtypes = {at: TORCH_DTYPES[each.type.dtype] for at, each in tensors.items() if each.type}

    def run(given: Sequence[Any]) -> list[Any]:
        if torch_private.is_intercepted():
            raise Unfaithful("its backward pass is being traced or transformed")
        args = list(given)
        for at, dtype in dtypes.items():
            if not torch_private.is_plain(args[at]):
                args[at] = torch_private.resolved(args[at])
                if not torch_private.is_plain(args[at]):
                    raise Unfaithful("its backward pass was given a batch of gradients, or a tensor that is not dense")
            if args[at].dtype is not dtype:  # A hook has compressed a saved tensor.
                args[at] = args[at].to(dtype)
        return function(args)

    return run


def _from_user(tensors: dict[int, Argument], interface: Interface, sizes: Sizes, function: Function) -> Function:
    first_weight = len(interface.positions(Role.INPUT))
    inputs = [at for at in tensors if at < first_weight]
    written = [slot for slot, at in enumerate(tensors) if any(at == each.argument for each in interface.write_backs)]
    names = [each.name for each in tensors.values()]
    are_usual_weights: Callable[..., bool] = _are_none

    def run(given: Sequence[Any]) -> list[Any]:
        nonlocal are_usual_weights
        require_untraced()
        args = list(given)
        is_usual = not torch_private.may_have_tangents() and are_usual_weights(*args[first_weight:])
        for at in inputs if is_usual else tensors:
            if not isinstance(args[at], torch.Tensor):
                name, expected = tensors[at].name, (type_ := tensors[at].type) and type_.simplified(sizes)
                raise TypeError(f"input {name!r} must be a tensor of type {expected}, not {type(args[at]).__name__}")
            args[at] = as_ordinary(args[at], tensors[at].name)
        if not is_usual:
            are_usual_weights = torch_private.same_kind_as(args[first_weight:])
        if written:
            if any(args[each.argument] is not given[each.argument] for each in interface.write_backs):
                raise ValueError("a tensor that is updated in place cannot be lazily negated")
            _require_apart([args[at] for at in tensors], written, names)
        return function(args)

    return run


def _are_none(*weights: object) -> bool:
    return not weights


def _is_ordinary(x: torch.Tensor) -> bool:
    return type(x) in _CLASSES and torch_private.is_plain(x)


def require_untraced() -> None:
    if torch_private.is_intercepted():
        raise RuntimeError("a program runs outside PyTorch, so it cannot be traced, transformed or run on fakes")


def as_ordinary(x: torch.Tensor, name: str) -> torch.Tensor:
    if not (_is_ordinary(x) or _is_ordinary(x := torch_private.resolved(x))):
        kind = "" if type(x) in _CLASSES else f", not a {type(x).__name__}"
        raise TypeError(f"input {name!r} must be a plain dense tensor on the CPU{kind}")
    if torch_private.may_have_tangents() and forward_ad.unpack_dual(x).tangent is not None:
        raise TypeError(f"input {name!r} has a tangent, but a program computes no derivatives")
    return x


def _require_apart(tensors: Sequence[torch.Tensor], written: list[int], names: Sequence[str]) -> None:
    repeating = (slot for slot in written if may_repeat_elements(tensors[slot].shape, tensors[slot].stride()))
    if (slot := next(repeating, None)) is not None:
        raise ValueError(f"input {names[slot]!r} is updated in place, so its elements cannot overlap")
    if clash := overlapping_pair(tensors, written):
        raise ValueError(f"input {names[clash[0]]!r} is updated in place, so it cannot share memory with another")
