"""Keeps the ops whose results go unused from AOTAutograd, which would delete their random draws and their errors.

Each gets a reader that torch never deletes and that lowers to nothing. What is left of the op is then just its effects.
"""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.torch_private import pytree

_READER = aten._assert_tensor_metadata.default


def keep_unused_ops(module: GraphModule) -> None:
    graph = module.graph
    for node in [node for node in graph.nodes if node.op in ("call_function", "call_method") and not node.users]:
        example = torch_private.dynamo_example(node)
        if isinstance(example, torch.Tensor | list | tuple) and node.target is not read:
            with graph.inserting_after(node):
                graph.call_function(read, (node,))
    module.recompile()


def read(results: Any) -> None:
    for each in pytree.tree_leaves(results):
        if isinstance(each, torch.Tensor) and torch_private.is_traced_plainly(each):
            _READER(each)


def partition_keeping_unused_ops(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """The partitioner would copy a reader, and so perhaps a draw, into both graphs. It sees results instead."""
    kept = _without_readers(joint.graph)
    torch_private.splice_outputs(joint.graph, num_fwd_outputs, num_fwd_outputs, kept)
    count = num_fwd_outputs + len(kept)
    forward, backward = torch_private.partitioner_for(joint)(joint, inputs, num_fwd_outputs=count, **options)
    with forward.graph.inserting_before(forward.graph.output_node()):
        for node in torch_private.splice_outputs(forward.graph, num_fwd_outputs, count, []):
            forward.graph.call_function(_READER, (node,))
    forward.recompile()
    return forward, backward


def _without_readers(graph: Graph) -> list[Node]:
    """Returns what they read."""
    readers = [node for node in graph.find_nodes(op="call_function", target=_READER) if not node.kwargs]
    operands = [node.all_input_nodes[0] for node in readers]
    for node in readers:
        graph.erase_node(node)
    return list(dict.fromkeys(operands))
