"""`freeze=True`: a compiled function for each set of weights, with the weights folded into it.

One graph serves every instance of a model's class, so these are found by the parameters of each call.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fxlower.adapter.watch import Watch
from fxlower.runtime.bulk import picker
from fxlower.runtime.function import Function

_Key = tuple[int, ...]
_Pick = Callable[[Sequence[Any]], list[Any]]


class _Entry(NamedTuple):
    positions: list[int]
    pick: _Pick
    watch: Watch
    function: Function
    owners: list[weakref.ref[torch.UntypedStorage]]
    """It goes when one of these does. A weak reference to a tensor would break `swap_tensors`."""

    def changed(self, args: Sequence[Any]) -> list[int]:
        return [self.positions[number] for number in self.watch.changed(self.pick(args))]


class FrozenFunctions:
    def __init__(self, positions: Sequence[int], compile: Callable[[Mapping[int, torch.Tensor]], Function]) -> None:
        """`positions` are the weights' among the arguments. `compile` must copy what it keeps of them."""
        self._positions, self._compile = positions, compile
        self._parameters: tuple[list[int], _Pick] | None = None
        self._state: set[int] = set()
        """Buffers that have been seen to change. They are not frozen again, or each call might compile."""
        self._entries: dict[_Key, _Entry] = {}
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if self._parameters is None:
            parameters = [at for at in self._positions if isinstance(args[at], torch.nn.Parameter)]
            self._parameters = parameters, picker(parameters)
        parameters, pick = self._parameters
        key = tuple(map(id, pick(args)))
        entry = self._entries.get(key)
        if entry is None or entry.changed(args):
            del entry  # The stale copies go before new ones are made.
            entry = self._freeze(key, parameters, args)
        return entry.function(args)

    def _freeze(self, key: _Key, parameters: list[int], args: Sequence[Any]) -> _Entry:
        this = weakref.ref(self)

        def release(_: object) -> None:
            if (functions := this()) is not None:
                functions._entries.pop(key, None)

        with self._lock:
            if old := self._entries.get(key):
                if not (changed := old.changed(args)):
                    return old
                self._state.update(changed)
            self._entries.pop(key, None)
            del old
            # A buffer needs a parameter to be released with.
            buffers = [at for at in self._positions if parameters and at not in self._state]
            weights = {at: args[at] for at in sorted({*parameters, *buffers})}
            owners = [weakref.ref(args[at].untyped_storage(), release) for at in parameters]
            entry = self._entries[key] = _Entry(
                list(weights), picker(list(weights)), Watch([*weights.values()]), self._compile(weights), owners
            )
            return entry
