"""Shows that weights have changed, however they were written, and cheaply enough for every call.

Version counters miss writes through `.data`, numpy and fused optimizers. But each of those asks the storage for a
pointer to write through, and that clears its copy-on-write mark. A storage without the mark is hashed.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from fxlower.adapter.vetting import require_memory
from fxlower.frontend import torch_private
from fxlower.frontend.capture.strides import bytes_spanned
from fxlower.host import HOST
from fxlower.runtime.arrays import array_at
from fxlower.runtime.bulk import picker

_MOST_BYTES_ALWAYS_HASHED = 1 << 16


class _Content(NamedTuple):
    digest: bytes
    storage_offset: int | None
    """None if the digest is of the tensor's own bytes, since its storage has no mark."""
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


@dataclass
class _Record:
    digest: bytes = b""
    """Of the storage's bytes when it was last marked."""
    is_foreign: bool = False
    former_memory: torch.UntypedStorage | None = None
    """Another thread may still be reading it."""


_records: weakref.WeakKeyDictionary[torch.UntypedStorage, _Record] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_markings = 0
"""Several watches can share a storage. One that renews the mark must not hide the write from the others."""


class Watch:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._contents = _contents(weights)
        self._seen = _Seen(weights, self._contents)

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """Which of the weights have other values than at first."""
        if self._seen.still_holds(weights):
            return []
        changed = [at for at, now in enumerate(_contents(weights)) if now != self._contents[at]]
        if not changed:
            self._seen = _Seen(weights, self._contents)
        return changed


class _Seen:
    """Weights whose contents are known, and a test of them that makes no Python call for each."""

    def __init__(self, weights: Sequence[torch.Tensor], contents: Sequence[_Content]) -> None:
        self._markings, self._addresses = _markings, _addresses(weights)
        self._are_same_kind = torch_private.same_kind_as(weights)
        # A large one is worth the slow way, which tries again to mark it.
        hashed = {
            at: each.digest
            for at, each in enumerate(contents)
            if each.storage_offset is None and bytes_spanned(weights[at]) <= _MOST_BYTES_ALWAYS_HASHED
        }
        self._marked = picker([at for at in range(len(weights)) if at not in hashed])
        self._memory = [_memory(self._addresses[at], bytes_spanned(weights[at])) for at in hashed]
        self._digests = list(hashed.values())

    def still_holds(self, weights: Sequence[torch.Tensor]) -> bool:
        return (
            all(map(torch_private.is_unwritten, self._marked(weights)))
            and self._markings == _markings
            and _addresses(weights) == self._addresses
            and self._are_same_kind(*weights)
            and list(map(xxhash.xxh3_128_digest, self._memory)) == self._digests
        )


def _addresses(weights: Sequence[torch.Tensor]) -> list[int]:
    return list(map(torch_private.address_of, weights))


def _contents(weights: Sequence[torch.Tensor]) -> list[_Content]:
    mappings = functools.cache(HOST.private_file_mappings)
    with _lock:
        return [_Content(*_digest(require_memory(x), mappings), x.dtype, x.shape, x.stride()) for x in weights]


def _digest(x: torch.Tensor, mappings: Callable[[], list[range]]) -> tuple[bytes, int | None]:
    global _markings
    storage = x.untyped_storage()
    record = _records.setdefault(storage, _Record())
    if not (record.digest and torch_private.is_unwritten(x)):
        record.digest = b""
        if not (x.numel() and _mark(x, storage, record, mappings)):
            return xxhash.xxh3_128_digest(_memory(torch_private.address_of(x), bytes_spanned(x))), None
        start = torch_private.address_of(x) - int(x.storage_offset()) * x.itemsize
        record.digest = xxhash.xxh3_128_digest(_memory(start, storage.nbytes()))
        _markings += 1
    return record.digest, int(x.storage_offset())


def _memory(address: int, size: int) -> memoryview:
    return array_at(address, np.dtype(np.uint8), (size,)).data


def _mark(x: torch.Tensor, storage: torch.UntypedStorage, record: _Record, mappings: Callable[[], list[range]]) -> bool:
    """Only torch's own memory takes the mark, and it is no use while an array, which forbids resizing, points there."""
    if record.is_foreign or storage.is_shared() or not (storage.resizable() or torch_private.has_one_tensor(storage)):
        return False
    if not storage.resizable() and any(torch_private.address_of(x) in each for each in mappings()):
        # As safetensors loads a weight. Nobody else has that address, so it can move to torch's own memory.
        record.former_memory = storage.clone()
        torch_private.exchange_memory(storage, record.former_memory)
    record.is_foreign = not torch_private.watch_for_writes(storage)
    return not record.is_foreign
