"""The in-place writes of a graph from Dynamo or `torch.export`."""

import functools

import torch
from torch.fx import GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.torch_private import OpOverloadPacket, dynamo_example, pytree

_IN_PLACE_OPERATORS = {
    "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "ilshift", "irshift",
    "setitem",
}  # fmt: skip
_KEEP_LAYOUT = {"copy_", "detach_", "requires_grad_"}


def call_name(node: Node) -> str:
    """`add_` for the method, the function and the aten op alike."""
    if node.op not in ("call_function", "call_method"):
        return ""
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]


def strided_example(node: object) -> torch.Tensor | None:
    """The fake result, or the first of several, if it has strides and a storage."""
    example = dynamo_example(node) if isinstance(node, Node) else None
    x = example[0] if isinstance(example, list | tuple) and example else example
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return None
    return None if x.is_nested or torch_private.is_transformed(x) else x


def destinations(node: Node) -> list[Node]:
    """The operands that the call writes to."""
    name = call_name(node)
    name = name.strip("_") if name.startswith("__") or name in ("and_", "or_") else name
    is_in_place = name.endswith("_") or name in _IN_PLACE_OPERATORS
    if "inplace" in node.kwargs or any(each is True for each in node.args):
        is_in_place |= any(dynamo_example(each) is dynamo_example(node) for each in node.all_input_nodes[:1])
    declared = torch_private.written_operands(node.target, node.args, node.kwargs)
    named = pytree.tree_leaves((declared or (node.args[:1] if is_in_place else ()), node.kwargs.get("out")))
    return list(dict.fromkeys(each for each in named if strided_example(each) is not None))


def keep_layouts_of_destinations(module: GraphModule) -> None:
    """Functionalization gives a tensor the strides of what the op would return out of place, but not after `copy_`.

    So where those can differ, the op writes to a clone, which is then copied. Neither costs anything once lowered.
    """
    graph = module.graph
    for node in list(graph.nodes):
        if not (written := destinations(node)) or strided_example(node) is None or len(written) > 1:
            continue
        (destination,), is_out = written, node.kwargs.get("out") in written
        if not (is_out or (_computes_in_place(node) and not _is_row_major(destination))):
            continue
        with graph.inserting_before(node):
            clone = graph.call_function(aten.clone.default, (destination,))
        with graph.inserting_after(node):
            copy = graph.call_function(aten.copy_.default, (destination,))
        node.replace_all_uses_with(copy)
        copy.args, clone.meta, copy.meta = (destination, node), dict(node.meta), dict(node.meta)
        if is_out:
            node.update_kwarg("out", clone)
        else:
            node.update_arg(0, clone)
    module.recompile()


def _computes_in_place(node: Node) -> bool:
    """Whether an op computes in place, as `tril_` does. A random fill must see the real layout, and `t_` changes it."""
    name = call_name(node)
    if name in ("rrelu", "rrelu_"):  # It draws in the order of the axes.
        return True
    tags = tags_of(name) if _is_in_place(name) and name not in _KEEP_LAYOUT and hasattr(aten, name) else None
    return tags is not None and tags.isdisjoint((torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded))


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


@functools.cache
def tags_of(name: str) -> frozenset[torch.Tag]:
    """The tags of all overloads of the in-place aten op that has this name."""
    packet = getattr(aten, name, None) if _is_in_place(name) else None
    overloads = packet.overloads() if isinstance(packet, OpOverloadPacket) else []
    return frozenset(tag for overload in overloads for tag in getattr(packet, overload).tags)


def _is_row_major(node: Node) -> bool:
    """Whether the axes lie in row-major order, perhaps with gaps."""
    x = dynamo_example(node)
    sizes, strides = torch_private.example_values(x.shape), torch_private.example_values(x.stride())
    moving = [stride for size, stride in zip(sizes, strides, strict=True) if size > 1]
    return moving == sorted(moving, reverse=True)
