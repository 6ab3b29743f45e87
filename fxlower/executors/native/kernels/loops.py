"""Kernels that are one nest of loops around an expression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fxlower.executors.native.codegen import arithmetic
from fxlower.executors.native.codegen.evaluator import Evaluator, RowMemory
from fxlower.executors.native.codegen.function import Register, concatenate
from fxlower.executors.native.expr.elements import (
    LONGEST_SHUFFLED_STRIDE,
    CachedRow,
    Expr,
    Fold,
    Guard,
    Load,
    contiguity,
    split_axis,
    split_folds,
)
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Lookup, Var, number, product, total, unflatten
from fxlower.executors.native.expr.terms import Rewriter, Term, find, walk
from fxlower.executors.native.kernels import tuning
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.executors.native.kernels.tasks import (
    Block,
    Worker,
)
from fxlower.executors.native.micro.transpose import transposed
from fxlower.ir import DType


@dataclass(frozen=True)
class Loop(Kernel):
    """out = value, at every point of the axes."""

    axes: tuple[Var, ...]
    out: Load
    value: Expr

    @property
    def work(self) -> Index:
        return loop_work(self._points, self.value)

    @property
    def scratch_bytes(self) -> Sequence[Index]:
        return [row.bytes for row in find(CachedRow, [self.value])]

    @property
    def _points(self) -> Index:
        return product(axis.extent for axis in self.axes)

    @property
    def _is_vectorised(self) -> bool:
        """Along the innermost axis. Otherwise reductions are vectorised along their own."""
        inner = self.axes[-1]
        if self.out.offset.stride(inner) != ONE or any(inner in row.variables for row in find(CachedRow, [self.value])):
            return False
        folds = [fold for fold in find(Fold, [self.value]) if inner in fold.variables]
        return all(contiguity(fold, inner) >= min(contiguity(fold.body, fold.axes[-1]), 0) for fold in folds)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        buffers = zip(find(CachedRow, [self.value]), worker.scratch, strict=True)
        memory: dict[Term, Register] = {RowMemory(row): buffer.address for row, buffer in buffers}
        inner, is_vectorised = self.axes[-1], self._is_vectorised
        is_wide = (
            any(inner in fold.variables for fold in find(Fold, [self.value]))
            and (inner.extent.constant or 0) >= tuning.SHORTEST_WIDE_LOOP
        )
        with (
            worker.ranges(ev.index(self._points), ev.index(self._task_points)) as own,
            ev.bind(memory),
            ev.streaming(self.axes[0]),
            ev.nest(self.axes, own.start, own.stop, [self.out.offset, self.value]) as span,
            ev.vectors(span, wide=is_wide) if is_vectorised else ev.steps(span),
        ):
            ev.store(self.out, ev(self.value))

    @property
    def _task_points(self) -> Index:
        """A row is not cut if each of its parts would reduce it all again."""
        inner = self.axes[-1]
        if any(inner not in fold.variables for fold in find(Fold, [self.value])):
            return inner.extent
        return number(tuning.LOOP_TASK_ELEMENTS) if self._is_vectorised else ONE


@dataclass(frozen=True)
class InterleavingLoop(Kernel):
    """For innermost axes too short to fill a vector: they are unrolled, and the lanes run along the one before."""

    axes: tuple[Var, ...]
    out: Load
    values: tuple[Expr, ...]

    @property
    def work(self) -> Index:
        return loop_work(product(axis.extent for axis in self.axes) * len(self.values), self.values[0])

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        count, points = len(self.values), ev.index(product(axis.extent for axis in self.axes))
        with (
            worker.ranges(points, tuning.LOOP_TASK_ELEMENTS) as own,
            ev.streaming(self.axes[0]),
            ev.nest(self.axes, own.start, own.stop, [self.out.offset, *self.values]) as span,
            ev.vectors(span),
        ):
            order = range(count * ev.lanes)
            together = concatenate([ev(value).splat(ev.lanes) for value in self.values])
            mask = None if ev.mask is None else ev.mask.shuffle([n // count for n in order])
            mixed = together.shuffle([n % count * ev.lanes + n // count for n in order])
            ev.fetch_ahead(ev.address(self.out), self.out.offset, count)
            ev.address(self.out).store(arithmetic.in_memory(mixed), mask)


@dataclass(frozen=True)
class TransposingLoop(Kernel):
    """For loads that are consecutive along another axis than the result. It works in squares, and transposes them."""

    outer: tuple[Var, ...]
    across: Var
    inner: Var
    out: Load
    value: Expr
    crossed: tuple[Load, ...]

    @property
    def work(self) -> Index:
        return loop_work(product(axis.extent for axis in (*self.outer, self.across, self.inner)), self.value)

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        fn, lanes = ev.fn, ev.fn.isa.lanes
        height, width = ev.index(self.across.extent), ev.index(self.inner.extent)
        shape = [ev.index(axis.extent) for axis in self.outer]
        bands, strips = height.ceil_div(tuning.PATCH_SIDE), width.ceil_div(tuning.PATCH_SIDE)
        patches = bands * strips
        for extent in shape:
            patches *= extent
        with worker.tasks(patches) as own, fn.loop(own.start, own.stop) as patch:
            left, top, rest = (
                patch % strips * tuning.PATCH_SIDE,
                patch // strips % bands * tuning.PATCH_SIDE,
                patch // strips // bands,
            )
            place: dict[Term, Register] = {}
            for axis, extent in zip(reversed(self.outer), reversed(shape), strict=True):
                place[axis], rest = rest % extent, rest // extent
            with (
                ev.bind(place, [self.value]),
                fn.blocks(top, height.min(top + tuning.PATCH_SIDE), lanes) as rows,
                fn.blocks(left, width.min(left + tuning.PATCH_SIDE), lanes) as columns,
            ):
                self._emit_square(ev, Block(*rows), Block(*columns))

    def _emit_square(self, ev: Evaluator, rows: Block, columns: Block) -> None:
        fn, lanes = ev.fn, ev.fn.isa.lanes
        squares = [fn.allocate(arithmetic.MEMORY[load.dtype], lanes * lanes) for load in self.crossed]
        for load, square in zip(self.crossed, squares, strict=True):
            lines, mask = [], _mask(self.across, rows)
            for n in range(lanes):  # A ragged square repeats its last column.
                with ev.bind({self.across: rows.start, self.inner: columns.start + (columns.length - 1).min(n)}):
                    lines.append(ev.address(load).load(lanes, mask))
                    (ev.address(load) + tuning.SQUARES_AHEAD * lanes).prefetch(locality=2)
            for n, line in enumerate(transposed(lines)):
                (square + n * lanes).store(line)
        with fn.loop(0, rows.length) as row, ev.bind({self.across: rows.start + row}):
            loaded: dict[Term, Register] = {
                load: (square + row * lanes).load(lanes) for load, square in zip(self.crossed, squares, strict=True)
            }
            with ev.vector(self.inner, columns.start, _mask(self.inner, columns)), ev.bind(loaded):
                (ev.address(self.out) + tuning.SQUARES_AHEAD * lanes).prefetch(locality=2)
                ev.store(self.out, ev(self.value))


def _mask(axis: Var, steps: Block) -> Register | None:
    fn, extent = steps.length.fn, axis.extent.constant
    return None if extent and extent % fn.isa.lanes == 0 else fn.first_lanes(steps.length)


def loop_over(var: Var, out: Load, value: Expr, row: Index = ONE) -> Kernel:
    """The kernel that stores the value for each `var`. If it holds rows, the nest is first cut at their length."""
    axes, (_, out, value) = split_axis(var, [var.index // row, out, split_folds(value)])
    *others, inner = axes
    if not others or out.offset.stride(inner) != ONE or find(Fold, [value]):
        return Loop(axes, out, value)
    for cut in range(1, len(axes)):
        count = product(axis.extent for axis in axes[cut:]).constant
        if count is not None and count <= LONGEST_SHUFFLED_STRIDE and out.offset.stride(axes[cut - 1]) == number(count):
            points = (unflatten(number(n), tuple(axis.extent for axis in axes[cut:])) for n in range(count))
            places = [Rewriter(dict[Term, Term](zip(axes[cut:], point, strict=True)).get) for point in points]
            return InterleavingLoop(axes[:cut], places[0](out), tuple(place(value) for place in places))
    guarded = set(find(Load, find(Guard, [value])))
    gathered = [
        load
        for load in find(Load, [value])
        if contiguity(load, inner) < 0
        and load not in guarded
        and load.dtype is not DType.BOOL
        and not find(Lookup, [load])
    ]
    for across in others:
        crossed = tuple(load for load in gathered if load.offset.stride(across) == ONE)
        if 0 < len(crossed) <= tuning.MOST_CROSSED_LOADS and across.extent.constant not in range(8):
            return TransposingLoop(tuple(axis for axis in others if axis != across), across, inner, out, value, crossed)
    return Loop(axes, out, value)


@dataclass(frozen=True)
class Copy(Kernel):
    """Fills a scatter's result with its data, unless the two are the same memory."""

    loop: Loop

    @property
    def work(self) -> Index:
        return self.loop.work

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        assert isinstance(self.loop.value, Load)
        with ev.bind(dict.fromkeys(self.loop.axes, ev.fn.integer(0))):
            is_elsewhere = ev.address(self.loop.out).address.ne(ev.address(self.loop.value).address)
        with ev.fn.when(is_elsewhere):
            self.loop.emit_body(ev, worker)


@dataclass(frozen=True)
class Verify(Kernel):
    """Stops the run unless the condition holds."""

    condition: Expr

    @property
    def work(self) -> Index:
        return ZERO

    def emit_body(self, ev: Evaluator, worker: Worker) -> None:
        with ev.streaming(Var("check", ONE)), ev.fn.when(~ev(self.condition)):
            worker.fail()


def loop_work(points: Index, value: Term) -> Index:
    folds = [fold for fold in find(Fold, [value]) if len(fold.variables) == len(value.variables)]
    repeats = (product(axis.extent for axis in fold.axes) for fold in folds if not find(CachedRow, [value]))
    return points * total([ONE, *repeats]) * (tuning.ELEMENT_WORK * sum(isinstance(each, Expr) for each in walk(value)))
