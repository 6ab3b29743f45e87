"""A transposed convolution as a matrix product."""

from dataclasses import dataclass

from fxlower import ops
from fxlower.ir import Op, Shape, Sizes, TensorType, dims
from fxlower.ops import Tensor
from fxlower.passes.lowering.once import IsFrozen, one_shot


@dataclass(frozen=True)
class Overlap(Op):
    """Adds up [batch, channels, *window, *input places] where a transposed convolution sends each."""

    conv: ops.Conv
    shape: Shape

    def infer(self, sizes: Sizes, spread: TensorType) -> TensorType:
        return spread.with_shape(self.shape)


@one_shot(ops.Conv)
def transposed_convolutions(op: ops.Conv, is_frozen: IsFrozen, x: Tensor, weight: Tensor) -> Tensor | None:
    """A product, for every tap at every input place, and their `Overlap`."""
    if not op.transposed:
        return None
    (batch, channels, *places), (_, filters, *window) = x.shape, weight.shape
    depth = dims.floor_div(channels, op.groups)
    left = weight.reshape((op.groups, depth, dims.product((filters, *window)))).swap_axes(1, 2)
    products = left @ x.reshape((batch, op.groups, depth, dims.product(places)))
    spread = products.reshape((batch, filters * op.groups, *window, *places))
    return spread.apply(Overlap(op, op.infer(x.sizes, x.type, weight.type).shape))
