"""From Dynamo's graph to functional aten graphs, forward and backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxlower.frontend import torch_private
from fxlower.frontend.capture.aliases import apart_from_written, rebase_returned_views
from fxlower.frontend.capture.eager_kernels import EAGER_KERNELS
from fxlower.frontend.capture.eager_strides import BEFORE_CAPTURE
from fxlower.frontend.capture.hazards import require_faithful
from fxlower.frontend.capture.unused import keep_unused_ops, partition_keeping_unused_ops
from fxlower.frontend.capture.writes import keep_layouts_of_destinations
from fxlower.frontend.interpret.origins import name_inputs
from fxlower.ir.interface import Caller

Compile = Callable[[GraphModule, Sequence[Any], frozenset[int] | None, Caller], Callable[[list[Any]], Any]]
"""Takes an aten graph, its example inputs, which of them are weights (None in training), and who will call it."""


def capture(module: GraphModule, examples: Sequence[Any], compile: Compile) -> Callable[..., Any]:
    """Raises `Unfaithful` for a graph that must stay in PyTorch, and so does the result for such a call.

    Almost nothing is decomposed here: the interpreter decomposes on demand, and so can keep an op whole instead.
    """
    require_faithful(module, examples)
    _retarget_prims_squeeze(module)
    keep_layouts_of_destinations(module)
    keep_unused_ops(module)
    is_flat = torch_private.is_flat(examples)
    names = [torch_private.source_text(node) for node in module.graph.find_nodes(op="placeholder")]

    def forward(aten: GraphModule, inputs: Sequence[Any], weights: frozenset[int] | None = None) -> Callable[..., Any]:
        if is_flat:
            name_inputs(aten, names)
        aliasing = torch_private.aliasing_of(aten.graph)
        rebase_returned_views(aten, aliasing)
        function = compile(aten, inputs, weights, Caller.DYNAMO)
        return torch_private.boxed(apart_from_written(aten.graph, aliasing, function))

    def inference(aten: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return forward(aten, inputs, torch_private.static_input_positions())

    def backward(aten: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if is_flat:
            name_inputs(aten, names)
        return torch_private.boxed(compile(aten, inputs, None, Caller.AUTOGRAD))

    with torch_private.python_kernels_replaced(EAGER_KERNELS):
        return torch_private.functionalize_and_compile(
            module, examples, inference, forward, backward, partition_keeping_unused_ops, BEFORE_CAPTURE
        )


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
