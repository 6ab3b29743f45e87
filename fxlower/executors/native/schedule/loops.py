"""Picks the kind of loop that stores an expression fastest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fxlower.executors.native.codegen.evaluator import WIDE
from fxlower.executors.native.codegen.isa import MOST_LANES
from fxlower.executors.native.expr.elements import (
    FALSE,
    LONGEST_SHUFFLED_STRIDE,
    TRUE,
    Expr,
    Fold,
    Guard,
    Load,
    Within,
    contiguity,
    split_axis,
    split_folds,
)
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Lookup, Var, number, product, unflatten
from fxlower.executors.native.expr.terms import Rewriter, Term, find, walk
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Choice, Kernel
from fxlower.executors.native.kernels.loops import InterleavingLoop, Loop, Segment, SegmentedLoop
from fxlower.executors.native.kernels.transposing import TransposingLoop
from fxlower.ir import DType


def loop_over(var: Var, out: Load, value: Expr, row: Index = ONE) -> Kernel:
    """The kernel that stores the value for each `var`. If it holds rows, the nest is first cut at their length."""
    axes, (_, out, value) = split_axis(var, [var.index // row, out, split_folds(value)])
    if find(Fold, [value]):
        return _reducing(axes, out, value)
    if len(axes) == 1 or out.offset.stride(axes[-1]) != ONE:
        return Loop(axes, out, value)
    kinds = _interleaving, _transposing, _segmented
    return next(filter(None, (kind(axes, out, value) for kind in kinds)), Loop(axes, out, value))


def _reducing(axes: tuple[Var, ...], out: Load, value: Expr) -> Kernel:
    """Where each lane has a reduction of its own, wide vectors hide its latency, and read longer runs of memory."""
    inner, narrow, wide = axes[-1], Loop(axes, out, value), Loop(axes, out, value, is_wide=True)
    is_looked_up = any(inner in each.variables for each in find(Lookup, [value]))
    if is_looked_up or not (narrow.is_vectorised and any(inner in fold.variables for fold in find(Fold, [value]))):
        return narrow
    if inner.extent.constant is None:
        return Choice(inner.extent, tuning.SHORTEST_WIDE_LOOP - 1, narrow, wide)
    wastes_little = (
        inner.extent.constant >= tuning.SHORTEST_WIDE_LOOP or inner.extent.constant % (WIDE * MOST_LANES) == 0
    )
    return wide if wastes_little else narrow


def _interleaving(axes: tuple[Var, ...], out: Load, value: Expr) -> Kernel | None:
    for cut in range(1, len(axes)):
        extents = tuple(axis.extent for axis in axes[cut:])
        count = product(extents).constant
        if count is not None and count <= LONGEST_SHUFFLED_STRIDE and out.offset.stride(axes[cut - 1]) == number(count):
            points = (unflatten(number(n), extents) for n in range(count))
            places = [Rewriter(dict[Term, Term](zip(axes[cut:], point, strict=True)).get) for point in points]
            return InterleavingLoop(axes[:cut], places[0](out), tuple(place(value) for place in places))
    return None


def _transposing(axes: tuple[Var, ...], out: Load, value: Expr) -> Kernel | None:
    """Loads are transposed if they can be read in whole squares. Otherwise the whole value may be."""
    *others, inner = axes
    guarded = set(find(Load, find(Guard, [value])))
    gathered = [load for load in find(Load, [value]) if contiguity(load, inner) < 0]
    plain = [x for x in gathered if x not in guarded and x.dtype is not DType.BOOL and not find(Lookup, [x])]
    for across in (axis for axis in others if axis.extent.constant not in range(tuning.SHORTEST_CROSSED_AXIS)):
        crossed: Sequence[Expr] = [load for load in plain if load.offset.stride(across) == ONE]
        is_better_across = any(load.offset.stride(across) == ONE for load in gathered if load not in plain)
        if is_better_across and contiguity(value, across) > 0 and value.dtype is not DType.BOOL:
            crossed = [value]
        if 0 < len(crossed) <= tuning.MOST_CROSSED_LOADS:
            outer = tuple(axis for axis in others if axis != across)
            return TransposingLoop(outer, across, inner, out, value, tuple(crossed))
    return None


def _segmented(axes: tuple[Var, ...], out: Load, value: Expr) -> Kernel | None:
    """The innermost axis is cut wherever a test of its place changes, if those cuts are known to be in order."""
    inner, ranges = axes[-1], dict[Term, tuple[Index, Index]]()
    for test in find(Within, [value]):
        if test.index.stride(inner) == ONE and not (start := inner.index - test.index).variables:
            ranges[test] = start, start + test.extent
    cuts = list(dict.fromkeys(itertools.chain(*ranges.values())))
    cuts = sorted(cuts, key=lambda cut: sum((cut - other).non_negative for other in cuts))
    if not cuts or not all((later - earlier).non_negative for earlier, later in itertools.pairwise(cuts)):
        return None
    segments = []
    for at, (start, stop) in enumerate(itertools.pairwise([ZERO, *cuts, inner.extent])):
        start, stop = ZERO if (-start).non_negative else start, _at_most(stop, inner.extent)
        if not (start - stop).non_negative:
            outcomes = {test: TRUE if cuts.index(a) < at <= cuts.index(b) else FALSE for test, (a, b) in ranges.items()}
            segments.append(Segment(start, stop, Rewriter(outcomes.get)(value)))
    is_small = sum(len(list(walk(each.value))) for each in segments) <= tuning.MOST_SEGMENT_TERMS
    return SegmentedLoop(axes[:-1], inner, out, tuple(segments)) if segments and is_small else None


def _at_most(index: Index, limit: Index) -> Index:
    return limit if (index - limit).non_negative else index
