"""Element types."""

from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class DType(Enum):
    """An element type; the value is its spelling in a printed type."""

    BOOL = "bool"
    U8 = "u8"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    F16 = "f16"
    BF16 = "bf16"
    F32 = "f32"
    F64 = "f64"
    OPAQUE = "opaque"
    """Anything that only PyTorch can read: a complex or sparse tensor, one on another device, a Python object."""

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def of(array: Array) -> "DType":
        return DType.BF16 if is_bfloat16(array) else _FROM_NUMPY[array.dtype]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is not DType.BF16:
            return _NUMPY[self]
        import ml_dtypes  # With some releases, this takes longer than loading a program does.

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self in FLOATS

    @property
    def is_integer(self) -> bool:
        return self in INTEGERS

    @property
    def is_half(self) -> bool:
        return self in HALVES

    @property
    def widened(self) -> "DType":
        """The type in which arithmetic on this one is done."""
        return DType.F32 if self in HALVES else self

    @property
    def lowest(self) -> int | float:
        """The identity of `max`."""
        return -np.inf if self.is_float else int(np.iinfo(self.numpy).min) if self.is_integer else False

    @property
    def highest(self) -> int | float:
        """The identity of `min`."""
        return np.inf if self.is_float else int(np.iinfo(self.numpy).max) if self.is_integer else True


BOOLS = frozenset({DType.BOOL})
INTEGERS = frozenset({DType.U8, DType.I8, DType.I16, DType.I32, DType.I64})
HALVES = frozenset({DType.F16, DType.BF16})
REALS = frozenset({DType.F32, DType.F64})
FLOATS = HALVES | REALS
NUMBERS = INTEGERS | REALS
"""The types that have arithmetic: 16-bit floats are cast first, so that each rounding is explicit."""

_NUMPY: dict[DType, np.dtype[Any]] = {
    DType.BOOL: np.dtype(np.bool_),
    DType.U8: np.dtype(np.uint8),
    DType.I8: np.dtype(np.int8),
    DType.I16: np.dtype(np.int16),
    DType.I32: np.dtype(np.int32),
    DType.I64: np.dtype(np.int64),
    DType.F16: np.dtype(np.float16),
    DType.F32: np.dtype(np.float32),
    DType.F64: np.dtype(np.float64),
}
_FROM_NUMPY = {numpy: dtype for dtype, numpy in _NUMPY.items()}


def is_bfloat16(array: Array) -> bool:
    return array.dtype not in _FROM_NUMPY and array.dtype == DType.BF16.numpy


def is_supported(array: Array) -> bool:
    return array.dtype in _FROM_NUMPY or is_bfloat16(array)
