"""The part of a program that all its sessions share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fxlower.programs.state import StatePiece, fresh_state
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.convention import Convention
from fxlower.saved.container import Contents

if TYPE_CHECKING:
    from fxlower.ir import Graph
    from fxlower.ir.interface import Interface


class Inputs(NamedTuple):
    """The flat arguments that a program's caller passes."""

    names: list[str]
    tensors: list[int]
    """The positions of those that are tensors."""
    written: list[int]
    """The positions of those that a call updates in place."""

    @staticmethod
    def of(interface: Interface) -> Inputs:
        from fxlower.ir.interface import Role

        given = {at: interface.arguments[at] for at in interface.positions(Role.INPUT)}
        written = [each.argument for each in interface.write_backs if each.argument in given]
        return Inputs([each.name for each in given.values()], [at for at in given if given[at].type], written)


class Module(ABC):
    """A program's code and weights. It keeps no state, so any number of threads may call it."""

    convention: Convention
    inputs: Inputs
    state: Sequence[StatePiece]
    arrays: Arrays
    """The kind of tensor that its code runs on."""

    def fresh_state(self) -> list[Any]:
        return fresh_state(self.state, self.arrays)

    def seedable(self, state: list[Any]) -> tuple[Module, list[Any]]:
        """The same program with a generator of its own in place of PyTorch's, and this state as that one holds it."""
        return self, state

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The model's own arguments as flat inputs."""
        return self.convention.flatten(args, kwargs)

    @abstractmethod
    def call(self, inputs: list[Any], state: Sequence[Any]) -> list[Any]:
        """The flat results. They are tensors if any input is one, and numpy arrays if the inputs are those."""

    @abstractmethod
    def contents(self) -> Contents:
        """What its file holds."""

    @abstractmethod
    def source(self) -> tuple[Graph, Interface]:
        """Its core graph, and how that is called."""
