"""A saved program, compiled for this machine. The disk cache holds these."""

from typing import NamedTuple

from fxlower.runtime.artifact import Artifact
from fxlower.runtime.convention import Convention
from fxlower.runtime.dtypes import DType


class StatePiece(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    tensor: str | None
    """What it starts as. None stands for zeros."""


class Blueprint(NamedTuple):
    artifact: Artifact
    convention: Convention
    names: list[str]
    """Of the caller's flat arguments."""
    state: list[StatePiece]
    weights: dict[int, str]
    """The tensor behind each frozen input of the graph."""
