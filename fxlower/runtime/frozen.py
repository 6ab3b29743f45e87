"""`freeze=True`: a compiled function for each set of weights, with the weights folded into it.

One graph serves every instance of a model's class, so these are found by the parameters of each call.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxlower.runtime.boundary import Function
from fxlower.runtime.fingerprint import Fingerprint

_Key = tuple[int, ...]


class _Entry(NamedTuple):
    positions: list[int]
    fingerprint: Fingerprint
    function: Function
    watchers: list[weakref.ref[torch.Tensor]]

    def is_current(self, args: Sequence[Any]) -> bool:
        return self.fingerprint.matches([args[at] for at in self.positions])


class FrozenFunctions:
    def __init__(self, positions: Sequence[int], compile: Callable[[Mapping[int, torch.Tensor]], Function]) -> None:
        """`positions` are the weights' among the arguments. `compile` must copy what it keeps of them."""
        self._positions, self._compile = positions, compile
        self._parameters: list[int] | None = None
        self._state: set[int] = set()
        """Buffers that have been seen to change. They are not frozen again, or each call might compile."""
        self._entries: dict[_Key, _Entry] = {}
        self._lock = threading.Lock()
        _watched_by_optimizers().add(self)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        if self._parameters is None:
            self._parameters = [at for at in self._positions if isinstance(args[at], torch.nn.Parameter)]
        key = tuple([id(args[at]) for at in self._parameters])
        entry = self._entries.get(key)
        if entry is None or not entry.is_current(args):
            del entry  # The stale copies go before new ones are made.
            entry = self._freeze(key, self._parameters, args)
        return entry.function(args)

    def forget(self, parameter_ids: set[int]) -> None:
        for key in list(self._entries):
            if not parameter_ids.isdisjoint(key):
                self._entries.pop(key, None)

    def _freeze(self, key: _Key, parameters: list[int], args: Sequence[Any]) -> _Entry:
        this = weakref.ref(self)

        def release(_: object) -> None:
            if (functions := this()) is not None:
                functions._entries.pop(key, None)

        with self._lock:
            if (old := self._entries.get(key)) and old.is_current(args):
                return old
            if old:
                changed = old.fingerprint.changed([args[at] for at in old.positions])
                self._state.update(old.positions[number] for number in changed)
            self._entries.pop(key, None)
            del old
            # A buffer needs a parameter to be released with, and a version counter to show a write to one row.
            buffers = [
                at for at in self._positions if parameters and not (at in self._state or args[at].is_inference())
            ]
            weights = {at: args[at] for at in sorted({*parameters, *buffers})}
            watchers = [weakref.ref(args[at], release) for at in parameters]
            entry = _Entry(list(weights), Fingerprint(list(weights.values())), self._compile(weights), watchers)
            self._entries[key] = entry
            return entry


@functools.cache
def _watched_by_optimizers() -> weakref.WeakSet[FrozenFunctions]:
    """A fused step bumps no version, and may change only a few rows of an embedding."""
    watched = weakref.WeakSet[FrozenFunctions]()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for functions in list(watched):
            functions.forget(stepped)

    register_optimizer_step_post_hook(after_step)
    return watched
