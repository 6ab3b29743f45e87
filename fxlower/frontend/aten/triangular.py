"""Solves triangular systems by substitution, a block of rows at a time."""

from fxlower import ops
from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.aten.assembly import reverse
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.rules.promotion import expand, same_dtype
from fxlower.ir import ShapeError, dims
from fxlower.ops import Tensor
from fxlower.runtime.dtypes import REALS

_BLOCK = 8
"""Rows that are solved one by one. What the rows before them add is one product."""


@lowers(aten.linalg_solve_triangular.default)
def solve_triangular(
    ctx: Context, a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    same_dtype(a, b, accepted=REALS)
    if min(a.rank, b.rank) < 2:
        raise ShapeError(f"linalg.solve_triangular needs matrices, but got {a.type} and {b.type}")
    if not left:
        a, b = a.swap_axes(-1, -2), b.swap_axes(-1, -2)
        return solve_triangular(ctx, a, b, upper=not upper, unitriangular=unitriangular).swap_axes(-1, -2)
    size, width = b.shape[-2:]
    ctx.sizes.require_same_shape(a.shape[-2:], (size, size), "linalg.solve_triangular needs a square matrix that fits")
    batch = ops.broadcast_shapes(ctx.sizes, a.shape[:-2], b.shape[:-2])
    a, b = (expand(ctx, x, (*batch, *x.shape[-2:])).reshape([dims.product(batch), *x.shape[-2:]]) for x in (a, b))
    if upper:
        solution = reverse(_forward_substitution(reverse(reverse(a, 1), 2), reverse(b, 1), unitriangular), 1)
    else:
        solution = _forward_substitution(a, b, unitriangular)
    return solution.reshape([*batch, size, width])


def _forward_substitution(a: Tensor, b: Tensor, has_unit_diagonal: bool) -> Tensor:
    """Solves for the lower triangle of a [batch, size, size].

    Rows of the solution that are not known yet hold zeros.
    """
    count, size, width = b.shape
    blocks = dims.ceil_div(size, _BLOCK)

    def solve_block(number: Tensor, x: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        builder = number.builder
        rows = number * _BLOCK + ops.iota(builder, _BLOCK)
        band, is_solved = a.take(1, rows), ops.iota(builder, x.shape[1]) < number * _BLOCK
        rest = b.take(1, rows) - is_solved.where(band.pad([(0, 0), (0, 0), (0, x.shape[1] - size)]), 0) @ x
        corner, solved = band.take(2, rows), list[Tensor]()
        for row in range(_BLOCK):
            factors, value = corner.slice(1, row, 1), rest.slice(1, row, 1)
            for column, known in enumerate(solved):
                value -= factors.slice(2, column, 1) * known
            solved.append(value if has_unit_diagonal else value / factors.slice(2, row, 1))
        return [x.scatter(1, rows.reshape([1, _BLOCK, 1]), ops.concat(solved, 1))]

    zeros = ops.full(a.builder, [count, blocks * _BLOCK, width], 0, b.dtype)
    return ops.repeat(blocks, [zeros], [a, b], solve_block)[0].slice(1, 0, size)
