"""What a program's text says."""

from typing import NamedTuple

from fxlower.ir import Graph
from fxlower.ir.interface import Interface
from fxlower.runtime.convention import Convention


class SavedFunction(NamedTuple):
    graph: Graph
    """The core graph. Its inputs are the tensors among the caller's arguments, then the state, and then the weights."""
    interface: Interface
    """The arguments are the caller's, and then the state. Functions share the pieces whose names are equal."""
    convention: Convention
    state: list[str | None]
    """The tensor that each piece starts as. None stands for zeros."""
    weights: list[str]
    repacks: bool
    """Whether a loader should copy weights into the layouts that kernels read fastest."""


class SavedProgram(NamedTuple):
    functions: dict[str, SavedFunction]
    sizes: dict[str, int]
    """The symbols in the state's shapes, with the values that a session has unless it chooses others."""
