"""Ops that combine the elements along axes. Reduced axes stay, with size 1."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fxlower.ir import Array, Concrete, Dim, DType, Op, Sizes, TensorType
from fxlower.ops.selection import top_indices
from fxlower.runtime.dtypes import BOOLS, NUMBERS

Reducer = Literal["sum", "prod", "min", "max"]
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def identity(kind: Reducer, dtype: DType) -> int | float:
    return {"sum": 0, "prod": 1, "min": dtype.highest, "max": dtype.lowest}[kind]


@dataclass(frozen=True)
class Reduce(Op):
    """Integers wrap, NaN wins min and max, and nothing reduces to the identity. On bool, min is all and max is any.

    However long a float sum is, it is as accurate as eager's: about 1e-6 in f32.
    """

    kind: Reducer
    axes: tuple[int, ...]

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(bool(self.axes) and list(self.axes) == sorted(set(self.axes) & set(range(x.rank))), "bad axes")
        self.expect(x.dtype in (NUMBERS if self.kind in ("sum", "prod") else NUMBERS | BOOLS), "bad dtype")
        return x.with_shape(1 if axis in self.axes else dim for axis, dim in enumerate(x.shape))

    def compute(self, out: Concrete, x: Array) -> Array:
        dtype = DType.of(x)
        wide = np.float64 if dtype.is_float and self.kind == "sum" else out.dtype
        total = _UFUNCS[self.kind].reduce(x, self.axes, wide, keepdims=True, initial=identity(self.kind, dtype))
        return np.asarray(total, out.dtype)


@dataclass(frozen=True)
class ArgReduce(Op):
    """The index of the first NaN, or else of the first extreme; 0 along an empty axis."""

    kind: Literal["min", "max"]
    axis: int

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank and x.dtype in NUMBERS, "bad axis or dtype")
        return x.with_dim(self.axis, 1).with_dtype(DType.I64)

    def compute(self, out: Concrete, x: Array) -> Array:
        if not x.size:
            return np.zeros(out.shape, out.dtype)
        return np.asarray((np.argmin if self.kind == "min" else np.argmax)(x, self.axis, keepdims=True))


@dataclass(frozen=True)
class Scan(Op):
    """An inclusive running total. Floats accumulate in f64, as in eager."""

    kind: Literal["sum", "prod"]
    axis: int

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank and x.dtype in NUMBERS, "bad axis or dtype")
        return x

    def compute(self, out: Concrete, x: Array) -> Array:
        wide = np.float64 if DType.of(x).is_float else out.dtype
        return _UFUNCS[self.kind].accumulate(x, self.axis, wide).astype(out.dtype, copy=False)


@dataclass(frozen=True)
class Topk(Op):
    """The indices of the first `k` elements in a stable sort, where NaN is the largest. `gather` gives their values."""

    axis: int
    k: Dim
    largest: bool

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank and x.dtype in NUMBERS, "bad axis or dtype")
        sizes.require(self.k, ">=", 0, "selected index k out of range")
        sizes.require(x.shape[self.axis], ">=", self.k, "selected index k out of range")
        return x.with_dim(self.axis, self.k).with_dtype(DType.I64)

    def compute(self, out: Concrete, x: Array) -> Array:
        return top_indices(x, self.axis, out.shape[self.axis], self.largest)
