"""The part of a program that all its sessions share: named functions, their weights, and the layout of its state."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fxlower.programs.inputs import Inputs
from fxlower.programs.state import State, StatePiece
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.convention import Convention
from fxlower.runtime.dtypes import Array
from fxlower.runtime.function import Call
from fxlower.saved.container import Draft

if TYPE_CHECKING:
    from fxlower.ir import Graph
    from fxlower.ir.interface import Interface

Convert = Callable[[list[Any]], list[Any]]
"""Gives flat results the kind that the caller's inputs had: tensors if any was one, and numpy arrays otherwise."""


class Code(ABC):
    """One compiled function. It keeps no state, so any number of threads may call it."""

    convention: Convention
    inputs: Inputs
    state: Mapping[str, StatePiece]
    """The pieces that it takes, in order."""

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The model's own arguments as flat inputs."""
        return self.convention.flatten(args, kwargs)

    @abstractmethod
    def call(self, inputs: list[Any], state: Sequence[Any]) -> list[Any]:
        """The flat results."""

    @abstractmethod
    def begin(self, inputs: list[Any], state: Sequence[Any]) -> tuple[Call, Convert]:
        """A request of a batch. The first one compiles the function for batches."""

    @abstractmethod
    def compile_for_batches(self) -> object: ...

    @abstractmethod
    def source(self) -> tuple[Graph, Interface]:
        """The function's core graph, and how that is called."""


class Module(ABC):
    functions: Mapping[str, Code]
    sizes: Mapping[str, int]
    """The sizes of state that a session may choose, with their usual values."""
    attachments: Mapping[str, bytes] = {}
    arrays: Arrays
    """The kind of tensor that its code runs on."""

    @property
    def family(self) -> object:
        """What tells the sessions of one program from those of another."""
        return self

    @functools.cached_property
    def state(self) -> dict[str, StatePiece]:
        """Every function's pieces. Only the one that writes a cache knows how to count its rows."""
        pieces = [each for function in self.functions.values() for each in function.state.items()]
        return dict(pieces) | {name: each for name, each in pieces if each.filled}

    def fresh_state(self, sizes: Mapping[str, int]) -> State:
        return State(self.state, sizes, self.arrays)

    def seedable(self, state: State) -> tuple[Module, State]:
        """The same program with a generator of its own in place of PyTorch's, and this state as that one holds it."""
        return self, state

    @abstractmethod
    def draft(self, more: Mapping[str, Array]) -> Draft:
        """What its file holds, with `more` tensors."""
