"""Kernels that are one nest of loops around an expression."""

from __future__ import annotations

from dataclasses import dataclass

from fxlower.executors.native.codegen import arithmetic
from fxlower.executors.native.codegen.evaluator import COMBINERS, Emitter, RowMemory
from fxlower.executors.native.codegen.function import Value, Variable, concatenate
from fxlower.executors.native.expr.elements import (
    LONGEST_SHUFFLED_STRIDE,
    Expr,
    Fold,
    Guard,
    Load,
    Row,
    contiguity,
    literal,
    split_axis,
    split_folds,
    substitute,
)
from fxlower.executors.native.expr.index import ONE, ZERO, Index, Lookup, Var, number, product, total
from fxlower.executors.native.expr.terms import Term, find, walk
from fxlower.executors.native.kernels.kernel import Kernel, Worker
from fxlower.executors.native.kernels.packing import Block
from fxlower.executors.native.micro.gemm import transposed
from fxlower.ir import DType
from fxlower.ops import identity
from fxlower.ops.reduction import Reducer

_SMALLEST_SHARED_WORK = 1 << 15
"""Elements times operations. Below this, meeting the other threads costs more than their help saves."""
_GRANULE = 64
_PATCH = 64
"""The side of the patches in which a transposition uses up each page and cache line that it touches."""
_MOST_CROSSED_LOADS = 4


@dataclass(frozen=True)
class Loop(Kernel):
    """out = value, at every point of the axes."""

    axes: tuple[Var, ...]
    out: Load
    value: Expr
    combine: str | None = None
    """For a scatter: "replace", or the function that merges the value with what is there. Points may then collide."""

    @property
    def is_serial(self) -> bool:
        return self.combine is not None or _is_small(self._points, self.value)

    @property
    def scratch_bytes(self) -> Index:
        return total(map(_row_bytes, find(Row, [self.value])))

    @property
    def _points(self) -> Index:
        return product(axis.extent for axis in self.axes)

    @property
    def _is_vectorised(self) -> bool:
        """Along the innermost axis. Otherwise reductions are vectorised along their own."""
        inner = self.axes[-1]
        if self.out.offset.stride(inner) != ONE or any(inner in row.variables for row in find(Row, [self.value])):
            return False
        folds = [fold for fold in find(Fold, [self.value]) if inner in fold.variables]
        return all(contiguity(fold, inner) >= min(contiguity(fold.body, fold.axes[-1]), 0) for fold in folds)

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        memory: dict[Term, Value] = {}
        start = worker.scratch.to("i8")
        for row in find(Row, [self.value]):
            memory[RowMemory(row)] = start.address
            start += em.index(_row_bytes(row))
        inner, is_vectorised = self.axes[-1], self._is_vectorised
        is_wide = (
            any(inner in fold.variables for fold in find(Fold, [self.value])) and (inner.extent.constant or 0) >= 256
        )
        first, last = worker.share(em.index(self._points), _GRANULE if is_vectorised else 1)
        with (
            em.bind(memory),
            em.nest(self.axes, first, last, [self.out.offset, self.value]) as span,
            em.vectors(span, wide=is_wide) if is_vectorised else em.steps(span),
        ):
            merged = self.value if self.combine in (None, "replace") else self.out.map(self.combine, self.value)
            em.store(self.out, em(merged))


@dataclass(frozen=True)
class InterleavingLoop(Kernel):
    """For an innermost axis too short to fill a vector: it is unrolled, and the lanes run along the one before."""

    axes: tuple[Var, ...]
    out: Load
    values: tuple[Expr, ...]

    @property
    def is_serial(self) -> bool:
        return _is_small(product(axis.extent for axis in self.axes) * len(self.values), self.values[0])

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        count, points = len(self.values), em.index(product(axis.extent for axis in self.axes))
        with (
            em.nest(self.axes, *worker.share(points, _GRANULE), [self.out.offset, *self.values]) as span,
            em.vectors(span),
        ):
            order = range(count * em.lanes)
            together = concatenate([em(value).splat(em.lanes) for value in self.values])
            mask = None if em.mask is None else em.mask.shuffle([n // count for n in order])
            mixed = together.shuffle([n % count * em.lanes + n // count for n in order])
            em.address(self.out).store(arithmetic.in_memory(mixed), mask)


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
    def is_serial(self) -> bool:
        return _is_small(product(axis.extent for axis in (*self.outer, self.across, self.inner)), self.value)

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        fn, lanes = em.fn, em.fn.target.lanes
        height, width = em.index(self.across.extent), em.index(self.inner.extent)
        shape = [em.index(axis.extent) for axis in self.outer]
        bands, strips = height.ceil_div(_PATCH), width.ceil_div(_PATCH)
        patches = bands * strips
        for extent in shape:
            patches *= extent
        with fn.loop(*worker.share(patches)) as patch:
            left, top, rest = patch % strips * _PATCH, patch // strips % bands * _PATCH, patch // strips // bands
            place: dict[Term, Value] = {}
            for axis, extent in zip(reversed(self.outer), reversed(shape), strict=True):
                place[axis], rest = rest % extent, rest // extent
            with (
                em.bind(place, [self.value]),
                fn.blocks(top, height.min(top + _PATCH), lanes) as rows,
                fn.blocks(left, width.min(left + _PATCH), lanes) as columns,
            ):
                self._emit_square(em, Block(*rows), Block(*columns))

    def _emit_square(self, em: Emitter, rows: Block, columns: Block) -> None:
        fn, lanes = em.fn, em.fn.target.lanes
        squares = [fn.allocate(arithmetic.MEMORY[load.dtype], lanes * lanes) for load in self.crossed]
        for load, square in zip(self.crossed, squares, strict=True):
            lines, mask = [], fn.first_lanes(rows.length)
            for n in range(lanes):  # A ragged square repeats its last column.
                with em.bind({self.across: rows.start, self.inner: columns.start + (columns.length - 1).min(n)}):
                    lines.append(em.address(load).load(lanes, mask))
            for n, line in enumerate(transposed(lines)):
                (square + n * lanes).store(line)
        with fn.loop(0, rows.length) as row, em.bind({self.across: rows.start + row}):
            loaded: dict[Term, Value] = {
                load: (square + row * lanes).load(lanes) for load, square in zip(self.crossed, squares, strict=True)
            }
            with em.vector(self.inner, columns.start, fn.first_lanes(columns.length)), em.bind(loaded):
                em.store(self.out, em(self.value))


def loop_over(var: Var, out: Load, value: Expr, combine: str | None = None, row: Index = ONE) -> Kernel:
    """The kernel that stores the value for each `var`. If it holds rows, the nest is first cut at their length."""
    axes, (_, out, value) = split_axis(var, [var.index // row, out, split_folds(value)])
    *others, inner = axes
    if combine is not None or not others or out.offset.stride(inner) != ONE or find(Fold, [value]):
        return Loop(axes, out, value, combine)
    count = inner.extent.constant
    if count is not None and count <= LONGEST_SHUFFLED_STRIDE and out.offset.stride(others[-1]) == inner.extent:
        values = tuple(substitute(value, inner, number(n)) for n in range(count))
        return InterleavingLoop(tuple(others), substitute(out, inner, ZERO), values)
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
        if 0 < len(crossed) <= _MOST_CROSSED_LOADS and across.extent.constant not in range(8):
            return TransposingLoop(tuple(axis for axis in others if axis != across), across, inner, out, value, crossed)
    return Loop(axes, out, value)


@dataclass(frozen=True)
class Copy(Kernel):
    """Fills a scatter's result with its data, unless the two are the same memory."""

    loop: Loop

    @property
    def is_serial(self) -> bool:
        return self.loop.is_serial

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        assert isinstance(self.loop.value, Load)
        with em.bind(dict.fromkeys(self.loop.axes, em.fn.integer(0))):
            is_elsewhere = em.address(self.loop.out).address.ne(em.address(self.loop.value).address)
        with em.fn.when(is_elsewhere):
            self.loop.emit_body(em, worker)


@dataclass(frozen=True)
class Verify(Kernel):
    """Stops the run unless the condition holds."""

    condition: Expr

    @property
    def is_serial(self) -> bool:
        return True

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        with em.fn.when(~em(self.condition)):
            worker.failed.store(em.fn.integer(1))


@dataclass(frozen=True)
class RunningTotal(Kernel):
    """out = the inclusive scan of value along `step`, for each `line`."""

    kind: Reducer
    line: Var
    step: Var
    out: Load
    value: Expr

    @property
    def is_serial(self) -> bool:
        return _is_small(self.line.extent * self.step.extent, self.value)

    def emit_body(self, em: Emitter, worker: Worker) -> None:
        dtype = DType.F64 if self.value.dtype.is_float else self.value.dtype
        with em.nest([self.line], *worker.share(em.index(self.line.extent)), []) as lines, em.steps(lines):
            running = Variable(em(literal(identity(self.kind, dtype), dtype)))
            with em.whole_nest([self.step], [self.out.offset]) as span, em.steps(span):
                element = em(self.value.cast(dtype))
                running.set(arithmetic.apply(COMBINERS[self.kind], dtype, dtype, running.get(), element))
                em.store(self.out, arithmetic.cast(running.get(), dtype, self.out.dtype))


def _row_bytes(row: Row) -> Index:
    return row.axis.extent * row.body.dtype.itemsize


def _is_small(points: Index, value: Term) -> bool:
    folds = [fold for fold in find(Fold, [value]) if len(fold.variables) == len(value.variables)]
    repeats = (product(axis.extent for axis in fold.axes) for fold in folds if not find(Row, [value]))
    work = (points * total([ONE, *repeats])).constant
    return work is not None and work * sum(isinstance(term, Expr) for term in walk(value)) < _SMALLEST_SHARED_WORK
