"""Templates for scatters, scans, sorts, long concatenations and checks."""

from __future__ import annotations

from fxlower import ops
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable, replaced
from fxlower.executors.native.expr.elements import Expr, Fold, Load, split_axis, split_folds
from fxlower.executors.native.expr.index import ONE, Index, Lookup, Point, Var
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.loops import Copy, Loop, Verify
from fxlower.executors.native.kernels.scans import Scan
from fxlower.executors.native.kernels.scatters import Scatter, SegmentSums
from fxlower.executors.native.kernels.sorting import Sort, key_of
from fxlower.executors.native.schedule.loops import loop_over
from fxlower.executors.native.schedule.templates import Memory, Sketch, all_points, own_kernels, result
from fxlower.ir import Dim


@own_kernels.register
def _(
    op: ops.Scatter, memory: Memory, out: Indexable, data: Indexable, indices: Indexable, updates: Indexable
) -> list[Sketch]:
    var, offset, point = all_points(out)
    copy, extent = Sketch(_copy, (var, result(out.dtype, offset), data[point])), out.shape[op.axis]
    if updates.numel == ix.ZERO:
        return [copy]
    if op.step and op.combine == "replace":
        var, _, point = all_points(updates)
        start = Lookup(indices[[ix.ZERO] * len(point)], extent).index
        offset = ix.flatten(replaced(point, op.axis, start + point[op.axis] * op.step), out.shape)
        return [copy, Sketch(loop_over, (var, result(out.dtype, offset), updates[point]))]
    (outer, update, column), point = _around(op.axis, updates.shape)
    place = Lookup(indices[point], extent).index
    target = result(out.dtype, ix.flatten(replaced(point, op.axis, place), out.shape))
    combine = {"min": "minimum", "max": "maximum"}.get(op.combine, op.combine)
    merged = updates[point] if combine == "replace" else target.map(combine, updates[point])
    return [copy, Sketch(_scatter, (outer, update, column, place, extent, target, merged))]


def _around(axis: int, shape: Point) -> tuple[tuple[Var, ...], Point]:
    """A variable for the axes before this one, one for itself and one for those after, and the point that they name."""
    axes, (before, own, after) = zip(
        *map(ix.variable, "ijk", (ix.product(shape[:axis]), shape[axis], ix.product(shape[axis + 1 :]))), strict=True
    )
    return axes, (*ix.unflatten(before, shape[:axis]), own, *ix.unflatten(after, shape[axis + 1 :]))


def _copy(var: Var, out: Load, value: Expr) -> Kernel:
    is_plain = isinstance(value, Load) and value.offset == out.offset
    return Copy(Loop((var,), out, value)) if is_plain else loop_over(var, out, value)


def _scatter(outer: Var, update: Var, column: Var, place: Index, places: Index, out: Load, merged: Expr) -> Kernel:
    columns, (place, out, merged) = split_axis(column, [place, out, merged])
    return Scatter(outer, update, columns, column.extent, place, places, out, merged)


@own_kernels.register
def _(op: ops.SegmentSum, memory: Memory, out: Indexable, x: Indexable, bounds: Indexable) -> list[Sketch]:
    axes, (segment, row, column, edge) = zip(
        *map(ix.variable, "sjke", (out.shape[0], *x.shape, bounds.numel)), strict=True
    )
    place = result(out.dtype, segment * x.shape[1] + column)
    return [Sketch(SegmentSums, (*axes, bounds[[edge]], place, x[row, column]))]


@own_kernels.register
def _(op: ops.Concat, memory: Memory, out: Indexable, *parts: Indexable) -> list[Sketch]:
    sketches: list[Sketch] = []
    start: Dim = 0
    for part in (part for part in parts if part.numel != ix.ZERO):
        var, _, point = all_points(part)
        # Even a known start is passed as a size, so that it does not set this part's kernel apart.
        place = ix.flatten(replaced(point, op.axis, point[op.axis] + ix.Size(start).index), out.shape)
        sketches.append(Sketch(loop_over, (var, result(out.dtype, place), part[point])))
        start += part.shape[op.axis].as_dim()
    return sketches


@own_kernels.register(ops.Scan)
@own_kernels.register(ops.RunningExtreme)
def _(op: ops.Scan | ops.RunningExtreme, memory: Memory, out: Indexable, x: Indexable) -> list[Sketch]:
    axes, point = _around(op.axis, x.shape)
    return [Sketch(Scan, (op.kind, *axes, result(out.dtype, ix.flatten(point, out.shape)), x[point]))]


@own_kernels.register
def _(op: ops.Topk, memory: Memory, out: Indexable, x: Indexable) -> list[Sketch]:
    lines = replaced(x.shape, op.axis, ONE)
    axes, (line, step, rank) = zip(
        *map(ix.variable, "ijk", (ix.product(lines), x.shape[op.axis], out.shape[op.axis])), strict=True
    )
    point = ix.unflatten(line, lines)
    place = result(out.dtype, ix.flatten(replaced(point, op.axis, rank), out.shape))
    return [Sketch(Sort, (*axes, place, key_of(x[replaced(point, op.axis, step)], descending=op.largest)))]


def check(condition: Indexable) -> Sketch:
    var, _, point = all_points(condition, "k")
    return Sketch(_verify, (Fold("min", [var], condition[point]),))


def _verify(condition: Expr) -> Kernel:
    return Verify(split_folds(condition))
