"""A long reduction to one element as many partial ones, which threads can share, and then theirs."""

from fxlower import ops
from fxlower.ir import Dim, dims
from fxlower.ops import Tensor
from fxlower.passes.lowering.once import IsFrozen, one_shot

_PARTS = 64
_SHORTEST_PART = 512
"""Each must be long enough to be worth its own sum across lanes."""


@one_shot(ops.Reduce)
def long_reductions(op: ops.Reduce, is_frozen: IsFrozen, x: Tensor) -> Tensor | None:
    if any(dim != 1 for axis, dim in enumerate(x.shape) if axis not in op.axes):
        return None
    shape = [dim for dim in x.shape if dim != 1]
    if len(shape) == 1 and isinstance(shape[0], int) and shape[0] % _PARTS == 0:
        shape = [_PARTS, shape[0] // _PARTS]
    cuts = (cut for cut in range(len(shape) - 1, 0, -1) if not _is_below(dims.product(shape[cut:]), _SHORTEST_PART))
    if (cut := next(cuts, None)) is None or _is_below(x.numel, _PARTS * _SHORTEST_PART):
        return None
    partial = x.reshape(shape).reduce(op.kind, range(cut, len(shape)))
    return partial.reshape((partial.numel, *[1] * (x.rank - 1))).reduce(op.kind, range(x.rank))


def _is_below(dim: Dim, limit: int) -> bool:
    return isinstance(dim, int) and dim < limit
