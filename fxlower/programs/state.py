"""The state of a session, such as a KV cache."""

import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fxlower.host import HOST
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.dtypes import DType

_ALIGNMENT = 64


class StatePiece(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    initial: Any
    """An array, None for zeros, or a tensor if the dtype is opaque."""

    @property
    def nbytes(self) -> int:
        return 0 if self.dtype is DType.OPAQUE else math.prod(self.shape) * self.dtype.itemsize


def fresh_state(pieces: Sequence[StatePiece], arrays: Arrays) -> list[Any]:
    """Tensors with the pieces' initial values. Zeros take no memory until they are written."""
    *starts, end = itertools.accumulate((each.nbytes + -each.nbytes % _ALIGNMENT for each in pieces), initial=0)
    pages = HOST.new_pages(end + 1) if pieces else None

    def fresh(piece: StatePiece, start: int) -> Any:
        if piece.dtype is DType.OPAQUE:
            return copy.deepcopy(piece.initial)
        array = np.ndarray(piece.shape, piece.dtype.numpy, pages, start)
        if piece.initial is not None:
            array[...] = piece.initial
        return arrays.lasting(array)

    return list(map(fresh, pieces, starts))
