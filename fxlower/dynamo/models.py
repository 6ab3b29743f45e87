"""`fxlower.compile`: `torch.compile` with this backend, on a module that stays what it is."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx import GraphModule

from fxlower.adapter.compiled import FindRoot
from fxlower.dynamo.compilation import compile_captured
from fxlower.dynamo.ledger import RECORDS, GraphRecord
from fxlower.frontend import torch_private
from fxlower.options import Options
from fxlower.verification import function_of

M = TypeVar("M", bound=nn.Module)

RECOMPILE_LIMIT = 32
"""For each function of each model. A decoder needs a graph for each way of generating."""
_thread = threading.local()


def compile(model: M, *, dynamic: bool | None = True, **options: object) -> M:
    """Compile `model` in place, so that all its methods gain, and return it.

    `options` are the backend's. `dynamic` is `torch.compile`'s, except that a size of 1 needs no graph of its own.
    """
    if not isinstance(model, nn.Module):
        kind = type(model).__name__
        raise TypeError(f"fxlower.compile takes a torch.nn.Module, not a {kind}: pass the model that it holds or calls")
    if not (dynamic is None or isinstance(dynamic, bool)):
        raise ValueError(f"dynamic={dynamic!r} is not valid: use one of True, False, None")
    own = vars(model).get("forward")
    own = own.own_forward if isinstance(own, CompiledForward) else own
    parts = [each for each in model.modules() if each is not model and any(True for _ in each.children())]
    model.forward = CompiledForward(model, own, parts, dynamic, Options.parse(options))
    return model


class CompiledForward:
    """A model's `forward`. Its parts are compiled too where they are called from outside that, as an encoder is."""

    def __init__(
        self,
        model: nn.Module,
        own_forward: Callable[..., Any] | None,
        parts: Sequence[nn.Module],
        dynamic: bool | None,
        options: Options,
    ) -> None:
        """`own_forward` is one that the model had in place of its class's."""
        self._model, self.own_forward, self._parts, self._dynamic, self._options = (
            model,
            own_forward,
            parts,
            dynamic,
            options,
        )
        self.__wrapped__ = own_forward or type(model).forward.__get__(model)  # Libraries read its signature.
        self.records: list[GraphRecord] = []
        self.calls = 0
        self._entry = _Entry(self, model, self.__wrapped__)
        for part in parts:
            torch_private.intercept_calls(part, _Entry(self, part, torch_private.plain_call(part)))

    @torch_private.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.__wrapped__ if torch.compiler.is_compiling() else self._entry)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles for itself. The model's copy is still empty when this one is made, but its parts are not."""
        return CompiledForward, (self._model, self.own_forward, self._parts, self._dynamic, self._options)

    def compiled(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        backend = functools.partial(_backend, self._options, weakref.ref(self._model), self.records, name)
        limits: dict[str, Any] = {"recompile_limit": RECOMPILE_LIMIT, "isolate_recompiles": True}
        compiled = torch.compile(function, backend=backend, dynamic=self._dynamic, **limits)

        def call(*args: Any, **kwargs: Any) -> Any:
            self.calls += 1
            with torch_private.tracing_generally() if self._dynamic else contextlib.nullcontext():
                return compiled(*args, **kwargs)

        return call


def _backend(
    options: Options,
    model: FindRoot,
    records: list[GraphRecord],
    name: str,
    module: GraphModule,
    examples: Sequence[Any],
) -> Callable[..., Any]:
    """Dynamo keeps this for good, so it must not keep the model."""

    def enter(record: GraphRecord) -> None:
        record.function = f"{name}, from {record.function}"
        records.append(record)
        RECORDS.append(record)

    return compile_captured(module, examples, options, function_of, find_root=model, enter=enter)


class _Entry:
    """A way into compiled code. One that is reached from inside another steps aside."""

    def __init__(self, owner: CompiledForward, module: nn.Module, function: Callable[..., Any]) -> None:
        self._owner, self._name, self._function = owner, type(module).__name__, function

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return self._owner.compiled(self._name, self._function)

    @torch_private.never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(_thread, "is_inside", False):
            return self._function(*args, **kwargs)
        _thread.is_inside = True
        try:
            return self._compiled(*args, **kwargs)
        finally:
            _thread.is_inside = False
