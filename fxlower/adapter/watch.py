"""Shows that weights have changed, however they were written, and cheaply enough for every call.

Version counters miss writes through `.data`, numpy and fused optimizers. But each of those asks the storage for a
pointer to write through, and that clears its copy-on-write mark. A storage without the mark is hashed.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from fxlower.adapter.vetting import require_memory
from fxlower.frontend import torch_private
from fxlower.frontend.capture.strides import bytes_spanned
from fxlower.host import HOST
from fxlower.runtime.arrays import array_at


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
        self._remember(weights)

    def _remember(self, weights: Sequence[torch.Tensor]) -> None:
        self._seen = _markings, _addresses(weights), torch_private.same_kind_as(weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """Which of the weights have other values than at first."""
        markings, addresses, are_same_kind = self._seen
        is_untouched = all(map(torch_private.is_unwritten, weights)) and markings == _markings
        if is_untouched and _addresses(weights) == addresses and are_same_kind(*weights):
            return []
        changed = [at for at, now in enumerate(_contents(weights)) if now != self._contents[at]]
        if not changed:
            self._remember(weights)
        return changed


def _addresses(weights: Sequence[torch.Tensor]) -> list[int]:
    return list(map(torch_private.address_of, weights))


def _contents(weights: Sequence[torch.Tensor]) -> list[object]:
    mappings = functools.cache(HOST.private_file_mappings)
    with _lock:
        return [(_digest(require_memory(x), mappings), x.dtype, x.shape, x.stride()) for x in weights]


def _digest(x: torch.Tensor, mappings: Callable[[], list[range]]) -> object:
    global _markings
    if not x.numel():
        return None
    storage = x.untyped_storage()
    record = _records.setdefault(storage, _Record())
    if not (record.digest and torch_private.is_unwritten(x)):
        record.digest = b""
        if not _mark(x, storage, record, mappings):
            return _hash(torch_private.address_of(x), bytes_spanned(x))
        record.digest = _hash(torch_private.address_of(x) - int(x.storage_offset()) * x.itemsize, storage.nbytes())
        _markings += 1
    return record.digest, x.storage_offset()


def _hash(address: int, size: int) -> bytes:
    return xxhash.xxh3_128_digest(array_at(address, np.dtype(np.uint8), (size,)).data)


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
