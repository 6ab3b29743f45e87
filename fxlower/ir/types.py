"""Tensor types, their notation and their meet."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fxlower.ir import dims
from fxlower.ir.dims import Dim, Shape
from fxlower.ir.sizes import Sizes
from fxlower.runtime.dtypes import DType
from fxlower.runtime.errors import ShapeError
from fxlower.runtime.formulas import Bindings

MAX_RANK = 64
"""numpy's limit, and numpy defines every op."""


class Concrete(NamedTuple):
    """A type in one call."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True, repr=False)
class TensorType:
    dtype: DType
    shape: Shape
    ranked: bool = True
    """If false, `shape` is just the element count, and only `reshape` can read the value."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def require_ranked(self) -> "TensorType":
        if not self.ranked:
            raise ShapeError(f"only a reshape can read {self}: its rank is unknown")
        return self

    @cached_property
    def numel(self) -> Dim:
        return dims.product(self.shape)

    @cached_property
    def is_static(self) -> bool:
        return all(type(dim) is int for dim in self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def with_dim(self, axis: int, dim: Dim) -> "TensorType":
        return self.with_shape((*self.shape[:axis], dim, *self.shape[axis + 1 :]))

    def with_dtype(self, dtype: DType) -> "TensorType":
        return TensorType(dtype, self.shape)

    def simplified(self, sizes: Sizes) -> "TensorType":
        return self if self.is_static else TensorType(self.dtype, sizes.simplify_all(self.shape), self.ranked)

    def is_same(self, sizes: Sizes, other: "TensorType") -> bool:
        same_kind = (self.dtype, self.ranked) == (other.dtype, other.ranked)
        return same_kind and sizes.is_same_shape(self.shape, other.shape)

    def concrete(self, bindings: Bindings) -> Concrete:
        return Concrete(self.dtype.numpy, dims.evaluator(self.shape)(bindings))

    def meet(self, sizes: Sizes, other: "TensorType") -> "TensorType":
        """The type of a value that has both types: known beats unknown, per axis and for the rank."""
        message = f"{self} must be {other}"
        if self.dtype is not other.dtype:
            raise ShapeError(f"{message}: the dtypes differ")
        if self.ranked and other.ranked:
            return self.with_shape(sizes.require_same_shape(self.shape, other.shape, message))
        sizes.require_equal(self.numel, other.numel, message)
        return other if other.ranked else self

    def spelled(self) -> str:
        """Like `str`, but with unnamed sizes told apart by number."""
        return self._text(map(dims.show, self.shape))

    def __repr__(self) -> str:
        return self._text("?" if "?" in text else text for text in map(dims.show, self.shape))

    def _text(self, shape: Iterable[str]) -> str:
        if self.dtype is DType.OPAQUE:
            return str(self.dtype)
        return f"{self.dtype}[{','.join(shape) if self.ranked else '*'}]"


OPAQUE = TensorType(DType.OPAQUE, ())

_TYPE = re.compile(r"\s*(\w+)\s*\[([^\[\]]*)\]\s*")
_DTYPES = {str(dtype): dtype for dtype in DType if dtype is not DType.OPAQUE}


def parse_type(text: str, sizes: Sizes) -> TensorType:
    """Read an input type such as `f32[batch,384,?]`, and declare its symbols."""
    if not isinstance(text, str):
        raise TypeError(f"a type is a string such as 'f32[batch,384]', not {type(text).__name__}")
    if not (parts := _TYPE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a type: write a dtype and sizes, as in 'f32[batch,384]'")
    if parts[1] not in _DTYPES:
        raise ValueError(f"{text!r} has the unknown dtype {parts[1]!r}: use one of {', '.join(_DTYPES)}")
    dtype, entries = _DTYPES[parts[1]], [entry.strip() for entry in parts[2].split(",")]
    if entries == ["*"]:
        return TensorType(dtype, (sizes.fresh(from_input=True),), ranked=False)
    if len(entries) > MAX_RANK:
        raise ValueError(f"{text!r} has rank {len(entries)}: the limit is {MAX_RANK}")
    return TensorType(dtype, () if entries == [""] else tuple(_parse_dim(entry, text, sizes) for entry in entries))


def _parse_dim(entry: str, text: str, sizes: Sizes) -> Dim:
    if entry == "?":
        return sizes.fresh(from_input=True)
    if re.fullmatch(r"[0-9]{1,18}", entry):
        return int(entry)
    if entry.isidentifier():
        return sizes.declare(entry)
    raise ValueError(f"{text!r} has the size {entry!r}: a size is a whole number of up to 18 digits, a name or '?'")
