"""A function of a saved program, compiled for this machine. The disk cache holds these."""

from typing import NamedTuple

from fxlower.programs.inputs import Inputs
from fxlower.programs.state import StatePiece
from fxlower.runtime.artifact import Artifact
from fxlower.runtime.convention import Convention


class Blueprint(NamedTuple):
    """A function as the cache keeps it.

    It has the name of one of the file's tensors wherever a loaded function has an array.
    """

    artifact: Artifact
    convention: Convention
    inputs: Inputs
    state: dict[str, StatePiece]
    weights: dict[int, str]
    """The tensor behind each frozen input of the graph."""
