"""Runs the part of an artifact that is computed once, from the frozen weights."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fxlower.host import HOST
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.artifact import Derivation, Preparation
from fxlower.runtime.dtypes import Array
from fxlower.runtime.steps import LoadedPlan, Surroundings

_POOL_BYTES = 32 << 20
_SMALLEST_POOLED = 1 << 16
_ALIGNMENT = 64


class Weights(dict[int, Array]):
    """The values of a graph's frozen inputs, by position."""

    def derived(self, derivation: Derivation, compute: Callable[[], list[Array]]) -> list[Array]:
        """A subclass may share the arrays with the other graphs that need the same."""
        return compute()


class Preparer:
    """Computes the results of one derivation at a time."""

    def __init__(self, preparation: Preparation, weights: Mapping[int, Array], threads: int) -> None:
        surroundings, self._weights = Surroundings(_Pooled(threads), ()), weights
        self._loaded = functools.cache(lambda recipe: LoadedPlan(preparation.recipes[recipe], surroundings))

    def __call__(self, derivation: Derivation) -> list[Array]:
        return self._loaded(derivation.recipe)([self._weights[at] for at in derivation.inputs], {})


def prepare(preparation: Preparation, weights: Weights, threads: int) -> list[Array]:
    compute, bound = Preparer(preparation, weights, threads), dict[int, Array]()
    for each in preparation.derivations:
        bound.update(zip(each.outputs, weights.derived(each, functools.partial(compute, each)), strict=True))
    return [bound[at] for at in range(len(bound))]


class _Pooled(Arrays):
    """Every call will stream these arrays, which is quicker from whole cache lines and from huge pages."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_POOLED:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % _ALIGNMENT :]
        else:
            if size > len(self._free):
                self._free = np.frombuffer(HOST.new_pages(max(size, _POOL_BYTES), are_huge=True), np.uint8)
            memory, self._free = self._free, self._free[size + -size % _ALIGNMENT :]
        return np.ndarray(shape, dtype, memory, strides=[stride * dtype.itemsize for stride in strides])
