"""What is known of a graph's sizes, and what must be checked at run time to keep it true."""

import copy
import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import sympy

from fxlower.ir import dims, intervals
from fxlower.ir.dims import Atom, Dim, FloorDiv, Max, Min, Shape, normal
from fxlower.ir.intervals import ANY_SIZE, Interval
from fxlower.ir.origin import Origin
from fxlower.runtime.errors import ShapeError

Relation = Literal["==", ">=", "!="]

_OPPOSITES: dict[Relation, tuple[Relation, int]] = {"==": ("!=", 0), "!=": ("==", 0), ">=": (">=", 1)}
"""What -x is compared with, and how, to refute a relation of x to 0."""
_MOST_CASE_SPLITS = 2
"""A proof that needs more is not found, which costs a run-time check and never a wrong answer."""


def comparison(left: Dim, sign: str, right: Dim) -> tuple[Dim, Relation, Dim]:
    """Any of Python's six comparisons of integers, as one of the three that can be required."""
    if sign in ("==", "!="):
        return left, "==" if sign == "==" else "!=", right
    larger, smaller = (left, right) if sign in (">", ">=") else (right, left)
    return larger, ">=", smaller + int(sign in (">", "<"))


@dataclass(frozen=True)
class SizeCheck:
    """A requirement that could not be proved. It runs as soon as its symbols are bound."""

    left: Dim
    relation: Relation
    right: Dim
    error: type[Exception]
    message: str
    origin: Origin

    def __str__(self) -> str:
        return f"{dims.show(self.left)} {self.relation} {dims.show(self.right)}"


@dataclass
class Sizes:
    """Queries (`is_*`) add nothing. Requirements (`require_*`) add a fact for the whole graph, and its check."""

    checks: list[SizeCheck] = field(default_factory=list)
    origin: Origin = field(default_factory=Origin)
    """Where the requirements now being made come from."""
    consequences: dict[Hashable, Any] = field(default_factory=dict)
    """What others have worked out from the facts. It is replaced by an empty dict whenever those change."""

    _ranges: dict[str, Interval] = field(default_factory=dict)
    _hints: dict[str, int] = field(default_factory=dict)
    _epochs: dict[str, int] = field(default_factory=dict)
    """0 for a symbol that the inputs bind; larger the later a node binds it."""
    _solved: dict[Dim, Dim] = field(default_factory=dict)
    _unsolved: dict[tuple[Relation, Dim], SizeCheck] = field(default_factory=dict)
    _pinned: dict[Dim, int] = field(default_factory=dict)
    """Products and the like that must equal a number, as a flattened image's size must before a linear layer."""
    _simplified: dict[Dim, Dim] = field(default_factory=dict)
    _counter: Iterator[int] = field(default_factory=itertools.count)

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles start with empty caches."""
        return vars(self) | {"consequences": {}, "_simplified": {}}

    def child(self) -> "Sizes":
        """The sizes for a subgraph. They know all that is known here, and what they require holds only when it runs."""
        child = copy.copy(self)
        child.checks = []
        child._ranges, child._solved, child._unsolved = dict(self._ranges), dict(self._solved), dict(self._unsolved)
        child._pinned = dict(self._pinned)
        return child

    def facts(self) -> tuple[object, ...]:
        """All that a query or a plan can depend on."""
        known = self._ranges, self._epochs, self._solved, self._pinned
        return self.checks, list(self._unsolved), *(list(each.items()) for each in known)

    def checks_data(self) -> bool:
        """Whether a requirement is on a size that a node binds, such as a mask's count."""
        return any(self._epoch(side) for each in self.checks for side in (each.left, each.right))

    def declare(self, name: str, within: Interval = ANY_SIZE, hint: int | None = None) -> Dim:
        """A symbol that the graph's inputs bind. The caller vouches for its range."""
        self._epochs.setdefault(name, 0)
        self._ranges[name] = self._ranges.get(name, within).intersect(within)
        if hint is not None:
            self._hints[name] = hint
        return dims.symbol(name)

    def fresh(self, within: Interval = ANY_SIZE, *, from_input: bool = False) -> Dim:
        """A new unnamed symbol, bound by the next node unless it is `from_input`."""
        number = next(self._counter)
        self._epochs[f"?{number}"] = 0 if from_input else number + 1
        return self.declare(f"?{number}", within)

    def hint(self, dim: Dim) -> int | None:
        """The value in the traced example, if there was one. A result that depends on it needs a `require`."""
        dim = self.simplify(dim)
        return dims.evaluate(dim, self._hints) if dims.symbols(dim) <= self._hints.keys() else None

    def simplify(self, dim: Dim) -> Dim:
        if type(dim) is int:
            return dim
        if dim not in self._simplified:
            folded = normal(dims.fold(normal(dim), self._simplify_leaf, self._simplify_step))
            self._simplified[dim] = self._pinned.get(folded, folded)
        return self._simplified[dim]

    def simplify_all(self, shape: Shape) -> Shape:
        return tuple(map(self.simplify, shape))

    def _simplify_leaf(self, leaf: int | str) -> Dim:
        return leaf if isinstance(leaf, int) else self._solved.get(dims.symbol(leaf), dims.symbol(leaf))

    def _simplify_step(self, kind: str, left: Dim, right: Dim) -> Dim:
        if kind in ("add", "mul"):
            return left + right if kind == "add" else left * right
        if kind == "floordiv":
            atom = dims.floor_div(left, right) if normal(right) != 0 else FloorDiv(left, right)
        elif self._is_non_negative(normal(left - right)):
            return right if kind == "min" else left
        elif self._is_non_negative(normal(right - left)):
            return left if kind == "min" else right
        else:
            atom = dims.minimum(left, right) if kind == "min" else dims.maximum(left, right)
        low, high = self._range(atom)
        return int(low) if low == high else self._solved.get(atom, atom)

    def range(self, dim: Dim) -> Interval:
        return self._range(self.simplify(dim))

    def _range(self, dim: Dim) -> Interval:
        def leaf(item: int | str) -> Interval:
            return Interval(item, item) if isinstance(item, int) else self._ranges.get(item, ANY_SIZE)

        return dims.fold(dim, leaf, intervals.combine)

    def is_equal(self, left: Dim, right: Dim) -> bool:
        if left == right:
            return True
        gap = self.simplify(left - right)
        return gap == 0 if isinstance(gap, int) else ("==", self._reduced(gap)) in self._unsolved

    def is_same_shape(self, left: Shape, right: Shape) -> bool:
        return len(left) == len(right) and all(map(self.is_equal, left, right))

    def is_at_least(self, left: Dim, right: Dim) -> bool:
        return self._is_non_negative(self.simplify(left - right))

    def is_different(self, left: Dim, right: Dim) -> bool:
        gap = self.simplify(left - right)
        if isinstance(gap, int):
            return gap != 0
        if self.is_at_least(gap, 1) or self.is_at_least(-1, gap) or ("!=", self._reduced(gap)) in self._unsolved:
            return True
        variable = dims.terms(gap)
        return variable.pop(1, 0) % math.gcd(*variable.values()) != 0

    def _is_non_negative(self, dim: Dim, splits: int = _MOST_CASE_SPLITS) -> bool:
        if isinstance(dim, int):
            return dim >= 0
        if self._range(dim).low >= 0 or (">=", dim) in self._unsolved:
            return True
        for term, times in dims.terms(dim).items():
            # A minimum that is subtracted, or a maximum that is added, is bounded by either of its operands.
            if splits and isinstance(term, Min if times < 0 else Max):
                cases = (normal(dim + times * (each - term)) for each in term.operands)
                return any(self._is_non_negative(case, splits - 1) for case in cases)
        if splits and (bound := _without_a_floor(dim)) is not None:
            return self._is_non_negative(bound, splits - 1)
        # Counting each symbol from its lowest value shows, for one, that a*b - a >= 0 when b >= 1.
        lows = {each: self._ranges.get(each.name, ANY_SIZE).low for each in dim.free_symbols}
        if dim.has(Atom) or not all(map(math.isfinite, lows.values())):
            return False
        shifted = dim.xreplace({each: each + int(low) for each, low in lows.items()})
        return all(times >= 0 for times in dims.terms(shifted).values())

    def require_equal(self, left: Dim, right: Dim, message: str = "sizes must match") -> Dim:
        """Returns the better spelling of the common size."""
        if left == right:
            return left
        self.require(left, "==", right, message)
        return min(self.simplify(left), self.simplify(right), key=_complexity)

    def require_same_shape(self, left: Shape, right: Shape, message: str = "shapes must match") -> Shape:
        if len(left) != len(right):
            raise ShapeError(f"{message}: rank {len(left)} is not rank {len(right)}")
        return tuple(self.require_equal(a, b, message) for a, b in zip(left, right, strict=True))

    def require(
        self, left: Dim, relation: Relation, right: Dim, message: str, error: type[Exception] = ShapeError
    ) -> None:
        """Raises `error` now if the relation cannot hold, and in any call where it does not."""
        if self._is_proved(left, relation, right):
            return
        check = SizeCheck(self.simplify(left), relation, self.simplify(right), error, message, self.origin)
        self.checks.append(check)
        self._learn(check)

    def _is_proved(self, left: Dim, relation: Relation, right: Dim) -> bool:
        return {"==": self.is_equal, ">=": self.is_at_least, "!=": self.is_different}[relation](left, right)

    def _learn(self, check: SizeCheck) -> None:
        self.consequences = {}
        gap = self.simplify(check.left - check.right)
        if self._is_proved(-gap, *_OPPOSITES[check.relation]):
            left, right = (dims.show(self.simplify(side)) for side in (check.left, check.right))
            raise check.error(f"{check.message}: {left} {check.relation} {right} cannot hold")
        if check.relation != ">=":
            gap = self._reduced(gap)
        if check.relation == "==" and (solution := self._solve(gap)):
            self._substitute(*solution)
            return
        self._unsolved[check.relation, gap] = check
        if check.relation == ">=":
            self._narrow(gap)
        elif check.relation == "==":
            known, other = sorted(self.simplify_all((check.left, check.right)), key=_complexity)
            if isinstance(known, int):
                self._pinned[other] = known
                self._simplified.clear()

    def _narrow(self, non_negative: Dim) -> None:
        variable = dims.terms(non_negative)
        constant = variable.pop(1, 0)
        match list(variable.items()):
            case [(sympy.Symbol() as only, times)]:
                bound = Interval(low=-(constant // times)) if times > 0 else Interval(high=constant // -times)
                self._ranges[only.name] = self._ranges.get(only.name, ANY_SIZE).intersect(bound)
                self._simplified.clear()

    def _reduced(self, gap: Dim) -> Dim:
        """One spelling for all multiples of `gap` that are zero exactly when it is."""
        content, rest = sympy.sympify(gap).as_content_primitive(clear=False)
        gap = normal(rest) if content.is_Integer else gap
        for each in sympy.sympify(gap).free_symbols:
            if self._range(each).low > 0 and all(each in sympy.Mul.make_args(sympy.S(t)) for t in dims.terms(gap)):
                gap = normal(gap / each)
        return normal(-gap) if sympy.sympify(gap).could_extract_minus_sign() else gap

    def _epoch(self, dim: Dim) -> int:
        return max((self._epochs.get(name, 0) for name in dims.symbols(dim)), default=0)

    def _solve(self, zero: Dim) -> tuple[Dim, Dim] | None:
        """Express one variable by the others. None of those may be bound later than it is."""
        solutions = []
        for term, times in dims.terms(zero).items():
            if abs(times) == 1 and isinstance(term, Atom | sympy.Symbol) and self._epoch(term) == self._epoch(zero):
                value = normal(term - times * zero)
                if not sympy.sympify(value).has(term):
                    solutions.append((term, value))
        order = {name: position for position, name in enumerate(self._epochs)}
        return max(solutions, key=lambda s: (_complexity(s[0]), order.get(dims.show(s[0]), 0)), default=None)

    def _substitute(self, variable: Dim, value: Dim) -> None:
        is_as_early = self._epoch(variable) == self._epoch(value)
        if isinstance(variable, sympy.Symbol) and isinstance(value, sympy.Symbol) and is_as_early:
            self._ranges[value.name] = self._range(value).intersect(self._range(variable))
        self._solved[variable] = value
        self._simplified.clear()
        self._solved = {each: self.simplify(old) for each, old in self._solved.items()}
        self._simplified.clear()
        # The new fact may decide earlier requirements, or make them solvable in their turn.
        for key, check in list(self._unsolved.items()):
            if key in self._unsolved and self.simplify(key[1]) != key[1]:
                del self._unsolved[key]
                gap = self.simplify(key[1])
                if not (isinstance(gap, int) and self._is_proved(gap, key[0], 0)):
                    if not is_as_early:  # What it now teaches is relied on before its own symbols are bound.
                        check = replace(check, left=self.simplify(check.left), right=self.simplify(check.right))
                        self.checks.append(check)
                    self._learn(check)
                elif check in self.checks and isinstance(variable, sympy.Symbol):
                    self.checks.remove(check)


def _without_a_floor(dim: Dim) -> Dim | None:
    """A dim with one quotient fewer, which is not negative only if this one is not."""
    quotients = [term for term in dims.terms(dim) if isinstance(term, FloorDiv) and isinstance(term.operands[1], int)]
    if not (quotients := [each for each in quotients if each.operands[1] > 0]):
        return None
    term = max(quotients, key=lambda each: (each.operands[1], dims.show(each)))
    times, (dividend, divisor) = dims.terms(dim)[term], term.operands
    least = times * (dividend - (divisor - 1) * (times > 0))
    return normal(divisor * (dim - times * term) + least + divisor - 1)


def _complexity(dim: Dim) -> tuple[int, int, int, int]:
    """Orders spellings of one size: numbers, then named symbols, then unnamed ones, then atoms."""
    if isinstance(dim, int):
        return 0, 0, 0, 0
    unnamed = sum(name.startswith("?") for name in dims.symbols(dim))
    return len(dim.atoms(Min, Max)), len(dim.atoms(FloorDiv)), unnamed, len(dims.terms(dim))
