"""A call may pass hundreds of tensors, with cold caches. These handle them all with no Python call for each."""

import operator
from collections.abc import Callable, Sequence
from typing import Any


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], list[Any]]:
    """Takes the items at these positions."""
    if len(positions) < 2:  # `itemgetter` would not give a tuple.
        return lambda items: [items[at] for at in positions]
    pick = operator.itemgetter(*positions)
    return lambda items: list(pick(items))
