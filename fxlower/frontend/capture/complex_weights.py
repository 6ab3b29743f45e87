"""Makes a model's complex tensors real inputs of its graph, so that a program can hold and save them."""

import torch
from torch.fx import Graph, Node

from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.rules.complexes import PART_DTYPES
from fxlower.frontend.rules.declarations import example_of


def with_complex_as_pairs(graph: Graph, weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """Changes the graph to take each complex weight as a view with a last axis of 2, and returns what to pass."""
    placeholders = graph.find_nodes(op="placeholder")
    return list(map(_as_pairs, placeholders[len(placeholders) - len(weights) :], weights))


def _as_pairs(placeholder: Node, weight: torch.Tensor) -> torch.Tensor:
    if weight.dtype not in PART_DTYPES or weight.layout is not torch.strided:
        return weight
    graph = placeholder.graph
    writes = [user for user in placeholder.users if user.target is aten.copy_.default and user.args[0] is placeholder]
    if weight.is_conj() and writes:
        return weight
    for write in writes:
        with graph.inserting_before(write):
            value = graph.call_function(aten.resolve_conj.default, (write.args[1],))
            write.update_arg(1, graph.call_function(aten.view_as_real.default, (value,)))
    readers = [user for user in placeholder.users if user not in writes]
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        value = graph.call_function(aten.view_as_complex.default, (placeholder,))
        value = graph.call_function(aten._conj.default, (value,)) if weight.is_conj() else value
    value.meta = dict(placeholder.meta)
    for reader in readers:
        reader.replace_input_with(placeholder, value)
    if (example := example_of(placeholder)) is not None:
        placeholder.meta["val"] = _memory_of(example)
    return _memory_of(weight)


def _memory_of(z: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(z.detach().conj() if z.is_conj() else z.detach())
