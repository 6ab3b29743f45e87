"""Frozen weights in the order that products read best."""

from dataclasses import dataclass

import numpy as np

from fxlower import ops
from fxlower.ir import Array, Concrete, Op, Sizes, TensorType
from fxlower.ops import Tensor
from fxlower.passes.lowering.once import IsFrozen, one_shot


@dataclass(frozen=True)
class StoreTransposed(Op):
    """A matrix's transpose in memory of its own. Only `prepare` meets it."""

    is_preparation = True

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        return x.with_shape(x.shape[::-1])

    def compute(self, out: Concrete, x: Array) -> Array:
        return np.array(x.T, order="C")


@one_shot(ops.Matmul)
def weights_by_columns(op: ops.Matmul, is_frozen: IsFrozen, x: Tensor, weight: Tensor) -> Tensor | None:
    """As a linear layer's is stored: products then stream it without packing."""
    return x @ weight.apply(StoreTransposed()).swap_axes(0, 1) if weight.rank == 2 and is_frozen(weight) else None
