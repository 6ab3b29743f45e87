"""The disk cache of compiled kernels and programs. It holds code and literals, never a weight.

An entry is one file, named by its key. It starts with a digest of the key and the code, so an entry that is cut short,
damaged or moved from another name is a miss. The cache is an optimisation: a disk that refuses it costs only time.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TypeVar

import platformdirs

from fxlower.host import HOST

T = TypeVar("T")

LIMIT_BYTES = 256 * 2**20
_TRIMS_PER_FILL = 64
_SUFFIX = ".kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size

_log = logging.getLogger(__name__)
_refused: set[Path] = set()


def directory(kind: str = "kernels") -> Path | None:
    """The cache's folder. None for a user who has no home directory, unless the variable names another."""
    if chosen := os.environ.get("FXLOWER_CACHE_DIR"):
        return Path(chosen) / kind
    has_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~") != "~"
    return platformdirs.user_cache_path("fxlower") / kind if has_home else None


def key(*parts: str) -> str:
    """A cache entry's name, which covers fxlower's own source too."""
    return hashlib.sha256(repr((_source_digest(), *parts)).encode()).hexdigest()


def size() -> int:
    """Bytes held."""
    return sum(status.st_size for _, status in entries())


def clear() -> None:
    for path, _ in entries():
        path.unlink(missing_ok=True)


def load(key: str) -> bytes | None:
    if (folder := directory()) is None:
        return None
    path = folder / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if not HOST.is_private(path, os.fstat(file.fileno())):  # Code that another could have written must not run.
                _say_refused(folder, "another user could have written its files")
                return None
            entry = file.read()
    except PermissionError:
        _say_refused(folder, "this user may not read it")
        return None
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(key, code):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # `trim` drops the entries that were used longest ago.
    return code


def store(key: str, code: bytes) -> None:
    folder, digest = directory(), _digest(key, code)
    if folder is None:
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The draft has an entry's suffix so that, if this process dies now, `trim` removes it in time.
        descriptor, draft = tempfile.mkstemp(prefix="draft-", suffix=_SUFFIX, dir=folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(digest + code)
            os.replace(draft, folder / (key + _SUFFIX))
        finally:
            Path(draft).unlink(missing_ok=True)
    except PermissionError:
        _say_refused(folder, "this user may not write to it")
    except OSError as error:
        _log.info("compiled code was not cached: %s", error)
    # Listing a full cache takes longer than compiling. The digest draws lots for it, so processes share no count.
    if int.from_bytes(digest) % LIMIT_BYTES < len(code) * _TRIMS_PER_FILL:
        trim()


def remembered(key: str, make: Callable[[], T], may_keep: Callable[[T], bool]) -> T:
    """An object from the cache, or else a new one. Only this user can have written it, as with the machine code."""
    if entry := load(key):
        known: T = pickle.loads(entry)
        return known
    if may_keep(made := make()):
        store(key, pickle.dumps(made))
    return made


def trim() -> None:
    """Drop the least recently used entries until the rest fit the limit."""
    drop_beyond(LIMIT_BYTES, sorted(entries(), key=lambda entry: -entry[1].st_mtime_ns))


def drop_beyond(limit: int, ranked: Iterable[tuple[Path, os.stat_result]]) -> None:
    """Keeps the first entries, up to so many bytes."""
    held = 0
    for path, status in ranked:
        held += status.st_size
        if held > limit:
            with contextlib.suppress(OSError):
                path.unlink()


def _say_refused(folder: Path, reason: str) -> None:
    if folder not in _refused:
        _refused.add(folder)
        _log.warning(
            "fxlower compiles again instead of using its cache in %s: %s. "
            "Set FXLOWER_CACHE_DIR to a folder that only this user can write to.",
            folder,
            reason,
        )


def entries(kind: str = "kernels", pattern: str = "*" + _SUFFIX) -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(OSError):
        for path in folder.glob(pattern) if (folder := directory(kind)) else ():
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming.
                found.append((path, path.stat()))
    return found


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for source in _modules_in(resources.files("fxlower")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def _modules_in(folder: Traversable) -> Iterator[Traversable]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _modules_in(entry)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry
