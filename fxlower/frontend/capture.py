"""From Dynamo's graph to functional aten graphs, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxlower.frontend import torch_private
from fxlower.frontend.eager_kernels import EAGER_KERNELS
from fxlower.frontend.eager_strides import BEFORE_CAPTURE
from fxlower.frontend.origins import name_inputs

Compile = Callable[[GraphModule, Sequence[Any], frozenset[int]], Callable[[list[Any]], Any]]
"""Takes an aten graph, its example inputs, and the positions of those that may be frozen."""


def capture(module: GraphModule, examples: Sequence[Any], compile: Compile) -> Callable[..., Any]:
    """Almost nothing is decomposed here: the interpreter decomposes on demand, and so can keep an op whole instead."""
    _retarget_prims_squeeze(module)

    names = [torch_private.source_text(node) for node in module.graph.find_nodes(op="placeholder")]

    def inference(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        name_inputs(graph, names)
        return torch_private.boxed(compile(graph, inputs, torch_private.static_input_positions()))

    def training(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        name_inputs(graph, names)
        return torch_private.boxed(compile(graph, inputs, frozenset()))

    with torch_private.python_kernels_replaced(EAGER_KERNELS):
        return torch_private.functionalize_and_compile(module, examples, inference, training, BEFORE_CAPTURE)


def _retarget_prims_squeeze(module: GraphModule) -> None:
    """AOTAutograd refuses prims' views, whose aliasing it cannot follow."""
    squeeze = torch.ops.prims.squeeze
    for each in module.modules():
        if isinstance(each, GraphModule):
            calls = [node for node in each.graph.nodes if node.target is squeeze or node.target is squeeze.default]
            for node in calls:
                node.target = strict_squeeze
            if calls:
                each.recompile()


def strict_squeeze(a: torch.Tensor, dimensions: Sequence[int]) -> torch.Tensor:
    for axis in dimensions:
        torch_private.check(0 <= axis < a.dim() and a.shape[axis] == 1, f"axis {axis} must have size 1 to be squeezed")
    return a.squeeze(tuple(dimensions))
