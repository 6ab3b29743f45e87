"""From Dynamo's graph to functional aten graphs, forward and backward."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from fxlower.frontend import torch_private
from fxlower.frontend.capture.aliases import Function, WrittenInputs, rebase_returned_views
from fxlower.frontend.capture.branches import lift_writes_from_branches
from fxlower.frontend.capture.direct import DirectCall
from fxlower.frontend.capture.eager_kernels import EAGER_KERNELS
from fxlower.frontend.capture.eager_strides import BEFORE_CAPTURE
from fxlower.frontend.capture.hazards import require_faithful
from fxlower.frontend.capture.outlining import inline_blocks, outlined
from fxlower.frontend.capture.unused import keep_unused_ops, partition_keeping_unused_ops
from fxlower.frontend.capture.writes import keep_layouts_of_destinations
from fxlower.frontend.interpret.origins import name_inputs
from fxlower.ir.interface import Caller

Compile = Callable[[GraphModule, Sequence[Any], frozenset[int] | None, Caller], Function]
"""Takes an aten graph, its example inputs, which of them are weights (None in training), and who will call it."""


class Captured(NamedTuple):
    function: Callable[..., Any]
    """What Dynamo can call."""
    direct: DirectCall | None
    """How that calls the one compiled graph, if it needs nothing of AOTAutograd's."""


def capture(module: GraphModule, examples: Sequence[Any], compile: Compile) -> Captured:
    """Raises `Unfaithful` for a graph that must stay in PyTorch, and so does the result for such a call.

    Almost nothing is decomposed here: the interpreter decomposes on demand, and so can keep an op whole instead.
    """
    lift_writes_from_branches(module)
    require_faithful(module, examples)
    is_flat, direct = torch_private.is_flat(examples), list[Captured]()
    names = [torch_private.source_text(node) for node in module.graph.find_nodes(op="placeholder")]

    def forward(aten: GraphModule, inputs: Sequence[Any], weights: frozenset[int] | None = None) -> Callable[..., Any]:
        inline_blocks(aten)
        if is_flat:
            name_inputs(aten, names)
        aliasing = torch_private.aliasing_of(aten.graph)
        rebase_returned_views(aten, aliasing)
        function, written = compile(aten, inputs, weights, Caller.DYNAMO), WrittenInputs.of(aten.graph, aliasing)
        may_be_direct = (
            weights is not None and is_flat and _are_plain(module) and not torch_private.is_compiling_ahead()
        )
        if may_be_direct and (axes := torch_private.dynamic_axes_of_plain_results(len(names))) is not None:
            call = DirectCall(written, axes)
            direct.append(Captured(call.of(function), call))
        return torch_private.boxed(written.kept_apart_for(function))

    def inference(aten: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return forward(aten, inputs, torch_private.static_input_positions())

    def backward(aten: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if is_flat:
            name_inputs(aten, names)
        return torch_private.boxed(compile(aten, inputs, None, Caller.AUTOGRAD))

    may_outline = is_flat and _are_plain(module) and not torch_private.has_memory_budget(module)
    with (
        torch_private.python_kernels_replaced(EAGER_KERNELS),
        outlined(module, _trace_block) if may_outline else contextlib.nullcontext(),
    ):
        wrapped = torch_private.functionalize_and_compile(
            _mended(module), examples, inference, forward, backward, _partition, BEFORE_CAPTURE
        )
    return direct[0] if direct else Captured(wrapped, None)


def _are_plain(module: GraphModule) -> bool:
    """Whether no tensor in the graph is of a subclass, and it holds none of its own."""
    examples = torch_private.pytree.tree_leaves(list(map(torch_private.dynamo_example, module.graph.nodes)))
    is_plain = all(type(x) is torch_private.FakeTensor for x in examples if isinstance(x, torch.Tensor))
    return is_plain and not [*module.parameters(), *module.buffers()]


def _trace_block(module: GraphModule, examples: Sequence[Any], compile: Callable[..., Any]) -> Callable[..., Any]:
    return torch_private.functionalize_part(
        _mended(module), examples, compile, partition_keeping_unused_ops, BEFORE_CAPTURE
    )


def _partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    forward, backward = partition_keeping_unused_ops(joint, inputs, **options)
    inline_blocks(backward)  # Now, since it is compiled only when it is first called.
    return forward, backward


def _mended(module: GraphModule) -> GraphModule:
    """Dynamo's graph, rewritten so that AOTAutograd keeps its meaning."""
    _retarget_prims_squeeze(module)
    keep_layouts_of_destinations(module)
    keep_unused_ops(module)
    return module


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
