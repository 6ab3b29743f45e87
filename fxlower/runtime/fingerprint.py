"""Shows that weights have changed, cheaply enough for every call."""

from collections.abc import Sequence

import numpy as np
import torch

from fxlower.executors.numpy import array_at
from fxlower.frontend import torch_private
from fxlower.ir import Array, Concrete

_SAMPLES = 8
"""Elements read from each weight, since `p.data.add_` and writes through numpy bump no version."""


class Fingerprint:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._headers = _headers(weights)
        # One gather reads all the samples, from a view that spans the weights' addresses.
        self._places = [_sampled_bytes(weight) for weight in weights]
        places = np.concatenate([np.empty(0, np.int64), *self._places])
        lowest = int(places.min()) if places.size else 0
        self._offsets = places - lowest
        self._memory = array_at(lowest, Concrete(np.dtype(np.uint8), (int(self._offsets.max(initial=-1)) + 1,)))
        self._samples = self._sample()

    def _sample(self) -> bytes:
        return bytes(self._memory.take(self._offsets))

    def matches(self, weights: Sequence[torch.Tensor]) -> bool:
        # In this order: the samples may be read only while the weights are where they were.
        return _headers(weights) == self._headers and self._sample() == self._samples

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """Which of the weights differ."""
        before, now = self._by_weight(), Fingerprint(weights)._by_weight()
        return [number for number, (old, new) in enumerate(zip(before, now, strict=True)) if old != new]

    def _by_weight(self) -> list[tuple[object, ...]]:
        ends = np.cumsum([places.size for places in self._places])
        samples = [self._samples[end - places.size : end] for places, end in zip(self._places, ends, strict=True)]
        return list(zip(*self._headers, samples, strict=True))


def _headers(weights: Sequence[torch.Tensor]) -> tuple[Sequence[object], ...]:
    addresses, strides = list(map(torch.Tensor.data_ptr, weights)), list(map(torch.Tensor.stride, weights))
    return addresses, strides, torch_private.versions(weights)


def _sampled_bytes(weight: torch.Tensor) -> Array:
    if not weight.numel():
        return np.empty(0, np.int64)
    # Spread by the golden ratio, so that the samples do not line up in one row or column.
    elements = (np.arange(_SAMPLES) * 0.6180339887 % 1 * weight.numel()).astype(np.int64)
    coordinates = np.unravel_index(elements, weight.shape or (1,))
    offsets = sum((index * stride for index, stride in zip(coordinates, weight.stride(), strict=False)), elements * 0)
    return (weight.data_ptr() + weight.itemsize * offsets[:, None] + np.arange(weight.itemsize)).reshape(-1)
