"""What the frontend makes of an FX graph."""

from dataclasses import dataclass

import torch

from fxlower.ir import Graph, Value
from fxlower.ir.interface import Interface


@dataclass
class Lowered:
    graph: Graph
    interface: Interface
    module: torch.fx.GraphModule
    """The aten graph; it takes the interface's arguments."""
    values: dict[torch.fx.Node, Value]
    """What each FX node that gives one tensor became."""
