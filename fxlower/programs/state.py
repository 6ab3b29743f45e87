"""The state of a session, such as a KV cache."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fxlower.host import HOST
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.dtypes import Array, DType

_ALIGNMENT = 64


class StatePiece(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    initial: Any
    """An array, None for zeros, or a tensor if the dtype is opaque."""
    rows: tuple[int, ...] = ()
    """For a cache, the stride of its rows and their number. The last piece counts those that may not be zeros."""
    is_generator: bool = False
    """It holds the seed and the counter of the program's random ops."""

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype is DType.OPAQUE else math.prod(self.shape) * self.dtype.itemsize


def fresh_state(pieces: Sequence[StatePiece], arrays: Arrays) -> list[Any]:
    """Tensors with the pieces' initial values. A generator gets a seed from the operating system."""
    state = _filled(pieces, [each.initial for each in pieces], arrays, lambda piece, array: array)
    seed_generator(pieces, state, arrays, None)
    return state


def seed_generator(pieces: Sequence[StatePiece], state: Sequence[Any], arrays: Arrays, seed: int | None) -> None:
    """Restarts the state's generator, if it has one. None stands for a seed from the operating system."""
    for piece, x in zip(pieces, state, strict=True):
        if piece.is_generator:
            key = int.from_bytes(os.urandom(8)) if seed is None else seed % (1 << 64)
            arrays.to_numpy(x).view(np.uint64)[:] = key, 0


def written_parts(pieces: Sequence[StatePiece], state: Sequence[Any], arrays: Arrays) -> list[Any]:
    """Views that hold all of a state's elements which may differ from zero."""
    return [
        x if piece.dtype is DType.OPAQUE else _first_rows(piece, arrays.to_numpy(x), state)
        for piece, x in zip(pieces, state, strict=True)
    ]


def state_from(pieces: Sequence[StatePiece], parts: Sequence[Any], arrays: Arrays) -> list[Any]:
    """A copy of the state whose `written_parts` these are."""
    return _filled(pieces, parts, arrays, lambda piece, array: _first_rows(piece, array, parts))


def _first_rows(piece: StatePiece, array: Array, state: Sequence[Any]) -> Array:
    if not piece.rows or array.size % math.prod(piece.rows):
        return array
    stride, capacity = piece.rows
    return array.reshape(-1, capacity, stride)[:, : int(state[-1])]


def _filled(
    pieces: Sequence[StatePiece], values: Sequence[Any], arrays: Arrays, part: Callable[[StatePiece, Array], Array]
) -> list[Any]:
    """Zeros, which take no memory until they are written, with each value in a `part` of its piece."""
    *starts, end = itertools.accumulate((each.nbytes + -each.nbytes % _ALIGNMENT for each in pieces), initial=0)
    pages = HOST.new_pages(end + 1) if pieces else None

    def tensor(piece: StatePiece, value: Any, start: int) -> Any:
        if piece.dtype is DType.OPAQUE:
            return copy.deepcopy(value)
        array = np.ndarray(piece.shape, piece.dtype.numpy, pages, start)
        if value is not None:
            part(piece, array)[...] = value
        return arrays.lasting(array)

    return list(map(tensor, pieces, values, starts))
