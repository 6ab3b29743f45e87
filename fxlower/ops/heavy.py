"""Matrix products, convolution and pooling. The first two take 16-bit operands too, and then return f32."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fxlower.ir import Array, Concrete, Dim, DType, Op, Shape, Sizes, TensorType, dims
from fxlower.ops.elementwise import broadcast_shapes
from fxlower.ops.reduction import identity
from fxlower.runtime.dtypes import NUMBERS


@dataclass(frozen=True)
class Matmul(Op):
    """[..., M, K] times [..., K, N]; the leading axes broadcast."""

    is_heavy = True

    def infer(self, sizes: Sizes, a: TensorType, b: TensorType) -> TensorType:
        self.expect(min(a.rank, b.rank) >= 2, "operands must have rank 2 or more")
        self.expect(a.dtype is b.dtype and a.dtype.widened in NUMBERS, "bad dtypes")
        if a.shape[-1] != b.shape[-2]:
            sizes.require_equal(a.shape[-1], b.shape[-2], f"shapes cannot be multiplied ({a} and {b})")
        batch = broadcast_shapes(sizes, a.shape[:-2], b.shape[:-2])
        return TensorType(a.dtype.widened, (*batch, a.shape[-2], b.shape[-1]))

    def compute(self, out: Concrete, a: Array, b: Array) -> Array:
        return np.asarray(a.astype(out.dtype, copy=False) @ b.astype(out.dtype, copy=False))


def _spatial(array: Array, index: Iterable[int | slice]) -> Array:
    """Index the last axes."""
    whole: Any = (..., *index)
    return np.asarray(array[whole])


@dataclass(frozen=True)
class Windowed(Op):
    """Slides a window over the axes of [batch, channels, *spatial]. Each attribute has one entry per spatial axis."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    """(before, after), never negative."""
    dilations: tuple[int, ...]
    is_heavy = True

    def _check_geometry(self, x: TensorType, window: Shape) -> None:
        lengths = {len(self.strides), len(self.padding), len(self.dilations), len(window), x.rank - 2}
        self.expect(len(lengths) == 1 and x.rank > 2, "one entry is needed for each spatial axis")
        self.expect(min(self.strides + self.dilations) > 0 and min(map(min, self.padding)) >= 0, "bad geometry")

    def _reaches(self, window: Shape) -> list[Dim]:
        """How far the window's last element lies from its first."""
        return [dilation * (size - 1) for size, dilation in zip(window, self.dilations, strict=True)]

    def _positions(self, sizes: Sizes, spatial: Shape, window: Shape) -> Iterator[Dim]:
        for dim, reach, stride, pad in zip(spatial, self._reaches(window), self.strides, self.padding, strict=True):
            sizes.require(dim + sum(pad), ">=", reach + 1, "the kernel cannot be larger than the padded input")
            yield dims.floor_div(dim + sum(pad) - reach - 1, stride) + 1

    def _taps(self, padded: Array, window: Shape, positions: Shape) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each place in the window, the view of `padded` that it passes over."""
        for tap in np.ndindex(*window):
            steps = zip(tap, self.dilations, self.strides, positions, strict=True)
            yield tap, _spatial(padded, (slice(t * d, t * d + n * s, s) for t, d, s, n in steps))


@dataclass(frozen=True)
class Conv(Windowed):
    """Cross-correlation without bias. The weight is [out channels, in channels / groups, *window].

    If `transposed` it is [in channels, out channels / groups, *window], and `padding` is cut from the full result.
    """

    groups: int = 1
    transposed: bool = False

    def infer(self, sizes: Sizes, x: TensorType, weight: TensorType) -> TensorType:
        (batch, channels, *spatial), (first, second, *window) = x.shape, weight.shape
        self._check_geometry(x, tuple(window))
        self.expect(x.dtype is weight.dtype and x.dtype.widened in NUMBERS, "bad dtypes")
        message = f"the weight {weight} does not fit the channels of the input {x} in {self.groups} group(s)"
        sizes.require_equal(channels, first if self.transposed else second * self.groups, message)
        sizes.require_equal(dims.mod(first, self.groups), 0, message)
        if not self.transposed:
            return TensorType(x.dtype.widened, (batch, first, *self._positions(sizes, tuple(spatial), tuple(window))))
        steps = zip(spatial, self._reaches(tuple(window)), self.strides, self.padding, strict=True)
        spread = [(dim - 1) * stride + reach + 1 - sum(pad) for dim, reach, stride, pad in steps]
        for dim in spread:
            sizes.require(dim, ">=", 0, "the padding cannot be larger than the output")
        return TensorType(x.dtype.widened, (batch, second * self.groups, *spread))

    def compute(self, out: Concrete, x: Array, weight: Array) -> Array:
        x, weight = x.astype(out.dtype, copy=False), weight.astype(out.dtype, copy=False)
        grouped = weight.reshape(self.groups, weight.shape[0] // self.groups, *weight.shape[1:])
        return self._spread(out, x, grouped) if self.transposed else self._correlate(out, x, grouped)

    def _by_group(self, x: Array) -> Array:
        return x.reshape(x.shape[0], self.groups, x.shape[1] // self.groups, math.prod(x.shape[2:]))

    def _correlate(self, out: Concrete, x: Array, weight: Array) -> Array:
        result = np.zeros(out.shape, out.dtype)
        for tap, view in self._taps(np.pad(x, ((0, 0), (0, 0), *self.padding)), weight.shape[3:], out.shape[2:]):
            result += (_spatial(weight, tap).copy() @ self._by_group(view)).reshape(out.shape)
        return result

    def _spread(self, out: Concrete, x: Array, weight: Array) -> Array:
        extents = list(zip(out.shape[2:], self.padding, strict=True))
        full = np.zeros((*out.shape[:2], *(n + sum(pad) for n, pad in extents)), out.dtype)
        for tap, view in self._taps(full, weight.shape[3:], x.shape[2:]):
            view += (_spatial(weight, tap).copy().swapaxes(1, 2) @ self._by_group(x)).reshape(view.shape)
        return _spatial(full, (slice(before, before + n) for n, (before, _) in extents))


@dataclass(frozen=True)
class Pool(Windowed):
    """Reduces each window; the padding holds the reduction's identity. NaN wins max."""

    kind: Literal["max", "sum"]
    window: tuple[int, ...]

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self._check_geometry(x, self.window)
        self.expect(x.dtype in NUMBERS and min(self.window) > 0, "bad dtype or window")
        return x.with_shape((*x.shape[:2], *self._positions(sizes, x.shape[2:], self.window)))

    def compute(self, out: Concrete, x: Array) -> Array:
        nothing = identity(self.kind, DType.of(x))
        padded = np.pad(x, ((0, 0), (0, 0), *self.padding), constant_values=np.array(nothing, out.dtype))
        result = np.full(out.shape, nothing, out.dtype)
        for _, view in self._taps(padded, self.window, out.shape[2:]):
            (np.maximum if self.kind == "max" else np.add)(result, view, out=result)
        return result
