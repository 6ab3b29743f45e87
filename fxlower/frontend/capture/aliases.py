"""Keeps a forward graph that writes to its inputs right, wherever in their storages those inputs lie."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.capture.hazards import Unfaithful
from fxlower.frontend.capture.strides import overlapping_pair
from fxlower.frontend.interpret.layout import view_base, view_root
from fxlower.frontend.interpret.origins import input_name
from fxlower.frontend.torch_private import Aliasing
from fxlower.runtime.arrays import may_repeat_elements

Function = Callable[[Sequence[Any]], Any]


def rebase_returned_views(module: GraphModule, aliasing: Aliasing) -> None:
    """Make each returned view of an input on that input itself, and not on its new value or on its own base.

    AOTAutograd reads only their strides, offsets and chains of view ops, and applies those to the caller's tensor.
    """
    graph = module.graph
    results = torch_private.pytree.tree_leaves(graph.output_node().args)

    def rebased(view: Node, base: Node) -> Node:
        if view in (base, aliasing.updates.get(base)) or (source := view_base(view)) is None:
            detached = graph.call_function(torch.ops.aten.detach.default, (base,))
            detached.meta["val"] = base.meta["val"]
            return detached
        operand = rebased(source, base)
        return graph.node_copy(view, lambda each: operand if each is source else each)

    for at, base in aliasing.views.items():
        if base in aliasing.updates or view_root(results[at]) is base:
            with graph.inserting_before(graph.output_node()):
                results[at] = rebased(results[at], base)
    graph.output_node().args = (tuple(results),)
    module.recompile()


class WrittenInputs(NamedTuple):
    """Which of a graph's tensors it writes, by their places in `positions`."""

    positions: list[int]
    names: list[str]
    written: list[int]
    tracked: list[int]
    """The written inputs whose writes autograd must record."""

    @staticmethod
    def of(graph: Graph, aliasing: Aliasing) -> "WrittenInputs":
        inputs = enumerate(graph.find_nodes(op="placeholder"))
        tensors = {at: node for at, node in inputs if _has_addresses(node.meta.get("val"))}
        written, tracked = (
            [slot for slot, node in enumerate(tensors.values()) if node in each]
            for each in (aliasing.updates, aliasing.tracked)
        )
        return WrittenInputs(list(tensors), list(map(input_name, tensors.values())), written, tracked)

    def kept_apart_for(self, function: Function) -> Function:
        """Refuses a call in which an input that is written shares memory with another, or with itself."""
        positions, names, written, tracked = self

        def checked(args: Sequence[Any]) -> Any:
            given = [args[at] for at in positions]
            for slot in written:
                if not given[slot].is_contiguous() and may_repeat_elements(given[slot].shape, given[slot].stride()):
                    raise Unfaithful(f"it writes to {names[slot]}, whose elements overlap")
            if clash := overlapping_pair(given, written):
                raise Unfaithful(f"it writes to {names[clash[0]]}, which shares memory with {names[clash[1]]}")
            for slot in tracked:  # Autograd counts a write to any part of a base as one to all its views.
                if sum(each.untyped_storage() is given[slot].untyped_storage() for each in given) > 1:
                    raise Unfaithful(f"it writes to {names[slot]}, which needs a gradient and shares its storage")
            return function(args)

        return checked if written else function


def _has_addresses(example: object) -> bool:
    return isinstance(example, torch.Tensor) and example.layout is torch.strided and example.device.type != "meta"
