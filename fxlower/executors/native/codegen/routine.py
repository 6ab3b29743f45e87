"""A function to generate."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

from fxlower.executors.native.codegen.function import Function, Integer, Pointer
from fxlower.executors.native.codegen.target import Target


class Routine(ABC):
    """A function to generate. Subclasses are frozen dataclasses whose repr determines the code."""

    @abstractmethod
    def emit(self, fn: Function) -> None:
        """Declare the parameters and write the body."""

    def helpers(self, target: Target) -> Sequence[Routine]:
        """The routines that this one calls."""
        return ()

    @functools.cached_property
    def symbol(self) -> str:
        return f"{type(self).__name__}_{hashlib.sha256(repr(self).encode()).hexdigest()[:32]}"

    def call(self, fn: Function, *arguments: Integer | Pointer) -> None:
        fn.call(self.symbol, "void", arguments)

    def llvm_ir(self, target: Target) -> str:
        fn = Function(self.symbol, target)
        self.emit(fn)
        return fn.module()
