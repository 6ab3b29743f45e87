"""Decides what is written in place. Until here all values are pure; from here on executors only obey.

`chains` turns scatters into updates, `order` arranges that a call which fails leaves its inputs as they were, and
`snapshots` keeps what is still needed of the memory that an update overwrites.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fxlower import ops
from fxlower.ir import Graph, Node
from fxlower.passes.bufferisation.chains import Chains, Destination
from fxlower.passes.bufferisation.order import all_or_nothing, memories_of_inputs
from fxlower.passes.bufferisation.snapshots import with_snapshots
from fxlower.passes.places import WRITES

__all__ = ["Bufferised", "Destination", "bufferise", "memories_of_inputs"]


class Bufferised(NamedTuple):
    graph: Graph
    updated: dict[int, bool]
    """The outputs that are now their destination's memory, and whether each is written whole."""


def bufferise(
    graph: Graph, destinations: Mapping[int, Destination], supports: Callable[[Node], bool], *, has_updates: bool
) -> Bufferised:
    """`destinations` has the input that each of some outputs is the new value of.

    `supports` tells what the executor runs. Unless it `has_updates` of its own, it is not interrupted for one, so only
    the writes that nothing reads are made in place, by numpy.
    """
    if not (destinations or any(isinstance(node.op, (*WRITES, ops.Loop)) for node in graph.nodes)):
        return Bufferised(graph, {})
    chains = _chains(graph, destinations, only_unread=not has_updates)
    return Bufferised(with_snapshots(all_or_nothing(chains.graph, supports)), chains.updated)


def _chains(graph: Graph, destinations: Mapping[int, Destination], *, only_unread: bool) -> Chains:
    chains = Chains(graph, destinations, only_unread=only_unread)
    for node in chains.graph.nodes:
        if isinstance(node.op, ops.Loop):
            body = node.op.body
            carried = {
                at: Destination(value, ops.Window.whole(body.sizes.simplify_all(value.type.shape)), value)
                for at, value in enumerate(body.inputs[: len(node.outputs)])
            }
            # What a loop carries is its own, so a failure needs nothing undone.
            node.op = replace(node.op, body=with_snapshots(_chains(body, carried, only_unread=only_unread).graph))
    return chains
