"""Keeps a loaded program's packed weights in a file of the cache, which every function and process maps."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from fxlower.host import HOST
from fxlower.programs.blueprint import Blueprint
from fxlower.runtime import cache
from fxlower.runtime.artifact import Derivation
from fxlower.runtime.dtypes import Array
from fxlower.runtime.preparation import Preparer, Weights
from fxlower.saved import container
from fxlower.saved.container import Contents, ProgramFileError
from fxlower.saved.opened import OpenedFile

LIMIT_BYTES = 32 << 30
FOLDER = "weights"
_FEWEST_BYTES = 1 << 20
"""With fewer bytes of weights in all, packing is quicker than opening a file."""

_Key = tuple[str, ...]
"""A recipe, and the names of the tensors that it reads."""
_log = logging.getLogger(__name__)


class PackedWeights:
    def __init__(self, contents: Contents, blueprints: Sequence[Blueprint], threads: int, *, may_store: bool) -> None:
        """Unless the file's weights are known to be whole, what is made of them must not be stored."""
        self._contents, self._work = contents, dict[_Key, tuple[Preparer, Derivation]]()
        for each in blueprints:
            if preparation := each.artifact.preparation:
                preparer = Preparer(preparation, self._sources(each), threads)
                copies = (one for one in preparation.derivations if preparation.recipes[one.recipe].steps)
                self._work |= {_key(each, one): (preparer, one) for one in copies}
        self._names = {
            key: [f"{number}.{at}" for at in range(len(derivation.types))]
            for number, (key, (_, derivation)) in enumerate(self._work.items())
        }
        self._arrays = self._from_cache(may_store) or dict(self._computed())
        del self._work

    def of(self, blueprint: Blueprint) -> Weights:
        def find(derivation: Derivation) -> list[Array]:
            return [self._arrays[name] for name in self._names.get(_key(blueprint, derivation), ())]

        return _Found(self._sources(blueprint), find)

    def _sources(self, blueprint: Blueprint) -> dict[int, Array]:
        return {at: self._contents.tensors[name] for at, name in blueprint.weights.items()}

    def _computed(self) -> Iterator[tuple[str, Array]]:
        for key, (preparer, derivation) in self._work.items():
            yield from zip(self._names[key], preparer(derivation), strict=True)
            self._contents.release()

    def _from_cache(self, may_store: bool) -> Mapping[str, Array] | None:
        types = {
            name: each
            for key, (_, derivation) in self._work.items()
            for name, each in zip(self._names[key], derivation.types, strict=True)
        }
        size, folder = (
            sum(math.prod(shape) * dtype.itemsize for dtype, shape in types.values()),
            cache.directory(FOLDER),
        )
        if folder is None or not _FEWEST_BYTES <= size <= LIMIT_BYTES:
            return None
        path = folder / cache.key(self._contents.checksum, self._contents.tensors_checksum, repr(list(self._work)))
        if (found := _mapped(path)) is not None or not may_store:
            return found
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            trim(LIMIT_BYTES - size)
            path.unlink(missing_ok=True)
            container.write(path, container.Draft(b"", types, self._computed()), mode=0o600)
        except OSError as error:
            _log.warning("fxlower keeps packed weights in this process alone, since it cannot cache them: %s", error)
        return _mapped(path)


class _Found(Weights):
    def __init__(self, sources: Mapping[int, Array], find: Callable[[Derivation], list[Array]]) -> None:
        super().__init__(sources)
        self._find = find

    def derived(self, derivation: Derivation, compute: Callable[[], list[Array]]) -> list[Array]:
        return self._find(derivation) or compute()


def _key(blueprint: Blueprint, derivation: Derivation) -> _Key:
    return derivation.recipe, *(blueprint.weights[at] for at in derivation.inputs)


def _mapped(path: Path) -> Mapping[str, Array] | None:
    """The entry's arrays, or None if it is missing or damaged, or if another user could have written it."""
    with contextlib.suppress(OSError, ProgramFileError):
        if HOST.is_private(path, path.stat()):
            (file := OpenedFile(path)).verify_once()
            return file.contents.tensors
    return None


def size() -> int:
    """The bytes of packed weights in the cache."""
    return sum(status.st_size for _, status in cache.entries(FOLDER, "*"))


def trim(limit: int) -> None:
    """Drops the entries that were read longest ago, until the rest fit. A process that maps one keeps it."""
    cache.drop_beyond(limit, sorted(cache.entries(FOLDER, "*"), key=lambda entry: -entry[1].st_atime_ns))
