"""Index arithmetic: polynomials over loop variables, sizes, quotients and remainders.

Every movement op is a map between such indices. They simplify by what is known of ranges, so that a reshape followed
by its inverse, or by a dense load, leaves no division behind.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import sympy

from fxlower.executors.native.expr.terms import Term
from fxlower.ir import Dim, Shape, dims
from fxlower.runtime.formulas import Formula

_CACHE_SIZE = 1 << 12


class Atom(Term):
    """A factor of a monomial."""

    non_negative = True

    @property
    def largest(self) -> Index:
        """An upper bound in terms of sizes. Only meaningful if `non_negative`."""
        raise NotImplementedError

    @cached_property
    def index(self) -> Index:
        return Index([((self,), 1)])


Monomial: TypeAlias = tuple[Atom, ...]


class Size(Atom):
    """The magnitude of a symbolic dim, which kernels get as an argument."""

    def __init__(self, dim: Dim) -> None:
        self.dim = dim
        self._identify()

    def spell(self, parts: Sequence[str]) -> str:
        return f"|{dims.show(self.dim)}|"

    @property
    def largest(self) -> Index:
        return self.index


class Var(Atom):
    """A loop variable, from 0 up to its extent."""

    def __init__(self, name: str, extent: Index) -> None:
        self.name, self.extent = name, extent
        self._identify([extent])
        self.variables = frozenset([self])

    def spell(self, parts: Sequence[str]) -> str:
        return f"{self.name}<{parts[0]}>"

    def rebuild(self, parts: Sequence[Index]) -> Var:
        return Var(self.name, parts[0])

    @property
    def largest(self) -> Index:
        return self.extent - 1

    @property
    def step(self) -> Index:
        """The variable as an index, which is plainly 0 if there is only one step."""
        return ZERO if self.extent == ONE else self.index


class Division(Atom):
    """Rounds towards minus infinity. The divisor is an extent: one monomial of sizes."""

    def __init__(self, dividend: Index, divisor: Index) -> None:
        self.dividend, self.divisor = dividend, divisor
        self._identify([dividend, divisor])


class Quotient(Division):
    def __init__(self, dividend: Index, divisor: Index) -> None:
        super().__init__(dividend, divisor)
        self.non_negative = dividend.non_negative

    def spell(self, parts: Sequence[str]) -> str:
        return f"div({parts[0]}, {parts[1]})"

    def rebuild(self, parts: Sequence[Index]) -> Index:
        return parts[0] // parts[1]

    @cached_property
    def largest(self) -> Index:
        largest = self.dividend.largest
        if largest.constant is not None and self.divisor.constant:
            return number(largest.constant // self.divisor.constant)
        whole, rest = (largest + 1).split(self.divisor)
        return largest if rest.terms else whole - 1


class Remainder(Division):
    def spell(self, parts: Sequence[str]) -> str:
        return f"mod({parts[0]}, {parts[1]})"

    def rebuild(self, parts: Sequence[Index]) -> Index:
        return parts[0] % parts[1]

    @property
    def largest(self) -> Index:
        return self.divisor - 1


class Lookup(Atom):
    """An index that comes from data, clamped into an axis."""

    def __init__(self, source: Term, extent: Index) -> None:
        self.source, self.extent = source, extent
        self._identify([source, extent])

    def spell(self, parts: Sequence[str]) -> str:
        return f"clamp({parts[0]}, {parts[1]})"

    def rebuild(self, parts: Sequence[Any]) -> Term:
        return Lookup(*parts)

    @property
    def largest(self) -> Index:
        return self.extent - 1


class Index(Term):
    """A sum of monomials with integer coefficients, in one canonical order."""

    parts: tuple[Atom, ...]

    def __init__(self, terms: Iterable[tuple[Monomial, int]]) -> None:
        totals: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            totals[monomial] = totals.get(monomial, 0) + coefficient
        kept = (term for term in totals.items() if term[1])
        self.terms = dict(sorted(kept, key=lambda term: [atom.key for atom in term[0]]))
        self._identify(list(dict.fromkeys(atom for monomial in self.terms for atom in monomial)))

    def spell(self, parts: Sequence[str]) -> str:
        names = dict(zip(self.parts, parts, strict=True))
        products = (
            "*".join([str(times)] * (times != 1 or not monomial) + [names[atom] for atom in monomial])
            for monomial, times in self.terms.items()
        )
        return f"[{' + '.join(products) or 0}]"

    def rebuild(self, parts: Sequence[Index | Atom]) -> Index:
        new = {old: part.index if isinstance(part, Atom) else part for old, part in zip(self.parts, parts, strict=True)}
        return total(product(new[atom] for atom in monomial) * times for monomial, times in self.terms.items())

    @property
    def constant(self) -> int | None:
        return None if self.parts else self.terms.get((), 0)

    def as_dim(self) -> Dim:
        """The index as a size of the graph. It must hold only sizes."""

        def magnitude(atom: Atom) -> Dim:
            assert isinstance(atom, Size)
            return dims.maximum(atom.dim, -atom.dim)

        return dims.normal(sum(times * math.prod(map(magnitude, atoms)) for atoms, times in self.terms.items()))

    def as_formula(self, meanings: Mapping[Size, Dim]) -> Formula:
        """Like `as_dim`, for the loader. The sizes stand for other dims than their own."""

        def magnitude(atom: Atom) -> Formula:
            assert isinstance(atom, Size)
            return "abs", dims.formula(meanings[atom])

        if self.constant is not None:
            return self.constant
        return "add", *(("mul", times, *map(magnitude, atoms)) for atoms, times in self.terms.items())

    @cached_property
    def non_negative(self) -> bool:
        return self._is_bounded and all(times > 0 for times in (-(-self).largest).terms.values())

    @cached_property
    def largest(self) -> Index:
        """An upper bound in terms of sizes, provided that no atom is negative."""
        rising = ((m, times) for m, times in self.terms.items() if times > 0 or all(isinstance(a, Size) for a in m))
        return total(product(atom.largest for atom in monomial) * times for monomial, times in rising)

    @property
    def _is_bounded(self) -> bool:
        return all(atom.non_negative for atom in self.parts)

    def is_within(self, extent: Index) -> bool:
        """Whether 0 <= self < extent is provable."""
        return self.non_negative and (extent - 1 - self.largest).non_negative

    def stride(self, var: Var) -> Index | None:
        """The change for one step of `var`; None if that varies."""
        if any(atom != var and var in atom.variables for atom in self.parts):
            return None
        return self.split(var.index)[0]

    def split(self, divisor: Index) -> tuple[Index, Index]:
        """(whole, rest), where self = whole * divisor + rest and `whole` comes from the terms that divide exactly."""
        ((factors, scale),) = divisor.terms.items()
        whole, rest = [], []
        for monomial, times in self.terms.items():
            remaining = _without(monomial, factors)
            if times % scale == 0 and len(remaining) + len(factors) == len(monomial):
                whole.append((remaining, times // scale))
            else:
                rest.append((monomial, times))
        return Index(whole), Index(rest)

    def exact_quotient(self, divisor: Index) -> Index | None:
        whole, rest = self.split(divisor)
        return None if rest.terms else whole

    def __add__(self, other: Index | int) -> Index:
        return total([self, _as_index(other)])

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __mul__(self, other: Index | int) -> Index:
        return _multiply(self, _as_index(other))

    def __floordiv__(self, divisor: Index | int) -> Index:
        return _divide(self, _as_index(divisor))[0]

    def __mod__(self, divisor: Index | int) -> Index:
        return _divide(self, _as_index(divisor))[1]


Point: TypeAlias = tuple[Index, ...]
"""An index, or an extent, for each axis."""


@lru_cache(_CACHE_SIZE)
def number(value: int) -> Index:
    return Index([((), value)])


ZERO, ONE, UNBOUNDED = number(0), number(1), number(2**62)


def _as_index(value: Index | int) -> Index:
    return number(value) if isinstance(value, int) else value


@lru_cache(_CACHE_SIZE)
def size(dim: Dim) -> Index:
    """A dim that is not negative, as one monomial: sums become opaque factors, so that extents divide each other."""
    if isinstance(dim, int):
        return number(dim)
    factors = [factor.as_base_exp() for factor in sympy.Mul.make_args(sympy.factor(dim))]
    powers = ((dims.normal(base), int(power)) for base, power in factors)
    return product(number(abs(f)) if isinstance(f, int) else Size(f).index for f, power in powers for _ in range(power))


@lru_cache(_CACHE_SIZE)
def extents(shape: Shape) -> Point:
    return tuple(map(size, shape))


def variable(name: str, extent: Index) -> tuple[Var, Index]:
    """A loop variable and the index that it stands for."""
    var = Var(name, extent)
    return var, var.step


def total(indices: Iterable[Index]) -> Index:
    return Index(term for index in indices for term in index.terms.items())


def product(indices: Iterable[Index]) -> Index:
    return math.prod(indices, start=ONE)


@lru_cache(_CACHE_SIZE)
def flatten(point: Point, shape: Point) -> Index:
    """The row-major offset of a point."""
    return _rejoin(total(index * product(shape[axis + 1 :]) for axis, index in enumerate(point)))


def strided(point: Point, strides: Shape) -> Index:
    """The offset of a point, if its axes have these strides."""
    return total(index * size(stride) for index, stride in zip(point, strides, strict=True))


@lru_cache(_CACHE_SIZE)
def unflatten(offset: Index, shape: Point) -> Point:
    if ZERO in shape:
        return (ZERO,) * len(shape)
    point: list[Index] = []
    for axis, extent in enumerate(shape):
        rest = offset // product(shape[axis + 1 :])
        is_outermost = all(outer == ONE for outer in shape[:axis])
        point.append(ZERO if extent == ONE else rest if is_outermost else rest % extent)
    return tuple(point)


@lru_cache(_CACHE_SIZE)
def reshape(point: Point, shape: Point, new_shape: Point) -> Point:
    """The same element under another shape. Axes are regrouped only as far as they must be."""
    for cut in range(1, len(shape) + 1):
        for new_cut in range(1, len(new_shape) + 1):
            is_whole = (cut, new_cut) == (len(shape), len(new_shape))
            if not is_whole and product(shape[:cut]) == product(new_shape[:new_cut]):
                outer = unflatten(flatten(point[:cut], shape[:cut]), new_shape[:new_cut])
                return outer + reshape(point[cut:], shape[cut:], new_shape[new_cut:])
    return unflatten(flatten(point, shape), new_shape)


@lru_cache(_CACHE_SIZE)
def _multiply(left: Index, right: Index) -> Index:
    return Index(
        (tuple(sorted(a + b, key=lambda atom: atom.key)), m * n)
        for a, m in left.terms.items()
        for b, n in right.terms.items()
    )


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    remaining = list(monomial)
    for factor in factors:
        if factor in remaining:
            remaining.remove(factor)
    return tuple(remaining)


@lru_cache(_CACHE_SIZE)
def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    whole, rest = dividend.split(divisor)
    if not rest.terms or rest.is_within(divisor):
        return whole, rest
    for factor in _common_factors(rest, divisor):
        coarse, fine = rest.split(factor)
        if not fine.terms or fine.is_within(factor):
            quotient, remainder = _divide(coarse, divisor.split(factor)[0])
            return whole + quotient, remainder * factor + fine
    match rest.parts:
        case [Quotient() as inner] if rest == inner.index:
            return whole + inner.dividend // (inner.divisor * divisor), Remainder(rest, divisor).index
        case [Remainder() as inner] if rest == inner.index and (count := inner.divisor.exact_quotient(divisor)):
            return whole + inner.dividend // divisor % count, inner.dividend % divisor
    return whole + Quotient(rest, divisor).index, Remainder(rest, divisor).index


def _common_factors(index: Index, divisor: Index) -> Iterator[Index]:
    ((factors, scale),) = divisor.terms.items()
    for monomial, times in index.terms.items():
        factor = Index([(_without(factors, _without(factors, monomial)), math.gcd(scale, times))])
        if factor != ONE:
            yield factor


def _rejoin(offset: Index) -> Index:
    """Undo `unflatten`: n * (x // n) + x % n is x, and n * (x // n % m) + x % n is x % (n * m)."""
    remainders = [
        (atom, Index([(_without(monomial, (atom,)), times)]))
        for monomial, times in offset.terms.items()
        for atom in monomial
        if isinstance(atom, Remainder)
    ]
    for low, scale in remainders:
        quotient, step = low.dividend // low.divisor, scale * low.divisor
        if (quotient * step).terms.items() <= offset.terms.items():
            return _rejoin(offset - quotient * step + (low.dividend - low.index) * scale)
        for high, high_scale in remainders:
            if high_scale == step and high != low and quotient % high.divisor == high.index:
                joined = low.dividend % (low.divisor * high.divisor)
                return _rejoin(offset - high.index * step + (joined - low.index) * scale)
    return offset
