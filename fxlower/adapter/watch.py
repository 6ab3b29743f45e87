"""Shows that weights have changed, cheaply enough for every call, and without touching anything that torch relies on.

A tensor's version counts every write that goes through it or a view of it. One through `.data`, numpy or a fused
optimizer is not counted, so a few elements of each weight are compared too: a dense write changes some of those.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxlower.adapter.vetting import require_memory
from fxlower.frontend import torch_private
from fxlower.runtime.arrays import array_at
from fxlower.runtime.bulk import picker
from fxlower.runtime.dtypes import Array

MOST_ELEMENTS_COMPARED = 4096
"""The most elements of a tensor that has no version.

All are compared, so a larger one that is no parameter must not be frozen.
"""
_SAMPLES, _CANDIDATES = 16, 256

_serials: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
"""A storage gets a new number whenever it is said to have changed."""
_numbers = itertools.count()
_refreshes = 0


def refresh(*changed: torch.nn.Module | torch.Tensor) -> None:
    """Have the frozen copies of these modules' and tensors' weights made again, or of all weights if none is given.

    That is needed only after a write to a few elements that PyTorch does not count, as through `.data` or numpy.
    """
    global _refreshes
    for each in changed:
        if not isinstance(each, torch.nn.Module | torch.Tensor):
            raise TypeError(f"fxlower.refresh takes modules and tensors, not a {type(each).__name__}")
    tensors = (x for each in changed for x in ([each] if isinstance(each, torch.Tensor) else _tensors_of(each)))
    watched = [x.untyped_storage() for x in tensors if torch_private.is_plain(x)] if changed else list(_serials)
    if any([_serials.pop(each, None) is not None for each in watched]):  # noqa: C419  (each one must go)
        _refreshes += 1


def _tensors_of(model: torch.nn.Module) -> Iterable[torch.Tensor]:
    attributes = (each for module in model.modules() for each in vars(module).values())
    return *model.parameters(), *model.buffers(), *(each for each in attributes if isinstance(each, torch.Tensor))


@functools.cache
def _watch_optimizers() -> None:
    """A fused step leaves the versions alone, and may change just a few rows of an embedding."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if stepped := [x for group in optimizer.param_groups if group.get("fused") for x in group["params"]]:
            refresh(*stepped)

    register_optimizer_step_post_hook(after_step)


class Stamp(NamedTuple):
    """A weight's fingerprint, which stays equal for as long as the weight is not seen to change."""

    serial: int
    address: int
    kind: tuple[Any, ...]
    version: int
    sample: bytes


class Seen:
    """One weight as it is now."""

    def __init__(self, x: torch.Tensor) -> None:
        _watch_optimizers()
        self.counter = None if x.is_inference() else torch_private.version_counter_of(x)
        """Another tensor can take this one's place, on the same memory, with a version that starts anew."""
        self.places = torch_private.address_of(require_memory(x)) + _sample_offsets(x) * x.itemsize
        serial = _serials.setdefault(x.untyped_storage(), next(_numbers))
        sample = _Sample(self.places, x.itemsize).read().tobytes() if x.numel() else b""
        kind, (version,) = (x.dtype, x.shape, x.stride()), torch_private.versions([x])
        self.stamp = Stamp(serial, torch_private.address_of(x), kind, version, sample)

    def is_still(self, now: "Seen") -> bool:
        return self.stamp == now.stamp and self.is_counted_unwritten

    @property
    def is_counted_unwritten(self) -> bool:
        return self.counter is None or torch_private.version_of(self.counter) == self.stamp.version


def _sample_offsets(x: torch.Tensor) -> Array:
    """Where a weight is sampled, in elements.

    The places are spread over it, and most hold no zero, which a factor would leave as it is.
    """
    count = x.numel()
    if count <= (
        MOST_ELEMENTS_COMPARED if x.is_inference() and not isinstance(x, torch.nn.Parameter) else 4 * _SAMPLES
    ):
        return _offsets(x, np.arange(count))
    offsets = _offsets(x, (_spread() * count).astype(np.int64))
    places = torch_private.address_of(x) + offsets * x.itemsize
    bits = _Sample(places, x.itemsize).read()
    always = _SAMPLES // 4
    return np.concatenate([offsets[:always], offsets[always:][np.argsort(bits[always:] << 1 == 0, stable=True)]])[
        :_SAMPLES
    ]


@functools.cache
def _spread() -> Array:
    """Numbers below 1, of which any first few lie far apart, and in no rhythm that a matrix's rows could share."""
    return np.arange(1, _CANDIDATES + 1) * (5**0.5 - 1) / 2 % 1


def _offsets(x: torch.Tensor, elements: Array) -> Array:
    point = np.unravel_index(elements, x.shape) if x.dim() and x.numel() else ()
    return np.zeros_like(elements) + sum(at * stride for at, stride in zip(point, x.stride(), strict=False))


class _Sample:
    """Reads the elements at some addresses, which lie whole elements apart.

    Each read misses the caches. numpy's loop is tight enough for the misses to overlap only on a contiguous array.
    """

    def __init__(self, addresses: Array, itemsize: int) -> None:
        first = int(addresses.min())
        self._places = (addresses - first) // itemsize
        self._memory = array_at(first, np.dtype(f"u{itemsize}"), (int(self._places.max()) + 1,))

    def read(self) -> Array:
        elements: Array = self._memory[self._places]  # `take` would copy memory that is not aligned.
        return elements


class Watch:
    """A test that weights are as they were seen, which makes no Python call for each."""

    def __init__(self, weights: Sequence[torch.Tensor], seen: Sequence[Seen], refreshes: int) -> None:
        """`refreshes` is what `refreshes_so_far` gave before they were seen."""
        self._refreshes, self._addresses = refreshes, [each.stamp.address for each in seen]
        self._are_same_kind = torch_private.same_kind_as(weights)
        self._counters = [each.counter for each in seen if each.counter is not None]
        self._counted = picker([at for at, each in enumerate(seen) if each.counter is not None])
        self._versions = [each.stamp.version for each in self._counted(seen)] * 2
        grids = collections.defaultdict[tuple[int, int], list[Seen]](list)
        for x, each in zip(weights, seen, strict=True):
            if x.numel():
                grids[x.itemsize, each.stamp.address % x.itemsize].append(each)
        self._samples = [_Sample(np.concatenate([s.places for s in own]), size) for (size, _), own in grids.items()]
        self._bits = [b"".join(each.stamp.sample for each in own) for own in grids.values()]

    def still_holds(self, weights: Sequence[torch.Tensor]) -> bool:
        return (
            self._refreshes == _refreshes
            and list(map(torch_private.address_of, weights)) == self._addresses
            and self._are_same_kind(*weights)
            and list(map(torch_private.version_of, self._counted(weights) + self._counters)) == self._versions
            and [each.read().tobytes() for each in self._samples] == self._bits
        )


def refreshes_so_far() -> int:
    return _refreshes
