"""Compiling a module in place."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._dynamo.eval_frame import skip_code
from torch.fx.experimental import _config as shape_config

F = TypeVar("F", bound=Callable[..., Any])


def never_a_frame(function: F) -> F:
    """After a graph break, Dynamo compiles what this calls, but not the function itself."""
    skip_code(function.__code__)
    return function


def intercept_calls(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """As `Module.compile` does. Dynamo ignores this when it traces a caller, and copies of the module drop it."""
    module._compiled_call_impl = call


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its hooks and its `forward`. Dynamo traces PyTorch's own modules only from inside another function."""
    is_builtin = type(module).forward.__module__.startswith("torch.")
    return functools.partial(module._call_impl) if is_builtin else module._call_impl


@contextlib.contextmanager
def tracing_generally() -> Iterator[None]:
    """A size of 1 stays a symbol, and sizes that happen to be equal stay apart.

    Floats are constants. Otherwise Dynamo would trace a model twice, to learn that of its epsilons and rates.
    """
    with (
        shape_config.patch(backed_size_oblivious=True, use_duck_shape=False),  # type: ignore[attr-defined]
        torch._dynamo.config.patch(specialize_float=True),
    ):
        yield
