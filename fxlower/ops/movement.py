"""Ops that move elements without looking at them."""

from dataclasses import dataclass

import numpy as np

from fxlower.ir import Array, Concrete, Dim, DType, Op, Shape, ShapeError, Sizes, TensorType, dims


def _require_sizes(sizes: Sizes, shape: Shape) -> None:
    for dim in shape:
        if not (isinstance(dim, int) and dim >= 0):
            sizes.require(dim, ">=", 0, "a size cannot be negative")


@dataclass(frozen=True)
class Reshape(Op):
    """Also squeeze, unsqueeze, flatten and unflatten. Every entry of `shape` is literal: no -1, and 0 is 0."""

    shape: Shape
    takes_any_value = True
    unprinted = ("shape",)

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(x.dtype is not DType.OPAQUE, "cannot read an opaque value")
        _require_sizes(sizes, self.shape)
        result = x.with_shape(self.shape)
        if x.numel != result.numel:
            sizes.require_equal(x.numel, result.numel, f"shape {result} is invalid for input {x}")
        return result

    def compute(self, out: Concrete, x: Array) -> Array:
        return x.reshape(out.shape)


@dataclass(frozen=True)
class Transpose(Op):
    """Axis i of the result is axis `permutation[i]` of the operand."""

    permutation: tuple[int, ...]

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(sorted(self.permutation) == list(range(x.rank)), "not a permutation of the axes")
        return x.with_shape(x.shape[axis] for axis in self.permutation)

    def compute(self, out: Concrete, x: Array) -> Array:
        return x.transpose(self.permutation)


@dataclass(frozen=True)
class Broadcast(Op):
    """Adds leading axes, and stretches axes whose size is a literal 1."""

    shape: Shape
    unprinted = ("shape",)

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        if x.rank > len(self.shape):
            raise ShapeError(f"{x} cannot be expanded to {x.with_shape(self.shape)}, which has fewer axes")
        _require_sizes(sizes, self.shape)
        for have, want in zip(reversed(x.shape), reversed(self.shape), strict=False):
            if have != 1:
                sizes.require_equal(have, want, "only a size of 1 can be expanded")
        return x.with_shape(self.shape)

    def compute(self, out: Concrete, x: Array) -> Array:
        return np.broadcast_to(x, out.shape)


@dataclass(frozen=True)
class Slice(Op):
    """`size` elements from `start`, `step` apart; `step` may be negative. Unless it is empty, it lies in range."""

    axis: int
    start: Dim
    size: Dim
    step: int = 1

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(0 <= self.axis < x.rank and self.step != 0, "bad axis or step")
        extent, ends = x.shape[self.axis], (self.start, self.start + (self.size - 1) * self.step)
        if all(isinstance(dim, int) for dim in (extent, *ends)):
            self.expect(self.size == 0 or (self.size > 0 and all(0 <= end < extent for end in ends)), "out of range")
        return x.with_dim(self.axis, self.size)

    def compute(self, out: Concrete, x: Array) -> Array:
        before = (slice(None),) * self.axis
        return x[(*before, slice(self.start, None, self.step))][(*before, slice(out.shape[self.axis]))]


@dataclass(frozen=True)
class SliceScatter(Op):
    """(data, source) gives the data with this slice of it replaced by the source. `step` is positive."""

    axis: int
    start: Dim
    size: Dim
    step: int = 1

    @property
    def slice(self) -> Slice:
        return Slice(self.axis, self.start, self.size, self.step)

    def infer(self, sizes: Sizes, x: TensorType, source: TensorType) -> TensorType:
        self.expect(self.step > 0 and source.dtype is x.dtype, "bad step or dtype")
        message = "expected src to have a size equal to the slice of self"
        sizes.require_same_shape(source.shape, self.slice.infer(sizes, x).shape, message)
        return x

    def compute(self, out: Concrete, x: Array, source: Array) -> Array:
        result = x.copy()
        self.slice.compute(out._replace(shape=source.shape), result)[...] = source
        return result


@dataclass(frozen=True)
class AsStrided(Op):
    """Elements of a vector, such as all the memory that a caller's tensor with gaps spans.

    Whoever makes the node, or binds its sizes, vouches that they all lie in that vector.
    """

    shape: Shape
    strides: Shape
    offset: Dim = 0
    unprinted = ("shape",)

    def infer(self, sizes: Sizes, memory: TensorType) -> TensorType:
        self.expect(memory.rank == 1 and len(self.shape) == len(self.strides), "bad memory or strides")
        return memory.with_shape(self.shape)

    def compute(self, out: Concrete, memory: Array) -> Array:
        return strided_view(memory[self.offset :], out.shape, self.strides)


def strided_view(memory: Array, shape: Shape, strides: Shape) -> Array:
    """A view with these strides, by way of integers, since numpy's own function does not know bfloat16."""
    bits, steps = memory.view(f"u{memory.itemsize}"), [stride * memory.strides[0] for stride in strides]
    return np.lib.stride_tricks.as_strided(bits, shape, steps).view(memory.dtype)


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, sizes: Sizes, *parts: TensorType) -> TensorType:
        result = parts[0].with_dim(self.axis, 0)
        self.expect(0 <= self.axis < parts[0].rank, "bad axis")
        self.expect(all(part.dtype is result.dtype for part in parts), "the parts must share a dtype")
        for part in parts[1:]:
            if part.rank != result.rank:
                raise ShapeError(f"cannot concatenate {parts[0]} and {part}: the ranks differ")
            others = part.with_dim(self.axis, 0).shape
            message = f"sizes must match except along axis {self.axis}"
            result = result.with_shape(sizes.require_same_shape(result.shape, others, message))
        return result.with_dim(self.axis, dims.normal(sum(part.shape[self.axis] for part in parts)))

    def compute(self, out: Concrete, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds a tensor with its rank-0 second operand: a non-negative (before, after) for each axis."""

    widths: tuple[tuple[Dim, Dim], ...]

    def infer(self, sizes: Sizes, x: TensorType, fill: TensorType) -> TensorType:
        self.expect(len(self.widths) == x.rank > 0 and fill == x.with_shape(()), "bad widths or fill")
        self.expect(all(width >= 0 for pair in self.widths for width in pair if isinstance(width, int)), "negative")
        return x.with_shape(before + dim + after for dim, (before, after) in zip(x.shape, self.widths, strict=True))

    def compute(self, out: Concrete, x: Array, fill: Array) -> Array:
        result = np.full(out.shape, fill, out.dtype)
        result[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, self.widths, strict=True))] = x
        return result
