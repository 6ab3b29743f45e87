"""Keeps what is lowered from Dynamo's graph in the disk cache, so that a later process traces it no further."""

import pickle
from typing import NamedTuple

from torch.fx import GraphModule

from fxlower.frontend import Lowered, torch_private
from fxlower.frontend.capture.direct import DirectCall
from fxlower.frontend.capture.structure import Indescribable, describe_graph
from fxlower.runtime import cache


class Known(NamedTuple):
    lowered: Lowered
    fingerprint: str | None
    call: DirectCall


class Memory:
    """The cache's entries for one graph. Each holds the guards that tracing added, and serves where those hold."""

    def __init__(self, description: str) -> None:
        self._guards = torch_private.Guards()
        key = cache.key(description, torch_private.describe_settings(), self._guards.describe())
        self._keys = [key, cache.key(key, self._guards.describe_example())]

    @staticmethod
    def of(module: GraphModule) -> "Memory | None":
        try:
            return Memory(describe_graph(module))
        except Indescribable:
            return None

    def recall(self) -> Known | None:
        while self._keys and (entry := cache.load(self._keys[0])):
            conditions, known = pickle.loads(entry)
            if self._guards.add_if_true(conditions):
                return Known(*pickle.loads(known))
            del self._keys[0]
        return None

    def keep(self, known: Known) -> None:
        if self._keys and (conditions := self._guards.added()) is not None:
            bare = known._replace(lowered=known.lowered.without_source())
            cache.store(self._keys[0], pickle.dumps((conditions, torch_private.pickled_with_closures(tuple(bare)))))
