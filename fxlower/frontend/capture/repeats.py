"""Finds the blocks that repeat in Dynamo's graph: calls of modules that do the same to the same kinds of tensors."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from fxlower.frontend import torch_private
from fxlower.frontend.capture.hazards import base_of
from fxlower.frontend.capture.structure import Indescribable, changes_a_layout, structure_of
from fxlower.frontend.capture.writes import destinations, strided_example
from fxlower.frontend.torch_private import dynamo_example

FEWEST_NODES = 6
"""A smaller block is traced again sooner than it is called."""


class Block(NamedTuple):
    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]
    depth: int
    """How many modules are being called around its own."""


def repeated_blocks(graph: Graph) -> list[list[Block]]:
    """The largest ones, by kind."""
    if any(map(changes_a_layout, graph.nodes)):
        return []
    kinds, pending = list[list[Block]](), list(_in_the_callers_modes(graph))
    for depth in itertools.count():
        calls = [list(nodes) for each in pending for module, nodes in _by_module(each, depth) if module]
        found, pending = collections.defaultdict(list), []
        for nodes in (each for each in calls if len(each) >= FEWEST_NODES):
            try:
                description, block = _described(nodes, depth)
                found[description].append(block)
            except Indescribable:
                pending.append(nodes)
        kinds += (blocks for blocks in found.values() if len(blocks) > 1)
        pending += (blocks[0].nodes for blocks in found.values() if len(blocks) == 1)
        if not pending:
            break
    return kinds


def disturbs_tracing(node: Node) -> bool:
    """Whether equal calls before and after a node may be traced differently."""
    if changes_a_layout(node) or not torch_private.Modes().are_unchanged_around(node):
        return True
    return any(x.requires_grad for each in destinations(node) if (x := strided_example(each)) is not None)


def _by_module(nodes: Sequence[Node], depth: int) -> Iterator[tuple[str | None, Iterator[Node]]]:
    return itertools.groupby(
        nodes, lambda node: next(itertools.islice(node.meta.get("nn_module_stack", ()), depth, None), None)
    )


def _in_the_callers_modes(graph: Graph) -> Iterator[list[Node]]:
    """The stretches of nodes during which the graph has changed no mode, such as that of gradients."""
    modes = torch_private.Modes()
    for is_usual, nodes in itertools.groupby(list(graph.nodes), modes.are_unchanged_around):
        if is_usual:
            yield [node for node in nodes if node.op not in ("placeholder", "output")]


def _described(nodes: list[Node], depth: int) -> tuple[object, Block]:
    """Describes a block.

    Its results must have memory of their own, since AOTAutograd would make a view anew, with `as_strided`.
    """
    (description, inputs), own = structure_of(nodes), set(nodes)
    positions = [at for at, node in enumerate(nodes) if not own.issuperset(node.users)]
    outputs = [nodes[at] for at in positions]
    results = list(map(dynamo_example, outputs))
    if not (results and all(map(torch_private.is_plain_example, results))) or any(n.op == "get_attr" for n in nodes):
        raise Indescribable
    names = collections.Counter(map(base_of, inputs + outputs))
    written = {base_of(each) for node in nodes for each in destinations(node)} - own
    if any(names[base] > 1 for base in (*map(base_of, outputs), *written)):
        raise Indescribable
    # A result that the loss does not use would get zeros for a gradient, where eager has none.
    needing_gradients = [x for x in results if x.requires_grad]
    if len(needing_gradients) > 1 or any(map(torch_private.is_a_view, needing_gradients)):
        raise Indescribable
    if written and (needing_gradients or any(dynamo_example(each).requires_grad for each in written)):
        raise Indescribable
    return (description, tuple(positions)), Block(nodes, inputs, outputs, depth)
