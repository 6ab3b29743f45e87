"""Kernels that are one nest of loops around an expression."""

from __future__ import annotations

from dataclasses import dataclass

from fxlower.executors.native import arithmetic
from fxlower.executors.native.builder import Variable
from fxlower.executors.native.emitter import COMBINERS, Emitter, RowMemory
from fxlower.executors.native.expr import Expr, Fold, Load, Row, contiguity, literal, split_axis, split_folds
from fxlower.executors.native.index import ONE, Index, Var, product, total
from fxlower.executors.native.kernel import Kernel, Worker
from fxlower.executors.native.terms import Term, find, walk
from fxlower.ir import DType
from fxlower.ops import identity
from fxlower.ops.reduction import Reducer

_SMALLEST_SHARED_WORK = 1 << 15
"""Elements times operations. Below this, meeting the other threads costs more than their help saves."""
_GRANULE = 64


@dataclass(frozen=True)
class Loop(Kernel):
    """out = value, at every point of the axes."""

    axes: tuple[Var, ...]
    out: Load
    value: Expr
    combine: str | None = None
    """For a scatter: "replace", or the function that merges the value with what is there. Points may then collide."""

    @staticmethod
    def over(var: Var, out: Load, value: Expr, combine: str | None = None, row: Index = ONE) -> Loop:
        """If the value holds rows, their length must be given: the nest is cut there first."""
        axes, (_, out, value) = split_axis(var, [var.index // row, out, split_folds(value)])
        return Loop(axes, out, value, combine)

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
        memory, start = {}, worker.scratch.to("i8")
        for row in find(Row, [self.value]):
            memory[RowMemory(row)] = start.address
            start += em.index(_row_bytes(row))
        is_vectorised = self._is_vectorised
        first, last = worker.share(em.index(self._points), _GRANULE if is_vectorised else 1)
        with (
            em.bind(memory),  # type: ignore[arg-type]
            em.nest(self.axes, first, last, [self.out.offset, self.value]) as span,
            em.vectors(span) if is_vectorised else em.steps(span),
        ):
            merged = self.value if self.combine in (None, "replace") else self.out.map(self.combine, self.value)
            em.store(self.out, em(merged))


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
