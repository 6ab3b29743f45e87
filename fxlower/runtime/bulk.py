"""A call may pass hundreds of tensors, with cold caches. These handle them all with no Python call for each."""

import operator
from collections.abc import Callable, Sequence
from typing import Any


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], list[Any]]:
    """Takes the items at these positions."""
    if not positions:
        return lambda items: []
    if len(positions) == 1:  # `itemgetter` would not give a tuple.
        (only,) = positions
        return lambda items: [items[only]]
    pick = operator.itemgetter(*positions)
    return lambda items: list(pick(items))
