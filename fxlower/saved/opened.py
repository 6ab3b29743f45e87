"""A program's file while it is in use. Its weights are read from it in every call, so it must not change unnoticed."""

import mmap
import os
import threading
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from fxlower.runtime import cache
from fxlower.saved import container
from fxlower.saved.container import ProgramFileError

_SETTLING_NS = 2 * 10**9
"""Some file systems count time this coarsely, so a younger file could be written again and keep its stamp."""
_HEAD_BYTES = 512
"""The file's first bytes, which hold the checksums."""


class _Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int
    links: int


class OpenedFile:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path.absolute(), path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._stamp, self._lock = self._stamp_now(), threading.Lock()
        self.contents = container.read(self._file)
        self._head = mmap.mmap(self._file.fileno(), min(_HEAD_BYTES, self._stamp.size), access=mmap.ACCESS_READ)
        self._first_head = self._head[:]

    def verify_once(self) -> None:
        """Hashes the weights, unless the disk cache remembers that this very file was found whole."""
        key = cache.key("whole", repr(self._stamp), self.contents.tensors_checksum)
        if cache.load(key) is None:
            is_settled = time.time_ns() - max(self._stamp.modified, self._stamp.changed) > _SETTLING_NS
            self.contents.verify_tensors()
            if is_settled:
                cache.store(key, b"")

    def require_unchanged(self) -> None:
        """Raises if the file has been overwritten. That costs one system call, unless the file has been touched."""
        if self._stamp_now() == self._stamp and self._head[:] == self._first_head:
            return
        with self._lock:
            stamp = self._stamp_now()
            # Renaming another file onto this one's name only unlinks this one.
            is_relinked = stamp.links != self._stamp.links and stamp[:4] == self._stamp[:4]
            if not (stamp.size == self._stamp.size and self._head[:] == self._first_head):
                raise self._overwritten()
            if stamp != self._stamp and not is_relinked:
                try:
                    self.contents.verify_tensors()
                except ProgramFileError as error:
                    raise self._overwritten() from error
            self._stamp = stamp

    def _overwritten(self) -> ProgramFileError:
        return ProgramFileError(
            f"{self.path} was overwritten while in use: load it again, and next time rename the new file onto it"
        )

    def _stamp_now(self) -> _Stamp:
        now = os.fstat(self._file.fileno())
        return _Stamp(now.st_dev, now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns, now.st_nlink)
