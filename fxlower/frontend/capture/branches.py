"""Moves the writes that the branches of a `torch.cond` make to their operands out to the graph that calls it."""

import operator
from collections.abc import Sequence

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
    graph, operands = module.graph, cond.args[3]
    assert isinstance(operands, Sequence)
    branches = [editable_copy(module.get_submodule(str(each.target))) for each in cond.args[1:3]]  # type: ignore[union-attr]
    has_changed = any([lift_writes_from_branches(each) for each in branches])  # noqa: C419
    written = sorted({at for each in branches for at in _written_inputs(each)})
    bases = [base_of(each) if isinstance(each, Node) else None for each in operands]
    if not (written or has_changed) or any(bases.count(bases[at]) > 1 for at in written):
        return False
    count = len(torch_private.dynamo_example(cond))
    for at, branch in enumerate(branches, 1):
        _return_clones(branch, written)
        module.add_submodule(name := f"{cond.name}_branch{at}", branch)
        with graph.inserting_before(cond):
            old, cond.args = cond.args[at], (*cond.args[:at], graph.get_attr(name), *cond.args[at + 1 :])
        if isinstance(old, Node) and not old.users:
            graph.erase_node(old)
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
    graph, inputs = branch.graph, branch.graph.find_nodes(op="placeholder")
    for node in (inputs[at] for at in positions):
        with graph.inserting_after(inputs[-1]):
            clone = graph.call_function(aten.clone.default)
        node.replace_all_uses_with(clone, propagate_meta=True)
        clone.args, graph.output_node().args = (node,), ((*graph.output_node().args[0], clone),)
    branch.recompile()


def _describe(node: Node, cond: Node, example: object) -> None:
    """Gives the node an example, under the key that its tracer uses, and the origin of `cond`."""
    key = "example_value" if "example_value" in cond.meta else "val"
    node.meta = {name: each for name, each in cond.meta.items() if name != "unbacked_bindings" or node is cond}
    node.meta[key] = example


def editable_copy(module: GraphModule) -> GraphModule:
    """With a graph of its own."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return GraphModule(module, graph)
