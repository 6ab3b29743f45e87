"""Turns a product with matrices that were taken from a stack, by index, into a grouped one, which copies none."""

from typing import NamedTuple

from fxlower import ops
from fxlower.ir import Dim, DType, dims
from fxlower.ops import Tensor
from fxlower.passes.once import IsFrozen, one_shot
from fxlower.passes.rule import made_by

_FEWEST_ELEMENTS = 1 << 11
"""A smaller matrix is gathered faster than its index is sorted."""


class _Taken(NamedTuple):
    """A view of `stack.take(0, indices)`."""

    stack: Tensor
    indices: Tensor
    axes: list[list[int]]
    """For each axis of the view, those of the take that it runs through. Axes of size 1 are left out."""

    @property
    def sizes(self) -> tuple[Dim, ...]:
        return *self.indices.shape, *self.stack.shape[1:]


@one_shot(ops.Matmul)
def grouped_products(op: ops.Matmul, is_frozen: IsFrozen, a: Tensor, b: Tensor) -> Tensor | None:
    if not a.dtype.is_float or a.shape[:-2] != b.shape[:-2]:
        return None
    if (taken := _taken(b)) and (product := _times_taken(a, taken)) is not None:
        return product
    if taken := _taken(a):
        *batch, rows, depth = taken.axes
        product = _times_taken(b.swap_axes(-1, -2), taken._replace(axes=[*batch, depth, rows]))
        return None if product is None else product.swap_axes(-1, -2)
    return None


def _taken(x: Tensor) -> _Taken | None:
    if take := made_by(x, ops.Take):
        (stack, indices), axes = take[1], [[at] * (size != 1) for at, size in enumerate(x.shape)]
        is_stack = take[0].axis == 0 and stack.rank == 3 and stack.type.is_static and stack.shape[0] > 0
        is_large = is_stack and dims.product(stack.shape[1:]) >= _FEWEST_ELEMENTS and 1 not in stack.shape[1:]
        return _Taken(stack, indices, axes) if is_large else None
    if (transposed := made_by(x, ops.Transpose)) and (source := _taken(transposed[1][0])):
        return source._replace(axes=[source.axes[at] for at in transposed[0].permutation])
    if not (reshaped := made_by(x, ops.Reshape)) or not (source := _taken(reshaped[1][0])):
        return None
    left, axes = [each for axis in source.axes for each in axis], []
    for size in x.shape:
        lengths = range(len(left) + 1)
        count = next((n for n in lengths if dims.product(source.sizes[at] for at in left[:n]) == size), None)
        if count is None:
            return None
        axes.append(left[:count])
        del left[:count]
    return None if left else source._replace(axes=axes)


def _times_taken(x: Tensor, taken: _Taken) -> Tensor | None:
    """x [..., M, K] times the view, if that runs through a matrix's own axes along K and along its last axis."""
    (stack, indices, (*batch, depth, free)), sizes, first = taken, taken.sizes, taken.indices.rank
    own = [at for at in free if at >= first]
    if len(own) != 1 or sorted(depth + own) != [first, first + 1]:
        return None
    outer, inner = [at for axis in batch for at in axis], [at for at in free if at < first]
    order = [*outer, *inner, *(at for at in range(first) if sizes[at] == 1)]
    chosen = indices.transpose(order).reshape([indices.numel])
    outer_size, inner_sizes = dims.product(sizes[at] for at in outer), [sizes[at] for at in inner]
    rows = x.reshape([outer_size, 1, *x.shape[-2:]]).broadcast([outer_size, dims.product(inner_sizes), *x.shape[-2:]])
    matrices = stack if own == [first] else stack.swap_axes(1, 2)
    product = _times_chosen(rows.reshape([chosen.numel, *x.shape[-2:]]), matrices, chosen)
    product = product.reshape([outer_size, *inner_sizes, *product.shape[1:]])
    places = {at: 1 + n for n, at in enumerate(inner)} | {own[0]: product.rank - 1}
    product = product.transpose([0, product.rank - 2, *(places[at] for at in free)])
    return product.reshape([*x.shape[:-1], dims.product(sizes[at] for at in free)])


def _times_chosen(x: Tensor, matrices: Tensor, chosen: Tensor) -> Tensor:
    """Each of x's [count, M, K] times the transpose of the matrix that it chose."""
    (count, height, depth), (groups, width, _), builder = x.shape, matrices.shape, x.builder
    chosen = chosen.map("maximum", 0).map("minimum", groups - 1)
    order = chosen.apply(ops.Topk(0, count, largest=False))
    heights = ops.full(builder, [groups], 0, DType.I64).scatter(
        0, chosen, chosen.like(height).broadcast([count]), "add"
    )
    rows = x.take(0, order).reshape([count * height, depth])
    product = rows.apply(ops.GroupedMatmul(), matrices, heights.apply(ops.Scan("sum", 0)))
    ranks = ops.full(builder, [count], 0, DType.I64).scatter(0, order, ops.iota(builder, count))
    return product.reshape([count, height, width]).take(0, ranks)
