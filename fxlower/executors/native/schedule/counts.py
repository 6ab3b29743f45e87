"""Templates for `nonzero`, and for the sizes that follow from its count."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from fxlower import ops
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable, position_of
from fxlower.executors.native.expr.elements import Expr, Fold, Position, literal, split_folds
from fxlower.executors.native.expr.index import Size, Var
from fxlower.executors.native.kernels.counts import ListNonzero, SetSize
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.schedule.launches import Launch
from fxlower.executors.native.schedule.templates import Memory, Sketch, all_points, own_kernels, result
from fxlower.ir import Dim, DType, dims


@own_kernels.register
def _(op: ops.Nonzero, memory: Memory, out: Indexable, mask: Indexable) -> list[Sketch]:
    count, room = Size(dims.symbol(op.symbol)), Size(dims.symbol(f"{op.symbol}.room"))
    var, _, point = all_points(mask, "k")
    axes = tuple(Var(f"i{at}", extent) for at, extent in enumerate(mask.shape))
    return [
        Sketch(_count, (count, Fold("sum", [var], mask[point].cast(DType.I64)))),
        Sketch(ListNonzero, (count, room, axes, mask[[axis.step for axis in axes]], result(out.dtype, ix.ZERO))),
    ]


def _count(size: Size, total: Expr) -> Kernel:
    return SetSize(size, split_folds(total))


def derived_sizes(launches: Sequence[Launch]) -> Iterator[tuple[int, Sketch]]:
    """What sets each size that is arithmetic on counts, with the position of the launch that it must follow."""
    counts = {each.count: at for at, each in enumerate(launches) if each.count}
    for dim in dict.fromkeys(dim for each in launches for dim in each.sizes.values()):
        if not dims.is_symbol(dim) and (own := dims.symbols(dim) & counts.keys()):
            yield max(map(counts.__getitem__, own)), Sketch(SetSize, (Size(dim), _magnitude(dim, own)))


def _magnitude(dim: Dim, counts: Collection[str]) -> Expr:
    def leaf(item: int | str) -> Expr:
        if isinstance(item, int):
            return literal(item, DType.I64)
        return Position(Size(dims.symbol(item)).index) if item in counts else position_of(dims.symbol(item))

    def combine(kind: str, left: Expr, right: Expr) -> Expr:
        if kind != "floordiv":
            return left.map({"min": "minimum", "max": "maximum"}.get(kind, kind), right)
        truncated = left / right
        return truncated - ((left - truncated * right) * right).map("lt", 0).cast(DType.I64)

    return dims.fold(dim, leaf, combine).map("abs")
