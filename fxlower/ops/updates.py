"""The ops through which a graph says what is written in place. Only bufferisation makes them, after all rewrites."""

from dataclasses import dataclass

import numpy as np

from fxlower.ir import Array, Concrete, Graph, Op, Sizes, TensorType
from fxlower.ops.host import Declared
from fxlower.ops.indexing import Combine, Scatter, combine_into, scattered_places
from fxlower.ops.movement import strided_view
from fxlower.ops.window import Window


@dataclass(frozen=True)
class Snapshot(Op):
    """Its operand's value, in memory of its own. No later update changes it, unless it is that update's target."""

    is_pure = False

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        return x

    def compute(self, out: Concrete, x: Array) -> Array:
        return x.copy()


@dataclass(frozen=True)
class Update(Op):
    """(target, values) or (target, indices, values): writes to a window of the target, whose memory the result takes.

    Without an `axis` the values replace the window, and with one they are scattered into it. The target is an input
    of the graph, a snapshot or an update. Nothing that was computed from it is read afterwards, except through a
    snapshot, so an executor may defer any pure op until its result is needed. Values that replace a window may be
    computed from its old elements, each from the one that it replaces.
    """

    window: Window
    axis: int | None = None
    combine: Combine = "replace"
    is_pure = False

    def infer(self, sizes: Sizes, target: TensorType, *operands: TensorType) -> TensorType:
        seen = target.with_shape(self.window.shape)
        if self.axis is None:
            seen.meet(sizes, *operands)
        else:
            Scatter(self.axis, self.combine).infer(sizes, seen, *operands)
        return target

    def compute(self, out: Concrete, target: Array, *operands: Array) -> Array:
        window, memory, values = self.window, target.reshape(-1, copy=False), operands[-1]
        if self.axis is None:
            strided_view(memory[window.offset :], window.extents, window.strides)[...] = values.reshape(window.extents)
        elif values.size and window.shape[self.axis]:
            places = scattered_places(window.shape, self.axis, operands[0], values.shape)
            point = np.unravel_index(places, window.extents or (1,))
            offsets = sum(at * stride for at, stride in zip(point, window.strides or (1,), strict=True))
            combine_into(memory, np.asarray(offsets + window.offset), values, self.combine)
        return target


@dataclass(frozen=True)
class OnFailure(Declared):
    """If anything later in the call raises, `undo` is run on the operands. Its one opaque result stands for that."""

    undo: Graph

    @property
    def is_effect(self) -> bool:
        return True
