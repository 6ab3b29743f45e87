"""Finds what AOTAutograd would get wrong in Dynamo's graph. Such a graph is left to PyTorch whole.

Functionalization turns each write into a new value. That is exact only while every element has one name, and all the
sharing of memory is declared by view ops.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.capture.writes import call_name, destinations, strided_example
from fxlower.frontend.interpret.origins import origin_of
from fxlower.frontend.torch_private import dynamo_example
from fxlower.ir import Origin
from fxlower.runtime.arrays import extent, may_repeat_elements

_INDEX_STORAGE = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "_reshape_alias"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
_RESHAPING = {"contiguous", "flatten", "reshape", "to", "view"}
_DETACHING = {"detach", "_get_data_attr"}


class Unfaithful(Exception):
    """Compiled code could give another answer than eager. Nothing has been computed or written yet."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.origin = origin_of(node) if node else Origin()


def require_faithful(module: GraphModule, examples: Sequence[Any]) -> None:
    for x in (each for each in examples if isinstance(each, torch.Tensor)):
        if x.is_mkldnn:
            raise Unfaithful("an input has oneDNN's layout, which tracing does not follow")
        if torch_private.only_pretends(x):
            raise Unfaithful("an input does not hold its elements in memory")
    nodes = [node for each in module.modules() if isinstance(each, GraphModule) for node in each.graph.nodes]
    targets = [each for node in nodes for each in destinations(node)]
    written = {base_of(each) for each in targets}
    for node in nodes:
        name = call_name(node)
        if name == "resize_storage_bytes_":
            raise Unfaithful("it resizes a tensor's storage", node)
        if name in _UNDECLARED_VIEWS and base_of(node.all_input_nodes[0]) in written:
            raise Unfaithful("it writes to memory that is shared without autograd's knowledge", node)
        if (
            name in _INDEX_STORAGE
            and (base := base_of(node.all_input_nodes[0])) in written
            and base.op == "placeholder"
        ):
            raise Unfaithful("it reaches into the storage of an input that it also writes", node)
    results = [list(_chain_of_views(each)) for each in module.graph.output_node().all_input_nodes]
    detached = {chain[-1] for chain in results if len(chain) > 1 and not _needs_gradient(chain[0])}
    for chain in results:
        if len(chain) > 1 and _needs_gradient(chain[0]):
            _require_faithful_result(chain, is_written=chain[-1] in written, is_detached_too=chain[-1] in detached)
    for destination in targets:
        _require_faithful_write(list(_chain_of_views(destination)))


def _require_faithful_result(chain: Sequence[Node], *, is_written: bool, is_detached_too: bool) -> None:
    """AOTAutograd makes a returned view that needs a gradient anew, outside the graph, and not always rightly."""
    *views, base = chain
    is_piece = any(isinstance(dynamo_example(each), list | tuple) for each in views)
    if base.op != "placeholder":
        if is_detached_too and any(call_name(each) not in _RESHAPING and not destinations(each) for each in views):
            raise Unfaithful("it returns a view both with and without its gradient", chain[0])
    elif _may_repeat_elements(dynamo_example(base)):
        raise Unfaithful("it returns a view of an input whose elements overlap", chain[0])
    elif is_written and is_piece:
        raise Unfaithful("it returns a piece of an input that it writes and that needs a gradient", chain[0])
    if is_piece and any(call_name(each) in ("unfold", "as_strided") for each in views):
        raise Unfaithful("it returns a piece of windows that may overlap, which needs a gradient", chain[0])


def _require_faithful_write(chain: Sequence[Node]) -> None:
    """The chain leads from the view that is written to its base."""
    for depth, view in enumerate(chain):
        if (x := strided_example(view)) is not None and _may_repeat_elements(x):
            raise Unfaithful("it writes through a view whose elements overlap", view)
        if call_name(view) == "unfold":  # Functionalization zeroes what lies between the windows.
            raise Unfaithful("it writes through the windows of `unfold`", view)
        if call_name(view) == "as_strided" and any(not destinations(each) for each in chain[depth + 1 : -1]):
            raise Unfaithful("it writes through `as_strided` of a view", view)
    base = dynamo_example(chain[-1])
    if chain[-1].op == "placeholder" and base.requires_grad:
        # AOTAutograd traces on a dense clone of it, of which `reshape` may be a view where eager's is a copy.
        if _has_gaps(base):
            raise Unfaithful("it writes to an input that needs a gradient and is not dense", chain[0])
        if not base.is_leaf and any(call_name(each) in _DETACHING for each in chain):
            raise Unfaithful("it writes through a detached alias of an input that has a history", chain[0])


def _needs_gradient(node: Node) -> bool:
    return (x := strided_example(node)) is not None and x.requires_grad


def base_of(node: Node) -> Node:
    """The node that made its memory."""
    *_, base = _chain_of_views(node)
    return base


def _chain_of_views(node: Node) -> Iterator[Node]:
    """The node, and those through which it has its memory."""
    yield node
    while source := next((each for each in node.all_input_nodes if _shares_memory(node, each)), None):
        yield (node := source)


def _shares_memory(node: Node, operand: Node) -> bool:
    if (x := strided_example(node)) is None or (source := strided_example(operand)) is None:
        return False
    if torch_private.is_view(node.target) and not torch_private.is_composite(node.target):
        return operand is node.args[0]  # The examples of a reloaded program share no storage.
    if call_name(node) == "dropout":  # Dynamo's example is a copy even where eager returns the operand.
        settings = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        if settings.get("p") == 0 or False in (settings.get("training"), settings.get("train")):
            return True
    return x.untyped_storage() is source.untyped_storage()


def _has_gaps(x: torch.Tensor) -> bool:
    shape = torch_private.example_values(x.shape)
    return extent(shape, torch_private.example_values(x.stride())) != math.prod(shape)


def _may_repeat_elements(x: torch.Tensor) -> bool:
    """Whether a view may hold an element twice, judged by the example.

    A size that changes keeps a slice a slice, and a window's step is a constant.
    """
    return may_repeat_elements(torch_private.example_values(x.shape), torch_private.example_values(x.stride()))
