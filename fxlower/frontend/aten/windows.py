"""Sliding windows as tables of positions, for what the core conv and pool cannot say."""

from collections.abc import Sequence
from typing import NamedTuple

from fxlower.frontend.aten.assembly import add_at
from fxlower.frontend.lowering import Context
from fxlower.ir import Dim, dims
from fxlower.ops import Tensor


class Taps(NamedTuple):
    """Along one axis, the sum that gives each element of a result. All three broadcast to [taps, results]."""

    positions: Tensor
    counted: Tensor
    """Windows differ in length, and a weight of 0 would not keep a NaN out."""
    weights: Tensor | None = None

    def _weighted(self, x: Tensor, axis: int) -> Tensor:
        def placed(table: Tensor) -> Tensor:
            return table.reshape([*table.shape, *[1] * (x.rank - axis - 2)])

        return placed(self.counted).where(x if self.weights is None else x * placed(self.weights), 0)

    def collect(self, x: Tensor, axis: int) -> Tensor:
        return self._weighted(x.take(axis, self.positions), axis).reduce("sum", [axis]).squeeze(axis)

    def spread(self, ctx: Context, grad: Tensor, axis: int, extent: Dim) -> Tensor:
        """The transpose of `collect`."""
        copies = grad.unsqueeze(axis).broadcast([*grad.shape[:axis], self.positions.shape[0], *grad.shape[axis:]])
        return add_at(ctx, self._weighted(copies, axis), axis, self.positions, extent)


def sliding_positions(ctx: Context, size: Dim, count: Dim, stride: int, dilation: int) -> Tensor:
    """[size, count]."""
    return (ctx.iota(size) * dilation).unsqueeze(1) + ctx.iota(count) * stride


def flat_positions(tables: Sequence[Tensor], extents: Sequence[Dim]) -> Tensor:
    """Combine a [taps, results] table for each axis into one, of positions in the flattened axes."""
    flat = tables[0]
    for table, extent in zip(tables[1:], extents[1:], strict=True):
        (taps, results), (more_taps, more_results) = flat.shape, table.shape
        flat = (flat * extent).reshape([taps, 1, results, 1]) + table.reshape([more_taps, 1, more_results])
        flat = flat.reshape([dims.product([taps, more_taps]), dims.product([results, more_results])])
    return flat
