"""Templates for updates, scans, sorts, Fourier transforms, long concatenations and checks."""

from __future__ import annotations

from fxlower import ops
from fxlower.executors.native.codegen.isa import MOST_LANES
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable, replaced
from fxlower.executors.native.expr.elements import Expr, Fold, Load, split_axis, split_folds
from fxlower.executors.native.expr.index import ONE, Index, Lookup, Point, Var
from fxlower.executors.native.kernels.fourier import Fourier
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.loops import Verify
from fxlower.executors.native.kernels.scans import Scan
from fxlower.executors.native.kernels.scatters import Scatter, SegmentSums
from fxlower.executors.native.kernels.sorting import Sort, key_of
from fxlower.executors.native.schedule.loops import loop_over
from fxlower.executors.native.schedule.templates import Memory, Sketch, all_points, own_kernels, result
from fxlower.ir import Dim, dims


@own_kernels.register
def _(op: ops.Update, memory: Memory, out: Indexable, target: Indexable, *operands: Indexable) -> list[Sketch]:
    window, values = op.window, operands[-1]
    shape = ix.extents(window.shape)
    if values.numel == ix.ZERO or ix.ZERO in shape:
        return []
    # A start is passed as a size, so that the steps of an unrolled loop share a kernel.
    start = ix.ZERO if window.offset == 0 else ix.Size(window.offset).index

    def element(point: Point) -> Load:
        return result(
            out.dtype, start + ix.strided(ix.reshape(point, shape, ix.extents(window.extents)), window.strides)
        )

    if op.axis is None:
        var, _, point = all_points(values)
        return [Sketch(loop_over, (var, element(point), values[point]))]
    (outer, update, column), point = _around(op.axis, values.shape)
    place = Lookup(operands[0][point], shape[op.axis]).index
    old = element(replaced(point, op.axis, place))
    combine = {"min": "minimum", "max": "maximum"}.get(op.combine, op.combine)
    merged = values[point] if combine == "replace" else old.map(combine, values[point])
    return [Sketch(_scatter, (outer, update, column, place, shape[op.axis], old, merged))]


def _around(axis: int, shape: Point) -> tuple[tuple[Var, ...], Point]:
    """A variable for the axes before this one, one for itself and one for those after, and the point that they name."""
    axes, (before, own, after) = zip(
        *map(ix.variable, "ijk", (ix.product(shape[:axis]), shape[axis], ix.product(shape[axis + 1 :]))), strict=True
    )
    return axes, (*ix.unflatten(before, shape[:axis]), own, *ix.unflatten(after, shape[axis + 1 :]))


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


@own_kernels.register
def _(op: ops.Fourier, memory: Memory, out: Indexable, *parts: Indexable) -> list[Sketch]:
    (before, step, after), point = _around(op.axis, parts[0].shape)
    place, frequency = ix.variable("f", out.shape[op.axis])
    first_part = ix.flatten((*replaced(point, op.axis, frequency), ix.ZERO)[: len(out.shape)], out.shape)
    *outer, line = (before,) if after.extent == ONE else (before, after)
    together = ix.size(dims.minimum(line.extent.as_dim(), MOST_LANES))
    terms = result(out.dtype, first_part), tuple(part[point] for part in parts), together
    return [Sketch(Fourier.of, (op.kind, tuple(outer), line, step, place, *terms))]


def check(condition: Indexable) -> Sketch:
    var, _, point = all_points(condition, "k")
    return Sketch(_verify, (Fold("min", [var], condition[point]),))


def _verify(condition: Expr) -> Kernel:
    return Verify(split_folds(condition))
