"""A lowered graph, and how it meets its caller."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

import torch

from fxlower.ir import Dim, Graph, TensorType, Value

Function = Callable[[Sequence[Any]], list[Any]]
"""Takes the FX graph's arguments as one sequence, and gives its results."""


class Caller(Enum):
    DYNAMO = auto()
    """Its guards vouch for the arguments' types and strides."""
    AUTOGRAD = auto()
    """It means to pass what was traced, but hooks and transforms come between."""
    USER = auto()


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
    """Its traced strides leave no gaps. Dynamo guards that for the weights of an inference graph."""
    is_number: bool = False
    """A Python float or bool, which enters as a rank-0 tensor."""
    constant: Any = None
    """If it has neither type nor dim: the value that was traced into the graph."""


@dataclass(frozen=True)
class Result:
    kind: Literal["tensor", "number", "size", "constant"]
    payload: Any
    """The position among the core graph's outputs, the dim, or the constant."""


@dataclass(frozen=True)
class WriteBack:
    """After the graph has run: `mutate(arguments[argument], outputs[output])`."""

    argument: int
    output: int
    mutate: Callable[[torch.Tensor, torch.Tensor], object] = torch.Tensor.copy_


@dataclass
class Interface:
    arguments: list[Argument]
    caller: Caller
    held: list[torch.Tensor] = field(default_factory=list)
    """The last arguments: a model's weights, which its caller does not pass."""
    results: list[Result] = field(default_factory=list)
    write_backs: list[WriteBack] = field(default_factory=list)
    borrowed: set[int] = field(default_factory=set)
    """Outputs that are returned as they are. Every other gets dense memory of its own."""
    weights: frozenset[int] = frozenset()
    """The arguments that `freeze` may copy."""

    @property
    def is_captured(self) -> bool:
        """Whether it came through AOTAutograd, so that its metadata tells eager's strides."""
        return self.caller is not Caller.USER


def inputs_by_position(graph: Graph, interface: Interface) -> dict[int, Value]:
    """The inputs of the core graph, in order, by the position of the argument behind each."""
    positions = (at for at, argument in enumerate(interface.arguments) if argument.type is not None)
    return dict(zip(positions, graph.inputs, strict=False))


@dataclass
class Lowered:
    graph: Graph
    interface: Interface
    module: torch.fx.GraphModule
    """The aten graph; it takes the interface's arguments."""
    values: dict[torch.fx.Node, Value]
    """What each FX node that gives one tensor became."""
