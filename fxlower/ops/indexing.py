"""Ops that read or write at positions given by data.

Indices are i64 and are clamped into range, so these ops cannot fail; along an empty axis they read zeros and write
nothing. Wrapping negative indices and raising eager's error is the frontend's work, with `where` and `check`.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fxlower.ir import Array, Concrete, DType, Op, Shape, Sizes, TensorType
from fxlower.runtime.dtypes import NUMBERS

Combine = Literal["replace", "add", "mul", "min", "max"]
_COMBINERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class Take(Op):
    """Picks whole slices: the indices' shape replaces `axis`."""

    axis: int

    def infer(self, sizes: Sizes, x: TensorType, indices: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank and indices.dtype is DType.I64, "bad axis or index dtype")
        return x.with_shape((*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def compute(self, out: Concrete, x: Array, indices: Array) -> Array:
        if not x.size:
            return np.zeros(out.shape, out.dtype)
        # `take` would first copy all of a strided operand.
        places: Any = (*[slice(None)] * self.axis, indices.clip(0, x.shape[self.axis] - 1))
        return np.asarray(x[places])


@dataclass(frozen=True)
class Gather(Op):
    """Picks one element for each index. Along the other axes, the indices have the data's sizes."""

    axis: int

    def infer(self, sizes: Sizes, x: TensorType, indices: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank == indices.rank and indices.dtype is DType.I64, "bad axis or indices")
        return x.with_shape(
            sizes.require_same_shape(x.with_dim(self.axis, indices.shape[self.axis]).shape, indices.shape)
        )

    def compute(self, out: Concrete, x: Array, indices: Array) -> Array:
        if not x.size:
            return np.zeros(out.shape, out.dtype)
        return np.take_along_axis(x, indices.clip(0, x.shape[self.axis] - 1), self.axis)


@dataclass(frozen=True)
class Scatter(Op):
    """The inverse of gather: (data, indices, updates). Among duplicates, `replace` keeps the last.

    The updates have the data's sizes along the other axes. The indices have the updates' rank, and broadcast to them.
    """

    axis: int
    combine: Combine = "replace"

    def infer(self, sizes: Sizes, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank == indices.rank == updates.rank, "bad axis or ranks")
        self.expect(indices.dtype is DType.I64 and updates.dtype is x.dtype, "bad dtypes")
        self.expect(self.combine == "replace" or x.dtype in NUMBERS, "this dtype has no arithmetic")
        message = "the updates must fit the indices and the data"
        sizes.require_same_shape(x.with_dim(self.axis, updates.shape[self.axis]).shape, updates.shape, message)
        for have, want in zip(indices.shape, updates.shape, strict=True):
            if have != 1:
                sizes.require_equal(have, want, message)
        return x

    def compute(self, out: Concrete, x: Array, indices: Array, updates: Array) -> Array:
        if not x.size:
            return x
        result = x.flatten()
        combine_into(result, scattered_places(x.shape, self.axis, indices, updates.shape), updates, self.combine)
        return result.reshape(out.shape)


def scattered_places(shape: Shape, axis: int, indices: Array, updates_shape: Shape) -> Array:
    """For each update of a scatter in turn, its row-major place in data of this shape."""
    point: list[Array] = list(np.indices(updates_shape, sparse=True))
    point[axis] = np.broadcast_to(indices.clip(0, shape[axis] - 1), updates_shape)
    return np.ravel_multi_index(tuple(point), shape).reshape(-1)


def combine_into(vector: Array, places: Array, updates: Array, combine: Combine) -> None:
    if combine == "replace":
        vector[places] = updates.reshape(-1)
    else:
        _COMBINERS[combine].at(vector, places, updates.reshape(-1))
