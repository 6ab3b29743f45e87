"""`freeze=True`: a compiled function for each set of weights, with the weights folded into it.

One graph serves every instance of a model's class, so these are found by the weights of each call.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fxlower.executors.numpy import array_at
from fxlower.frontend import torch_private
from fxlower.ir import Array, Concrete
from fxlower.runtime.boundary import Function

_SAMPLES = 8
"""Elements read from each weight in each call, since `p.data.add_` and fused optimizers bump no version."""


class _Fingerprint:
    """What shows that weights have changed, cheaply enough for every call."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._addresses = [weight.data_ptr() for weight in weights]
        self._versions = torch_private.versions(weights)
        # One gather reads all the samples, from a view that spans the weights' addresses.
        places = np.concatenate([_sampled_bytes(weight) for weight in weights])
        lowest = int(places.min(initial=np.iinfo(np.int64).max))
        self._offsets = places - lowest
        self._memory = array_at(lowest, Concrete(np.dtype(np.uint8), (int(self._offsets.max(initial=-1)) + 1,)))
        self._samples = self._sample()

    def _sample(self) -> bytes:
        return bytes(self._memory.take(self._offsets))

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        is_in_place = [weight.data_ptr() for weight in weights] == self._addresses
        return is_in_place and torch_private.versions(weights) == self._versions and self._sample() == self._samples


def _sampled_bytes(weight: torch.Tensor) -> Array:
    if not weight.numel():
        return np.empty(0, np.int64)
    # Spread by the golden ratio, so that the samples do not line up in one row or column.
    elements = (np.arange(_SAMPLES) * 0.6180339887 % 1 * weight.numel()).astype(np.int64)
    coordinates = np.unravel_index(elements, weight.shape or (1,))
    offsets = sum((index * stride for index, stride in zip(coordinates, weight.stride(), strict=False)), elements * 0)
    return (weight.data_ptr() + weight.itemsize * offsets[:, None] + np.arange(weight.itemsize)).reshape(-1)


class _Entry(NamedTuple):
    fingerprint: _Fingerprint
    function: Function
    watchers: list[weakref.ref[torch.Tensor]]


class FrozenFunctions:
    def __init__(self, positions: Sequence[int], compile: Callable[[Mapping[int, torch.Tensor]], Function]) -> None:
        """`positions` are the weights' among the arguments. `compile` must copy what it keeps of them."""
        self._positions, self._compile = positions, compile
        self._entries: dict[tuple[int, ...], _Entry] = {}
        self._lock = threading.Lock()

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        weights = [args[at] for at in self._positions]
        key = tuple(map(id, weights))
        entry = self._entries.get(key)
        if entry is None or not entry.fingerprint.matches(weights):
            del entry  # The stale copies go before new ones are made.
            entry = self._freeze(key, weights)
        return entry.function(args)

    def _freeze(self, key: tuple[int, ...], weights: list[torch.Tensor]) -> _Entry:
        this = weakref.ref(self)

        def release(_: object) -> None:
            if (functions := this()) is not None:
                functions._entries.pop(key, None)

        with self._lock:
            if key not in self._entries or not self._entries[key].fingerprint.matches(weights):
                self._entries.pop(key, None)
                fingerprint = _Fingerprint(weights)
                function = self._compile(dict(zip(self._positions, weights, strict=True)))
                self._entries[key] = _Entry(fingerprint, function, [weakref.ref(each, release) for each in weights])
            return self._entries[key]
