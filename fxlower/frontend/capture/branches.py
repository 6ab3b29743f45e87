"""Moves the writes that the branches of a `torch.cond` make to their operands out to the graph that calls it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.capture.hazards import base_of
from fxlower.frontend.capture.writes import destinations


def lift_writes_from_branches(module: GraphModule) -> bool:
    """Each branch writes to a clone and returns it too, and the caller copies that. Tells whether any did write.

    The old branches are left as they are, since an ExportedProgram shares them.
    """
    conds = [node for node in module.graph.nodes if torch_private.higher_order_name(node.target) == "cond"]
    if changed := [node for node in conds if _lift_writes(module, node)]:
        module.recompile()
    return bool(changed)


def _lift_writes(module: GraphModule, cond: Node) -> bool:
    graph, args = module.graph, list[Any](cond.args)
    operands = args[3]
    branches = [editable_copy(getattr(module, each.target)) for each in args[1:3]]
    has_changed = any(list(map(lift_writes_from_branches, branches)))
    written = sorted({at for each in branches for at in _written_inputs(each)})
    bases = [base_of(each) if isinstance(each, Node) else None for each in operands]
    if not (written or has_changed) or any(bases.count(bases[at]) > 1 for at in written):
        return False
    count = len(torch_private.dynamo_example(cond))
    for at, branch in enumerate(branches, 1):
        _return_clones(branch, written)
        module.add_submodule(name := f"{cond.name}_branch{at}", branch)
        with graph.inserting_before(cond):
            cond.update_arg(at, graph.get_attr(name))
        if not args[at].users:
            graph.erase_node(args[at])
    with graph.inserting_before(cond.next):
        for place, at in enumerate(written, count):
            result = graph.call_function(operator.getitem, (cond, place))
            copy = graph.call_function(aten.copy_.default, (operands[at], result))
            _describe(copy, cond, example := torch_private.dynamo_example(operands[at]))
            _describe(result, cond, example.detach().clone())
            _describe(cond, cond, (*torch_private.dynamo_example(cond), torch_private.dynamo_example(result)))
    return True


def _written_inputs(branch: GraphModule) -> list[int]:
    written = {base_of(each) for node in branch.graph.nodes for each in destinations(node)}
    return [at for at, node in enumerate(branch.graph.find_nodes(op="placeholder")) if node in written]


def _return_clones(branch: GraphModule, positions: Sequence[int]) -> None:
    graph, inputs, output = branch.graph, branch.graph.find_nodes(op="placeholder"), branch.graph.output_node()
    for node in (inputs[at] for at in positions):
        with graph.inserting_after(inputs[-1]):
            clone = graph.call_function(aten.clone.default)
        node.replace_all_uses_with(clone, propagate_meta=True)
        clone.args, output.args = (node,), ((*torch_private.pytree.tree_leaves(output.args), clone),)
    branch.recompile()


def _describe(node: Node, cond: Node, example: object) -> None:
    """Gives the node an example, under the key that its tracer uses, and the origin of `cond`."""
    key = "example_value" if "example_value" in cond.meta else "val"
    node.meta = {name: each for name, each in cond.meta.items() if name != "unbacked_bindings" or node is cond}
    node.meta[key] = example


def editable_copy(module: GraphModule) -> GraphModule:
    """A copy of the module with a graph of its own."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return torch_private.lazy_graph_module(module, graph)
