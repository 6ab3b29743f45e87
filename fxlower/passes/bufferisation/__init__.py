"""Decides what is written in place. Until here all values are pure; from here on executors only obey.

`chains` turns scatters into updates, `order` arranges that a call which fails leaves its inputs as they were, and
`snapshots` keeps what is still needed of the memory that an update overwrites.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fxlower.ir import Graph, Node
from fxlower.passes.bufferisation.chains import Chains, Destination
from fxlower.passes.bufferisation.order import all_or_nothing
from fxlower.passes.bufferisation.snapshots import with_snapshots
from fxlower.passes.places import WRITES

__all__ = ["Bufferised", "Destination", "bufferise"]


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
    if not (destinations or any(isinstance(node.op, WRITES) for node in graph.nodes)):
        return Bufferised(graph, {})
    chains = Chains(graph, destinations, only_unread=not has_updates)
    return Bufferised(with_snapshots(all_or_nothing(chains.graph, supports)), chains.updated)
