"""The outer layer of a program file: safetensors, with the program's text as one more tensor.

The safetensors package copies what it reads and aligns to only 8 bytes, so it cannot serve weights in place.
"""

import contextlib
import hashlib
import itertools
import json
import math
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from fxlower.host import HOST
from fxlower.runtime.dtypes import Array, DType

VERSION = 3
ATTACHMENT = "attachment/"
"""How the names start of the tensors that hold a user's own bytes."""
MOST_HEADER_BYTES = 16 << 20
MOST_TEXT_BYTES = 32 << 20

_FORMAT, _TEXT, _METADATA = "fxlower", "program", "__metadata__"
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_DTYPES = {each.name: each for each in DType if each is not DType.OPAQUE}


class ProgramFileError(ValueError):
    """A file is not a saved program that this release can load."""


ArrayType = tuple[DType, tuple[int, ...]]


class Draft(NamedTuple):
    """What is to be written. Its tensors come one at a time, so they need not all be in memory."""

    text: bytes
    types: Mapping[str, ArrayType]
    tensors: Iterable[tuple[str, Array]]
    """The tensors, in any order."""
    tensors_checksum: str | None = None
    """Given for a copy of a file, so that damage to the original stays visible."""
    version: int = VERSION

    @staticmethod
    def of(text: bytes, tensors: Mapping[str, Array]) -> "Draft":
        return Draft(text, types_of(tensors), tensors.items())

    def with_tensors(self, more: Mapping[str, Array]) -> "Draft":
        """The same contents with these tensors, which replace any of the same names."""
        kept = (each for each in self.tensors if each[0] not in more)
        return Draft(self.text, {**self.types, **types_of(more)}, itertools.chain(kept, more.items()))


class Contents(NamedTuple):
    text: bytes
    tensors: Mapping[str, Array]
    checksum: str
    """The checksum of the text, and of each tensor's name and type."""
    tensors_checksum: str
    """The checksum of the tensors' elements, as the file states it."""
    version: int
    mapping: mmap.mmap

    def verify_tensors(self) -> None:
        pieces = map(_bytes_of, (array for _, array in self._one_by_one()))
        digest = _combined(map(xxhash.xxh3_128_digest, pieces)) if self.version >= 3 else _sha256(pieces)
        if digest != self.tensors_checksum:
            raise ProgramFileError("its weights were altered: they do not match their checksum")

    def draft(self) -> Draft:
        return Draft(self.text, types_of(self.tensors), self._one_by_one(), self.tensors_checksum, self.version)

    def release(self) -> None:
        """What has been read of the file stops counting as this process's memory."""
        HOST.release_pages(self.mapping)

    def _one_by_one(self) -> Iterator[tuple[str, Array]]:
        for name in sorted(self.tensors):
            yield name, self.tensors[name]
            self.release()


def types_of(tensors: Mapping[str, Array]) -> dict[str, ArrayType]:
    return {name: (DType.of(array), array.shape) for name, array in tensors.items()}


def write(path: Path, draft: Draft, mode: int = 0o666) -> None:
    """Whoever opens `path` meanwhile finds the old file or the new one, whole. A new file gets the `mode`."""
    types = {_TEXT: (DType.U8, (len(draft.text),)), **draft.types}
    lengths = {name: math.prod(shape) * dtype.itemsize for name, (dtype, shape) in types.items()}
    # The format allows no gaps. In this order each tensor starts at a multiple of what divides its own size.
    names = sorted(types, key=lambda name: -math.gcd(lengths[name], _ALIGNMENT))
    starts = dict(zip(names, itertools.accumulate(map(lengths.__getitem__, names), initial=0), strict=False))
    table = {
        name: {"dtype": types[name][0].name, "shape": types[name][1], "data_offsets": [start, start + lengths[name]]}
        for name, start in starts.items()
    }

    def header(digests: Iterable[bytes]) -> bytes:
        metadata = {"format": _FORMAT, "version": str(draft.version), "checksum": _checksum(draft.text, draft.types)}
        metadata["tensors_checksum"] = draft.tensors_checksum or _combined(digests)
        text = json.dumps({_METADATA: metadata, **table}, separators=(",", ":")).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
        _require_within_limits(len(text), len(draft.text))
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text

    first, digests = len(header(())), dict[str, bytes]()
    with _replacing(path, mode) as file:
        for name, array in itertools.chain([(_TEXT, np.frombuffer(draft.text, np.uint8))], draft.tensors):
            assert (DType.of(array), array.shape) == types[name]
            file.seek(first + starts[name])
            file.write(content := _bytes_of(array))
            digests[name] = xxhash.xxh3_128_digest(content)
            del array, content  # Before the next is made.
        file.seek(0)
        file.write(header(digests[name] for name in sorted(draft.types)))


@contextlib.contextmanager
def _replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(file: BinaryIO) -> Contents:
    """The tensors are read-only views of the mapped file."""
    file.seek(0)
    size, start = os.fstat(file.fileno()).st_size, file.read(_LENGTH_BYTES + 1)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not start.endswith(b"{") or length > MOST_HEADER_BYTES:
        raise ProgramFileError("it is not a saved program: it does not start as one")
    if size < _LENGTH_BYTES + length:
        raise ProgramFileError(f"it is truncated: it ends after {size} bytes, within its header")
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapped = np.frombuffer(mapping, np.uint8)
    table = parse_json(mapped[_LENGTH_BYTES:][:length].tobytes(), "header")
    metadata = _metadata(table.pop(_METADATA, None))
    tensors = _tensors(table, mapped[_LENGTH_BYTES + length :])
    if _TEXT not in tensors:
        raise ProgramFileError("it is damaged: it has no graph")
    _require_within_limits(length, tensors[_TEXT].nbytes)
    text = tensors.pop(_TEXT).tobytes()
    if _checksum(text, types_of(tensors)) != metadata.get("checksum"):
        raise ProgramFileError("its graph was altered: it does not match its checksum")
    checksums = metadata["checksum"], str(metadata.get("tensors_checksum"))
    return Contents(text, tensors, *checksums, int(metadata["version"]), mapping)


def parse_json(text: bytes, part: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProgramFileError(f"it is damaged: its {part} is not JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ProgramFileError(f"it is damaged: its {part} is not a JSON object")
    return parsed


def _metadata(metadata: Any) -> dict[str, Any]:
    if not isinstance(metadata, dict) or metadata.get("format") != _FORMAT:
        raise ProgramFileError("it is not a saved program, but a safetensors file of another kind")
    version = str(metadata.get("version"))
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise ProgramFileError("it is damaged: it states no format version")
    if int(version) > VERSION:
        raise ProgramFileError(
            f"it has format version {version}, and this release reads up to {VERSION}: upgrade fxlower"
        )
    return metadata


def _tensors(table: Mapping[str, Any], data: Array) -> dict[str, Array]:
    tensors, end = {}, 0
    for start, stop, name, dtype, shape in sorted(_entry(*each) for each in table.items()):
        if start != end or start % dtype.itemsize or stop - start != math.prod(shape) * dtype.itemsize:
            raise ProgramFileError(f"it is damaged: the tensor {name!r:.80} is not where its header says")
        if (end := stop) > len(data):
            raise ProgramFileError(f"it is truncated: the tensor {name!r:.80} lacks {stop - len(data)} bytes")
        tensors[name] = data[start:stop].view(dtype.numpy).reshape(shape)
    if end != len(data):
        raise ProgramFileError(f"it is damaged: {len(data) - end} bytes follow its last tensor")
    return tensors


def _entry(name: str, entry: Any) -> tuple[int, int, str, DType, list[int]]:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(stop)]} if dtype in _DTYPES:
            is_shape = len(shape) <= 64 and all(type(each) is int and each >= 0 for each in shape)
            if is_shape and math.prod(filter(None, shape)) < 1 << 56:  # numpy's limits, even on an empty array.
                return start, stop, name, _DTYPES[dtype], shape
    raise ProgramFileError(f"it is damaged: its header does not describe the tensor {name!r:.80}")


def _require_within_limits(header_bytes: int, text_bytes: int) -> None:
    for part, size, limit in (("header", header_bytes, MOST_HEADER_BYTES), ("graph", text_bytes, MOST_TEXT_BYTES)):
        if size > limit:
            raise ProgramFileError(f"its {part} has {size} bytes, and the limit is {limit}")


def _checksum(text: bytes, types: Mapping[str, ArrayType]) -> str:
    listed = [[name, types[name][0].name, types[name][1]] for name in sorted(types)]
    return _sha256([text, json.dumps(listed, separators=(",", ":")).encode()])


def _sha256(pieces: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for each in pieces:
        digest.update(each)
    return digest.hexdigest()


def _combined(digests: Iterable[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
