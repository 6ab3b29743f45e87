"""Where the elements of a view lie in the memory of the tensor that it views."""

from typing import NamedTuple, TypeAlias

from fxlower.ir import Dim, Op, Shape, Sizes, dims
from fxlower.ops.movement import AsStrided, Reshape, Slice, Transpose
from fxlower.ops.tensor import Tensor

Stretch: TypeAlias = tuple[Dim, Dim]
"""A number of elements, and the distance from each to the next."""


class Window(NamedTuple):
    """The elements that nested stretches reach from `offset`, in row-major order, under the given `shape`.

    The stretches are as few as possible, so two windows on the same elements are spelled alike.
    """

    offset: Dim
    stretches: tuple[Stretch, ...]
    shape: Shape

    @staticmethod
    def of(offset: Dim, stretches: list[Stretch], shape: Shape) -> "Window":
        merged: list[Stretch] = []
        for extent, stride in stretches:
            if merged and merged[-1][1] == dims.product((extent, stride)):
                merged[-1] = dims.product((merged[-1][0], extent)), stride
            elif extent != 1:
                merged.append((extent, stride))
        return Window(dims.normal(offset), tuple(merged), shape)

    @staticmethod
    def whole(shape: Shape) -> "Window":
        return Window.of(0, [(dims.product(shape), 1)], shape)

    @property
    def extents(self) -> Shape:
        return tuple(extent for extent, _ in self.stretches)

    @property
    def strides(self) -> Shape:
        return tuple(stride for _, stride in self.stretches)

    def by_axis(self) -> list[list[Stretch]] | None:
        """The stretches that each axis of the shape steps through. None if an axis ends in the middle of one."""
        if 0 in self.shape:
            return None
        left, axes = list(self.stretches), list[list[Stretch]]()
        for size in reversed(self.shape):
            axes.insert(0, [])
            while size != 1:
                if not left:
                    return None
                extent, stride = left.pop()
                if (rest := _exact_quotient(size, extent)) is not None:
                    axes[0].insert(0, (extent, stride))
                    size = rest
                elif (rest := _exact_quotient(extent, size)) is not None:
                    axes[0].insert(0, (size, stride))
                    left.append((rest, dims.product((size, stride))))
                    size = 1
                else:
                    return None
        return None if left else axes

    def after(self, op: Op, sizes: Sizes) -> "Window | None":
        """The window of a view of this one. None for another op, or for a view that no window describes."""
        match op.map_dims(sizes.simplify):
            case Reshape(shape):
                return self._replace(shape=shape)
            case AsStrided(shape, strides, offset) if self == Window.whole(self.shape):
                return Window.of(offset, list(zip(shape, strides, strict=True)), shape)
            case Transpose(permutation) if axes := self.by_axis():
                stretches = [each for axis in permutation for each in axes[axis]]
                return Window.of(self.offset, stretches, tuple(self.shape[axis] for axis in permutation))
            case Slice(axis, start, size, step) if step > 0 and (axes := self.by_axis()) and len(axes[axis]) < 2:
                stride = axes[axis][0][1] if axes[axis] else 0
                axes[axis] = [(size, dims.product((stride, step)))]
                shape = *self.shape[:axis], size, *self.shape[axis + 1 :]
                return Window.of(self.offset + start * stride, [each for axis in axes for each in axis], shape)
        return None

    def read(self, x: Tensor) -> Tensor:
        """The elements of `x` at these places."""
        if self != Window.whole(self.shape) or not x.sizes.is_equal(x.numel, dims.product(self.shape)):
            x = x.reshape([x.numel]).apply(AsStrided(self.extents, self.strides, self.offset))
        return x.reshape(self.shape)


def _exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    quotient = dims.floor_div(dividend, divisor) if divisor != 0 else 0
    return quotient if dims.product((quotient, divisor)) == dividend else None
