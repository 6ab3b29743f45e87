"""The outer layer of a program file: safetensors, with the program's text as one more tensor.

The safetensors package copies what it reads and aligns to only 8 bytes, so it cannot serve weights in place.
"""

import contextlib
import hashlib
import json
import math
import mmap
import os
import re
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from fxlower.runtime.dtypes import Array, DType

VERSION = 3
MOST_HEADER_BYTES = 16 << 20
MOST_TEXT_BYTES = 32 << 20

_FORMAT, _TEXT, _METADATA = "fxlower", "program", "__metadata__"
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_DTYPES = {each.name: each for each in DType if each is not DType.OPAQUE}


class ProgramFileError(ValueError):
    """A file is not a saved program that this release can load."""


class Contents(NamedTuple):
    text: bytes
    tensors: Mapping[str, Array]
    checksum: str
    """Of the text, and of each tensor's name and type."""
    tensors_checksum: str
    """Of the tensors' elements, as the file states it."""
    version: int = VERSION

    def verify_tensors(self) -> None:
        if _digest(self.tensors, self.version) != self.tensors_checksum:
            raise ProgramFileError("its weights were altered: they do not match their checksum")


def contents_of(text: bytes, tensors: Mapping[str, Array]) -> Contents:
    return Contents(text, tensors, _checksum(text, tensors), _digest(tensors, VERSION))


def write(path: Path, contents: Contents) -> None:
    """Whoever opens `path` meanwhile finds the old file or the new one, whole."""
    tensors = {_TEXT: np.frombuffer(contents.text, np.uint8), **contents.tensors}
    # The format allows no gaps. In this order each tensor starts at a multiple of what divides its own size.
    names = sorted(tensors, key=lambda name: -math.gcd(tensors[name].nbytes, _ALIGNMENT))
    metadata = {"format": _FORMAT, "version": str(contents.version), "checksum": contents.checksum}
    table: dict[str, Any] = {_METADATA: metadata | {"tensors_checksum": contents.tensors_checksum}}
    end = 0
    for name in names:
        array = tensors[name]
        start, end = end, end + array.nbytes
        table[name] = {"dtype": DType.of(array).name, "shape": array.shape, "data_offsets": [start, end]}
    header = json.dumps(table, separators=(",", ":")).encode()
    header += b" " * (-(_LENGTH_BYTES + len(header)) % _ALIGNMENT)
    _require_within_limits(len(header), len(contents.text))

    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
            file.writelines(_bytes_of(tensors[name]) for name in names)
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
    mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    table = parse_json(mapped[_LENGTH_BYTES:][:length].tobytes(), "header")
    metadata = _metadata(table.pop(_METADATA, None))
    tensors = _tensors(table, mapped[_LENGTH_BYTES + length :])
    if _TEXT not in tensors:
        raise ProgramFileError("it is damaged: it has no graph")
    _require_within_limits(length, tensors[_TEXT].nbytes)
    text = tensors.pop(_TEXT).tobytes()
    if _checksum(text, tensors) != metadata.get("checksum"):
        raise ProgramFileError("its graph was altered: it does not match its checksum")
    return Contents(
        text, tensors, metadata["checksum"], str(metadata.get("tensors_checksum")), int(metadata["version"])
    )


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


def _checksum(text: bytes, tensors: Mapping[str, Array]) -> str:
    types = [[name, DType.of(tensors[name]).name, tensors[name].shape] for name in sorted(tensors)]
    return hashlib.sha256(text + json.dumps(types, separators=(",", ":")).encode()).hexdigest()


def _digest(tensors: Mapping[str, Array], version: int) -> str:
    digest = hashlib.sha256() if version < 3 else xxhash.xxh3_128()
    for name in sorted(tensors):
        digest.update(_bytes_of(tensors[name]))
    return digest.hexdigest()


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
