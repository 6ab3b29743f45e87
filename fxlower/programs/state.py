"""The state of a session, such as a KV cache."""

from __future__ import annotations

import copy
import itertools
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fxlower.host import HOST
from fxlower.runtime import formulas
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.dtypes import Array, DType
from fxlower.runtime.formulas import Formula

_ALIGNMENT = 64


class Filled(NamedTuple):
    """How to tell which rows of a cache may not be zeros."""

    stride: Formula
    capacity: Formula
    counter: str
    """The piece that holds their number."""


class StatePiece(NamedTuple):
    dtype: DType
    shape: tuple[Formula, ...]
    initial: Any
    """An array, None for zeros, or a tensor if the dtype is opaque."""
    filled: Filled | None = None
    is_generator: bool = False
    """Whether this piece holds the seed and the counter of the program's random ops."""


class State:
    """A tensor for each piece. Zeros take no memory until they are written."""

    def __init__(
        self,
        pieces: Mapping[str, StatePiece],
        sizes: Mapping[str, int],
        arrays: Arrays,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        """The pieces that are not `given` start with their initial values."""
        self.pieces, self.sizes, self._arrays, self.tensors = pieces, sizes, arrays, dict(given or {})
        new = {name: each for name, each in pieces.items() if name not in self.tensors}
        self.tensors |= {name: copy.deepcopy(new.pop(name).initial) for name in list(new) if self._is_opaque(name)}
        shapes = [formulas.evaluator(each.shape)(sizes) for each in new.values()]
        lengths = [math.prod(shape) * each.dtype.itemsize for shape, each in zip(shapes, new.values(), strict=True)]
        *starts, end = itertools.accumulate((each + -each % _ALIGNMENT for each in lengths), initial=0)
        try:
            pages = HOST.new_pages(end + 1) if new else None
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot reserve {end} bytes for a session's state") from error
        for (name, piece), shape, start in zip(new.items(), shapes, starts, strict=True):
            array = np.ndarray(shape, piece.dtype.numpy, pages, start)
            if piece.initial is not None:
                array[...] = piece.initial
            self.tensors[name] = arrays.lasting(array)
        self.seed(None)

    def seed(self, seed: int | None) -> None:
        """Restarts the generator, if there is one. None stands for a seed from the operating system."""
        for name in (name for name, each in self.pieces.items() if each.is_generator):
            key = int.from_bytes(os.urandom(8)) if seed is None else seed % (1 << 64)
            self._arrays.to_numpy(self.tensors[name]).view(np.uint64)[:] = key, 0

    def written_parts(self) -> dict[str, Any]:
        """Views that hold all the elements which may differ from zero."""
        return {
            name: x if self._is_opaque(name) else self._first_rows(name, self.tensors)
            for name, x in self.tensors.items()
        }

    def restore(self, parts: Mapping[str, Any]) -> None:
        """Gives a fresh state the values of the one whose `written_parts` these are."""
        for name, part in parts.items():
            if self._is_opaque(name):
                self.tensors[name] = copy.deepcopy(part)
            else:
                self._first_rows(name, parts)[...] = part

    def _is_opaque(self, name: str) -> bool:
        return self.pieces[name].dtype is DType.OPAQUE

    def _first_rows(self, name: str, counters: Mapping[str, Any]) -> Array:
        array, filled = self._arrays.to_numpy(self.tensors[name]), self.pieces[name].filled
        if filled is None or not array.size:
            return array
        stride, capacity = formulas.evaluator(filled[:2])(self.sizes)
        if array.size % (stride * capacity):
            return array
        return array.reshape(-1, capacity, stride)[:, : int(counters[filled.counter])]
