"""Element expressions: what a kernel computes at one point of its loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from fxlower.executors.native.expr.index import ONE, Division, Index, Point, Var, variable
from fxlower.executors.native.expr.terms import Rewriter, Term, find
from fxlower.ir import Array, DType
from fxlower.ops import FUNCTIONS
from fxlower.ops.reduction import Reducer

T = TypeVar("T", bound=Term)

LONGEST_SHUFFLED_STRIDE = 4
"""Up to this stride a vector is loaded whole and then thinned out, which is faster than a gather."""
SHUFFLED_STRIDES = -1, *range(1, LONGEST_SHUFFLED_STRIDE + 1)


class Expr(Term):
    dtype: DType

    def map(self, function: str, *others: Expr | float) -> Expr:
        """Apply an elementwise function. Numbers take this expression's dtype."""
        operands = [self, *(x if isinstance(x, Expr) else literal(x, self.dtype) for x in others)]
        gives_bool = function in FUNCTIONS and FUNCTIONS[function].gives_bool
        return Apply(function, DType.BOOL if gives_bool else self.dtype, operands)

    def cast(self, dtype: DType) -> Expr:
        return self if dtype is self.dtype else Apply("cast", dtype, [self])

    def widened(self) -> Expr:
        return self.cast(self.dtype.widened)

    def where(self, then: Expr, otherwise: Expr) -> Expr:
        return Apply("where", then.dtype, [self, then, otherwise])

    def __add__(self, other: Expr | float) -> Expr:
        return self.map("add", other)

    def __sub__(self, other: Expr | float) -> Expr:
        return self.map("sub", other)

    def __mul__(self, other: Expr | float) -> Expr:
        return self.map("mul", other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self.map("div", other)


class Literal(Expr):
    def __init__(self, scalar: Array) -> None:
        self.dtype = DType.of(scalar)
        self.bits = int.from_bytes(scalar.tobytes(), "little")
        self._text = f"{scalar.item()}" if scalar == scalar else f"nan{self.bits:x}"
        self._identify()

    def spell(self, parts: Sequence[str]) -> str:
        return f"{self._text}:{self.dtype}"


def literal(value: float, dtype: DType) -> Literal:
    with np.errstate(over="ignore"):
        return Literal(np.array(value, dtype.numpy))


TRUE, FALSE = literal(True, DType.BOOL), literal(False, DType.BOOL)


class Read(Expr):
    """An element of a graph value. Scheduling turns it into a load, or into the value's own expression."""

    def __init__(self, value: int, dtype: DType, point: Point) -> None:
        self.value, self.dtype, self.point = value, dtype, point
        self._identify(point)

    def spell(self, parts: Sequence[str]) -> str:
        return f"%{self.value}{''.join(parts)}"


class Load(Expr):
    """An element of one of the kernel's buffers, which are numbered in order of first use, after the one written."""

    def __init__(self, buffer: int, dtype: DType, offset: Index) -> None:
        self.buffer, self.dtype, self.offset = buffer, dtype, offset
        self._identify([offset])

    def spell(self, parts: Sequence[str]) -> str:
        return f"b{self.buffer}:{self.dtype}{parts[0]}"

    def rebuild(self, parts: Sequence[Index]) -> Load:
        return Load(self.buffer, self.dtype, parts[0])


class Position(Expr):
    """An index, as an i64."""

    dtype = DType.I64

    def __init__(self, index: Index) -> None:
        self.index = index
        self._identify([index])

    def spell(self, parts: Sequence[str]) -> str:
        return f"i64{parts[0]}"

    def rebuild(self, parts: Sequence[Index]) -> Expr:
        return Position(parts[0])


class Within(Expr):
    """Whether 0 <= index < extent."""

    dtype = DType.BOOL

    def __init__(self, index: Index, extent: Index) -> None:
        self.index, self.extent = index, extent
        self._identify([index, extent])

    def spell(self, parts: Sequence[str]) -> str:
        return f"within({parts[0]}, {parts[1]})"

    def rebuild(self, parts: Sequence[Index]) -> Expr:
        index, extent = parts
        is_outside = (-index - 1).non_negative or (index - extent).non_negative
        return TRUE if index.is_within(extent) else FALSE if is_outside else Within(index, extent)


class Apply(Expr):
    def __init__(self, function: str, dtype: DType, operands: Sequence[Expr]) -> None:
        self.function, self.dtype, self.operands = function, dtype, tuple(operands)
        self._identify(operands)

    def spell(self, parts: Sequence[str]) -> str:
        return f"{self.function}:{self.dtype}({', '.join(parts)})"

    def rebuild(self, parts: Sequence[Expr]) -> Expr:
        if self.function == "and" and not {TRUE, FALSE}.isdisjoint(parts):
            return FALSE if FALSE in parts else parts[parts[0] == TRUE]
        return Apply(self.function, self.dtype, parts)


class Guard(Expr):
    """Like `where`, but the side that is not chosen touches no memory."""

    def __init__(self, condition: Expr, then: Expr, otherwise: Expr) -> None:
        self.condition, self.then, self.otherwise, self.dtype = condition, then, otherwise, then.dtype
        self._identify([condition, then, otherwise])

    def spell(self, parts: Sequence[str]) -> str:
        return f"guard({', '.join(parts)})"

    def rebuild(self, parts: Sequence[Expr]) -> Expr:
        return guarded(*parts)


def guarded(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return then if condition == TRUE else otherwise if condition == FALSE else Guard(condition, then, otherwise)


def lies_within(point: Sequence[Index], shape: Sequence[Index]) -> Expr:
    tests: list[Expr] = [Within(*each) for each in zip(point, shape, strict=True) if not each[0].is_within(each[1])]
    return functools.reduce(lambda a, b: a.map("and", b), tests) if tests else TRUE


def bounded(point: Sequence[Index], shape: Sequence[Index], inside: Expr, outside: Expr) -> Expr:
    """`inside` where the point lies within the shape."""
    return guarded(lies_within(point, shape), inside, outside)


class Fold(Expr):
    """A reduction over loops of its own."""

    def __init__(self, kind: Reducer, axes: Sequence[Var], body: Expr) -> None:
        self.kind, self.axes, self.body, self.dtype = kind, tuple(axes), body, body.dtype
        self._identify([body, *axes])
        self.variables -= set(axes)

    def spell(self, parts: Sequence[str]) -> str:
        return f"{self.kind}({parts[0]} for {', '.join(parts[1:])})"

    def rebuild(self, parts: Sequence[Any]) -> Expr:
        return Fold(self.kind, parts[1:], parts[0])


class CachedRow(Term):
    """A row that is computed once into the thread's scratch memory, for an op that passes over it several times."""

    def __init__(self, axis: Var, body: Expr) -> None:
        self.axis, self.body = axis, body
        self._identify([body, axis])
        self.variables -= {axis}

    def spell(self, parts: Sequence[str]) -> str:
        return f"row({parts[0]} for {parts[1]})"

    def rebuild(self, parts: Sequence[Any]) -> CachedRow:
        return CachedRow(parts[1], parts[0])

    @property
    def bytes(self) -> Index:
        return self.axis.extent * self.body.dtype.itemsize

    def __getitem__(self, index: Index) -> Expr:
        return substitute(self.body, self.axis, index) if isinstance(self.body, Load) else Recall(self, index)


class Recall(Expr):
    def __init__(self, row: CachedRow, index: Index) -> None:
        self.row, self.index, self.dtype = row, index, row.body.dtype
        self._identify([row, index])

    def spell(self, parts: Sequence[str]) -> str:
        return f"recall({parts[0]}, {parts[1]})"

    def rebuild(self, parts: Sequence[Any]) -> Expr:
        row: CachedRow = parts[0]
        return row[parts[1]]


class Accumulator(Expr):
    """In an epilogue, the product's element. It lists the variables of its place so that it is not hoisted."""

    def __init__(self, place: Index, dtype: DType = DType.F32) -> None:
        self.dtype = dtype
        self._identify([place])

    def spell(self, parts: Sequence[str]) -> str:
        return f"product:{self.dtype}{parts[0]}"

    def rebuild(self, parts: Sequence[Index]) -> Expr:
        return Accumulator(parts[0], self.dtype)


def substitute(term: T, var: Var, index: Index) -> T:
    return Rewriter(lambda each: index if each == var else None if var in each.variables else each)(term)


def split_axis(var: Var, terms: Sequence[Any]) -> tuple[tuple[Var, ...], list[Any]]:
    """Turn one loop into a nest wherever that removes a division of its variable."""
    for division in find(Division, terms):
        count = var.extent.exact_quotient(division.divisor)
        if division.dividend == var.index and count is not None and ONE not in (count, division.divisor):
            outer, outer_index = variable(var.name + "0", count)
            inner, inner_index = variable(var.name + "1", division.divisor)
            terms = [substitute(term, var, outer_index * division.divisor + inner_index) for term in terms]
            outer_axes, terms = split_axis(outer, terms)
            inner_axes, terms = split_axis(inner, terms)
            return outer_axes + inner_axes, terms
    return (var,), list(terms)


def split_folds(term: T) -> T:
    """Apply `split_axis` to the loops of every reduction."""

    def rule(fold: Term) -> Term | None:
        if not isinstance(fold, Fold):
            return None
        axes: tuple[Var, ...] = ()
        body = rewrite(fold.body)
        for var in fold.axes:
            nest, (body,) = split_axis(var, [body])
            axes += nest
        return Fold(fold.kind, axes, body)

    rewrite = Rewriter(rule)
    return rewrite(term)


def contiguity(term: Term, var: Var) -> int:
    """How well the loads suit vectors along `var`: consecutive ones count for it, gathered ones far more against."""
    strides = [load.offset.stride(var) for load in find(Load, [term]) if var in load.variables]
    return sum(1 if stride is not None and stride.constant in SHUFFLED_STRIDES else -8 for stride in strides)
