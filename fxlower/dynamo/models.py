"""`fxlower.compile`: `torch.compile` with this backend, on a module that stays what it is."""

import copy
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from fxlower.dynamo.packed import call_recurrent_layer
from fxlower.dynamo.tracer import Tracer
from fxlower.frontend import torch_private
from fxlower.options import Options

M = TypeVar("M", bound=nn.Module)


class _Thread(threading.local):
    is_inside = False
    """Whether this thread is inside a compiled model's call."""


_thread = _Thread()


def compile(model: M, *, dynamic: bool | None = True, **options: object) -> M:
    """Compile `model` in place, so that all its methods gain, and return it.

    `options` are the backend's, and `dynamic` is `torch.compile`'s.
    """
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise TypeError(f"fxlower.compile takes a torch.nn.Module, not a {kind}: pass the model that it holds or calls")
    if not (dynamic is None or isinstance(dynamic, bool)):
        raise ValueError(f"dynamic={dynamic!r} is not valid: use one of True, False, None")
    own = vars(model).get("forward")
    own = own.own_forward if isinstance(own, CompiledForward) else own
    CompiledForward(model, own, dynamic, Options.parse(options)).install(_parts_of(model))
    return model


def tracer_of(model: object) -> Tracer | None:
    """The model's tracer, or None unless it was given to `fxlower.compile`.

    A library may have wrapped its `forward` since.
    """
    if not isinstance(model, nn.Module):
        return None
    forward = inspect.unwrap(model.forward, stop=lambda each: isinstance(each, CompiledForward))
    return forward.tracer if isinstance(forward, CompiledForward) else None


def _parts_of(model: nn.Module) -> list[nn.Module]:
    """The submodules that are compiled when they are called from outside the model, as an encoder is."""
    parts = (each for each in model.modules() if each is not model and not isinstance(each, torch.jit.ScriptModule))
    return [each for each in parts if isinstance(each, nn.RNNBase) or any(True for _ in each.children())]


class _Entry:
    """A way into a module's compiled code. It steps aside for another entry, and for anything else that traces."""

    def __init__(self, module: nn.Module, tracer: Tracer) -> None:
        self._module, self.tracer = module, tracer
        self._compiled: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What it compiles. Libraries read its signature."""
        raise NotImplementedError

    @torch_private.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        if _thread.is_inside:
            return self._adapted(self.__wrapped__)(*args, **kwargs)
        if torch_private.is_traced_by_another((args, kwargs)):
            return _in_a_frame(self.__wrapped__, *args, **kwargs)
        _thread.is_inside = True
        try:
            return self.tracer.call(type(self._module).__name__, self._adapted(self._function()), args, kwargs)
        finally:
            _thread.is_inside = False

    @torch_private.never_a_frame
    def _adapted(self, call: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(call_recurrent_layer, call) if isinstance(self._module, nn.RNNBase) else call

    def _function(self) -> Callable[..., Any]:
        """A first call that gives lazy modules their sizes runs in eager, since it would give them symbols."""
        function, is_first = self.__wrapped__, self._compiled is None
        if self._compiled is None or self._compiled[0] != function:
            self._compiled = function, self.tracer.compile(function)
        tensors = (*self._module.parameters(), *self._module.buffers()) if is_first else ()
        return function if any(map(nn.parameter.is_lazy, tensors)) else self._compiled[1]


def _in_a_frame(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo traces PyTorch's own modules only from inside another function."""
    return function(*args, **kwargs)


class _PartEntry(_Entry):
    def __init__(self, part: nn.Module, tracer: Tracer) -> None:
        super().__init__(part, tracer)
        self._call = torch_private.plain_call(part)

    @property
    @torch_private.never_a_frame
    def __wrapped__(self) -> Callable[..., Any]:
        return self._call

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the part gets None, and then an entry of its own from the model's copy."""
        return types.NoneType, ()


class CompiledForward(_Entry):
    """A model's `forward`. Every kind of copy of the model gets one of its own."""

    def __init__(
        self, model: nn.Module, own_forward: Callable[..., Any] | None, dynamic: bool | None, options: Options
    ) -> None:
        """`own_forward` is one that the model had in place of its class's."""
        super().__init__(model, Tracer(model, dynamic, options))
        self.own_forward = own_forward

    @property
    @torch_private.never_a_frame
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own_forward or types.MethodType(type(self._module).forward, self._module)

    @property
    def __code__(self) -> types.CodeType:
        """`torch.export` asks for it."""
        return self.__wrapped__.__code__

    def install(self, parts: Iterable[nn.Module]) -> None:
        vars(self._module).update(forward=self, __reduce_ex__=self._reduce_model)
        for part in parts:
            torch_private.intercept_calls(part, _PartEntry(part, self.tracer))

    def _reduce_model(self, protocol: int) -> tuple[Any, ...]:
        """How `copy` and `pickle` take the model apart. They would give a shallow copy this very object."""
        reduced: Any = type(self._module).__reduce_ex__(self._module, protocol)
        make, args, state = (*reduced, None)[:3]
        if isinstance(state, dict):
            state = {name: each for name, each in state.items() if each is not self and name != "__reduce_ex__"}
            state |= {"forward": self.own_forward} if self.own_forward else {}
        settings = {"dynamic": self.tracer.dynamic, **dataclasses.asdict(self.tracer.options)}
        return unpickled, (make, args, settings, state is not None), state, *reduced[3:]

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledForward":
        """Serves a class that copies its `__dict__` itself, as a parametrized one does. Its copy is still empty."""
        model, own, parts = copy.deepcopy((self._module, self.own_forward, _parts_of(self._module)), memo)
        (twin := CompiledForward(model, own, self.tracer.dynamic, self.tracer.options)).install(parts)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A GraphModule pickles its `__dict__` as an argument, and reads no `forward` from that."""
        return _Discarded, ()


class _Discarded:
    _reduce_model = None


def unpickled(make: Callable[..., M], args: tuple[Any, ...], settings: dict[str, Any], has_state: bool) -> M:
    """A model that is compiled as soon as it has its state. Stored files name this function."""
    model = make(*args)

    def set_state(state: Any) -> None:
        del vars(model)["__setstate__"]
        model.__setstate__(state)  # type: ignore[no-untyped-call]
        compile(model, **settings)

    if has_state:
        vars(model)["__setstate__"] = set_state
    return model if has_state else compile(model, **settings)
