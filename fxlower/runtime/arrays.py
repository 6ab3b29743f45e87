"""What a plan needs of the tensors that it runs on. These are numpy's; `adapter` has PyTorch's."""

import contextlib
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fxlower.host.threads import default_count
from fxlower.runtime.dtypes import Array, DType


class Located(np.ndarray[Any, Any]):
    """An array that is passed in every call. Asking numpy for an address takes microseconds."""

    address = 0
    """A view of it has none."""

    @staticmethod
    def of(array: Array) -> "Located":
        located = array.view(Located)
        located.address = array.ctypes.data
        return located


class Arrays:
    """How the runtime makes and reads one kind of array.

    Where a method is called for each of hundreds of weights, a subclass may replace it by a function of C.
    """

    def __init__(self, threads: int | None = None) -> None:
        self._threads = threads or default_count()

    def threads(self) -> int:
        return self._threads

    def dtype(self, dtype: DType) -> Any:
        return dtype.numpy

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        """The strides count elements, and leave no gaps."""
        return np.ndarray(shape, dtype, strides=[stride * dtype.itemsize for stride in strides])

    def from_number(self, number: float, dtype: Any) -> Any:
        return np.array(number, dtype)

    def from_numpy(self, array: Array) -> Any:
        return array

    def lasting(self, array: Array) -> Any:
        """As `from_numpy`, for an array that will be passed in many calls."""
        return Located.of(array)

    def to_numpy(self, x: Any) -> Array:
        return np.asarray(x)

    def address(self, x: Any) -> int:
        return (type(x) is Located and x.address) or int(x.ctypes.data)

    def address_for_writing(self, x: Any) -> int:
        if not x.flags.writeable:
            raise ValueError("an array that is updated in place must be writeable")
        return self.address(x)

    def require_memory(self, x: Any) -> Any:
        """Raises if its elements are not all there."""
        return x

    def dense(self, x: Any) -> Any:
        return x if x.flags.c_contiguous and x.flags.aligned else x.copy()

    def are_dense(self, tensors: Sequence[Any]) -> bool:
        """True only if `dense` would return each as it is."""
        return all(x.flags.c_contiguous and x.flags.aligned for x in tensors)

    def permuted(self, x: Any, order: Sequence[int]) -> Any:
        return x.transpose(order)

    def spanned(self, x: Any) -> tuple[Any, Sequence[int]]:
        """A vector of all the memory that it spans, and its strides in that, which are not negative."""
        strides = [stride // x.itemsize for stride in x.strides]
        return np.lib.stride_tricks.as_strided(x, (extent(x.shape, strides),), (x.itemsize,)), strides

    def write_back(self, destination: Any, value: Any, *, shares_memory: bool) -> None:
        destination[...] = value

    def mark_written(self, tensors: Sequence[Any]) -> None:
        """Tells whoever watches them that an executor has written their memory."""

    def same_kind_as(self, tensors: Sequence[Any]) -> Callable[..., bool]:
        """A quick test that other tensors have the same dtypes and shapes."""
        kinds = [(x.dtype, x.shape) for x in tensors]
        return lambda *others: [(x.dtype, x.shape) for x in others] == kinds

    def recorder(self) -> Callable[[str], contextlib.AbstractContextManager[Any]] | None:
        """What names a step for a profiler, if one is running."""
        return None


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to just past its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def may_repeat_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """False if each axis steps over all that the finer ones reach."""
    reach = 0
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride <= reach:
            return 0 not in shape
        reach += (size - 1) * stride
    return False


def array_at(address: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """A view of dense memory that someone else keeps alive."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview((ctypes.c_char * size).from_address(address)))
