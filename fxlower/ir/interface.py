"""How a graph meets its caller."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from fxlower.ir.dims import Dim
from fxlower.ir.types import TensorType
from fxlower.runtime.artifact import Result, WriteBack
from fxlower.runtime.dtypes import DType

GENERATOR = TensorType(DType.I64, (2,))
"""The type of a program's random generator: a seed, and the number of draws since."""


class Caller(Enum):
    DYNAMO = auto()
    """Dynamo's guards vouch for the arguments' types and strides."""
    AUTOGRAD = auto()
    """Autograd means to pass what was traced, but hooks and transforms come between."""
    USER = auto()


class Role(Enum):
    """What an argument is to the model. A program's arguments come in this order, and its caller passes the inputs."""

    INPUT = auto()
    STATE = auto()
    """A tensor of the model that the graph writes."""
    WEIGHT = auto()
    """A tensor of the model that the graph only reads, so that it may be frozen."""


@dataclass(frozen=True)
class Argument:
    name: str
    type: TensorType | None = None
    """Set if it is an input of the core graph; as first declared, before any refinement."""
    dim: Dim | None = None
    """Set if it is an integer."""
    memory_order: tuple[int, ...] | None = None
    """Set if it is a permuted dense tensor, which enters as its dense base."""
    is_dense: bool = False
    """Whether its traced strides leave no gaps. Dynamo guards that for the weights of an inference graph."""
    is_number: bool = False
    """A Python float or bool, which enters as a rank-0 tensor."""
    constant: Any = None
    """If it has neither type nor dim: the value that was traced into the graph."""
    role: Role = Role.INPUT


@dataclass
class Interface:
    arguments: list[Argument]
    caller: Caller
    results: list[Result] = field(default_factory=list)
    write_backs: list[WriteBack] = field(default_factory=list)
    borrowed: set[int] = field(default_factory=set)
    """Outputs that are returned as they are. Every other gets dense memory of its own."""
    generator: int | None = None
    """The position of the piece of state from which a program's random ops draw."""
    is_batched: bool = False
    """Whether the code serves many requests at once, each with its own inputs and state."""

    def positions(self, role: Role) -> list[int]:
        """Where the arguments with this role are."""
        return [at for at, argument in enumerate(self.arguments) if argument.role is role]

    @property
    def is_captured(self) -> bool:
        """Whether it came through AOTAutograd, so that its metadata tells eager's strides."""
        return self.caller is not Caller.USER

    @property
    def input_positions(self) -> list[int]:
        """The position of the argument behind each input of the core graph."""
        return [at for at, argument in enumerate(self.arguments) if argument.type is not None]
