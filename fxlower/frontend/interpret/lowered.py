"""What the frontend makes of an FX graph."""

from dataclasses import dataclass, replace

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

    def without_source(self) -> "Lowered":
        """A copy without the FX graph. It can be pickled, compiled and run, but no longer compared with eager."""
        return replace(self, module=None, values={})  # type: ignore[arg-type]
