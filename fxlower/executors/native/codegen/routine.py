"""A function to generate, and calls to it."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from typing import Any

from fxlower.executors.native.codegen.function import FunctionBuilder, Pointer, Register
from fxlower.executors.native.codegen.isa import Isa


class Routine(ABC):
    """Subclasses are frozen dataclasses whose repr determines the code."""

    @abstractmethod
    def parameters(self, fn: FunctionBuilder) -> tuple[Any, ...]:
        """Declare them: registers, pointers, and named tuples of those."""

    @abstractmethod
    def emit(self, *args: Any, **kwargs: Any) -> None:
        """`emit(fn, *parameters)`: write the body."""

    @functools.cached_property
    def symbol(self) -> str:
        return f"{type(self).__name__}_{hashlib.sha256(repr(self).encode()).hexdigest()[:32]}"

    def call(self, fn: FunctionBuilder, *arguments: Any) -> None:
        """The linker would accept any arguments, so they are checked here."""
        if (given := _spell(arguments)) != (expected := _signature(self, fn.isa)):
            raise TypeError(f"{type(self).__name__} takes {expected}, not {given}")
        fn.callees[self.symbol] = self
        fn.call(self.symbol, "void", _flatten(arguments))

    def build(self, isa: Isa) -> FunctionBuilder:
        fn = FunctionBuilder(self.symbol, isa)
        self.emit(fn, *self.parameters(fn))
        return fn


@functools.lru_cache(256)
def _signature(routine: Routine, isa: Isa) -> str:
    return _spell(routine.parameters(FunctionBuilder("", isa)))


def _spell(argument: Any) -> str:
    if isinstance(argument, tuple):
        return f"{type(argument).__name__ if hasattr(argument, '_fields') else ''}({', '.join(map(_spell, argument))})"
    if isinstance(argument, Pointer):
        return f"{argument.element}*"
    return argument.type if isinstance(argument, Register) else "i64" if type(argument) is int else repr(argument)


def _flatten(argument: Any) -> list[Any]:
    return [leaf for each in argument for leaf in _flatten(each)] if isinstance(argument, tuple) else [argument]
