"""A saved program, compiled for this machine. The disk cache holds these."""

from typing import NamedTuple

from fxlower.programs.module import Inputs
from fxlower.programs.state import StatePiece
from fxlower.runtime.artifact import Artifact
from fxlower.runtime.convention import Convention


class Blueprint(NamedTuple):
    """It has the name of one of the file's tensors wherever a module has an array."""

    artifact: Artifact
    convention: Convention
    inputs: Inputs
    state: list[StatePiece]
    weights: dict[int, str]
    """The tensor behind each frozen input of the graph."""
