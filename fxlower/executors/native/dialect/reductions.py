"""A long reduction to a few elements as many partial ones, which threads can share, and then theirs."""

from fxlower import ops
from fxlower.ir import dims
from fxlower.ops import Tensor
from fxlower.passes.once import IsFrozen, one_shot

_PARTS = 64
_SHORTEST_PART = 512
"""Each part of a reduction must be long enough to be worth its own sum across lanes."""
_MOST_ROWS, _MOST_COLUMNS = 4, 256
"""Results before and after the reduced axes. With more, threads can share the results."""


@one_shot(ops.Reduce)
def long_reductions(op: ops.Reduce, is_frozen: IsFrozen, x: Tensor) -> Tensor | None:
    first, end = op.axes[0], op.axes[-1] + 1
    rows, columns = dims.product(x.shape[:first]), dims.product(x.shape[end:])
    if any(x.shape[axis] != 1 for axis in range(first, end) if axis not in op.axes):
        return None
    if not (isinstance(rows, int) and rows <= _MOST_ROWS and isinstance(columns, int) and columns <= _MOST_COLUMNS):
        return None
    shape = [dim for dim in x.shape[first:end] if dim != 1]
    if len(shape) == 1 and isinstance(shape[0], int) and shape[0] % _PARTS == 0:
        shape = [_PARTS, shape[0] // _PARTS]
    lengths = {cut: dims.product([*shape[cut:], columns]) for cut in range(len(shape) + 1)}
    if isinstance(lengths[0], int) and lengths[0] < _PARTS * _SHORTEST_PART:
        return None
    cuts = [cut for cut in range(1, len(shape)) if not (isinstance(n := lengths[cut], int) and n < _SHORTEST_PART)]
    if not cuts:
        return None
    partial = x.reshape([rows, *shape, columns]).reduce(op.kind, range(1 + cuts[-1], 1 + len(shape)))
    return partial.reduce(op.kind, range(1, 1 + cuts[-1])).reshape(op.infer(x.sizes, x.type).shape)
