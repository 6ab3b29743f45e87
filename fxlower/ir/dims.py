"""Sizes as expressions.

A `Dim` is a plain int, or a polynomial over symbols and the three atoms below. `+`, `-` and `*` work on dims; for the
rest use the functions here, since sympy's own `//`, `%`, `Min` and `Max` are slow and reason about real numbers.
"""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

import sympy

from fxlower.ir.errors import CompilerBug
from fxlower.runtime import formulas as runtime_formulas
from fxlower.runtime.formulas import Bindings, Formula

Dim: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Dim, ...]

T = TypeVar("T")
_CACHE_SIZE = 1 << 14


class Atom(sympy.Expr):  # type: ignore[misc]
    """An integer function of two dims, which polynomials treat as one more variable."""

    is_commutative = True

    def __new__(cls, left: Dim, right: Dim) -> "Atom":
        atom: Atom = super().__new__(cls, sympy.sympify(left), sympy.sympify(right))
        return atom

    @property
    def operands(self) -> tuple[Dim, Dim]:
        return normal(self.args[0]), normal(self.args[1])

    def _sympystr(self, printer: object) -> str:
        return f"{type(self).__name__.lower()}({show(self.args[0])},{show(self.args[1])})"


class FloorDiv(Atom):
    def _sympystr(self, printer: object) -> str:
        left, right = (f"({show(side)})" if side.is_Add or side.is_Mul else show(side) for side in self.args)
        return f"({left}//{right})"


class Min(Atom):
    pass


class Max(Atom):
    pass


def symbol(name: str) -> Dim:
    return sympy.Symbol(name)


def is_symbol(dim: Dim) -> bool:
    return isinstance(dim, sympy.Symbol)


def is_dim(thing: object) -> bool:
    """Whether `thing` is a size or another integer, known or symbolic. A bool is not."""
    return type(thing) is int or isinstance(thing, sympy.Expr)


def normal(dim: Dim) -> Dim:
    """The one spelling of a polynomial, so that `==` compares meanings. Numbers come back as ints."""
    return dim if type(dim) is int else _expand(dim)


@lru_cache(_CACHE_SIZE)
def _expand(dim: Dim) -> Dim:
    expanded = sympy.expand(dim, deep=True, power_base=False, power_exp=False, log=False)
    return int(expanded) if expanded.is_Integer else expanded


def product(dims: Iterable[Dim]) -> Dim:
    return normal(math.prod(dims))


def dense_strides(shape: Shape) -> Shape:
    """Row-major, in elements."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def terms(dim: Dim) -> dict[Dim, int]:
    """The coefficient of each monomial; the constant is that of 1."""
    return {normal(term): int(times) for term, times in sympy.sympify(normal(dim)).as_coefficients_dict().items()}


def floor_div(dividend: Dim, divisor: Dim) -> Dim:
    dividend, divisor = normal(dividend), normal(divisor)
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    return _symbolic_floor_div(dividend, divisor)


@lru_cache(_CACHE_SIZE)
def _symbolic_floor_div(dividend: Dim, divisor: Dim) -> Dim:
    if not isinstance(divisor, int):
        dividend, divisor = map(normal, sympy.cancel(sympy.sympify(dividend) / divisor).as_numer_denom())
        if not isinstance(divisor, int):
            return FloorDiv(dividend, divisor)
    if divisor < 0:
        return floor_div(-dividend, -divisor)
    # Whole multiples move out, so that (s-1)//2 + 1 and (s+1)//2 get one spelling.
    rest = terms(dividend)
    whole, constant = divmod(rest.pop(1, 0), divisor)
    whole += sum(rest.pop(term) // divisor * term for term in list(rest) if rest[term] % divisor == 0)
    if not rest:
        return normal(whole)
    common = math.gcd(divisor, *rest.values())
    variable = normal(sum(times // common * term for term, times in rest.items()))
    constant, divisor = constant // common, divisor // common
    if isinstance(variable, FloorDiv) and isinstance(inner := variable.operands[1], int):
        return normal(whole + floor_div(variable.operands[0] + constant * inner, divisor * inner))
    return normal(whole + FloorDiv(normal(variable + constant), divisor))


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    """The quotient, rounded up. The divisor is positive."""
    return floor_div(dividend + divisor - 1, divisor)


def mod(dividend: Dim, divisor: Dim) -> Dim:
    return normal(dividend - divisor * floor_div(dividend, divisor))


def minimum(left: Dim, right: Dim) -> Dim:
    return _extreme(-1, normal(left), normal(right))


def maximum(left: Dim, right: Dim) -> Dim:
    return _extreme(1, normal(left), normal(right))


@lru_cache(_CACHE_SIZE)
def _extreme(sign: int, left: Dim, right: Dim) -> Dim:
    atom = Max if sign > 0 else Min
    if isinstance(gap := normal(left - right), int):
        return left if sign * gap >= 0 else right
    for nested, other in ((left, right), (right, left)):
        # max(max(n, 0) - 2, 0) is max(n - 2, 0): the inner bound cannot win.
        for term, times in terms(nested).items():
            if times == 1 and isinstance(term, atom):
                for kept, bound in (term.operands, term.operands[::-1]):
                    if isinstance(margin := normal(other - (nested - term + bound)), int) and sign * margin >= 0:
                        return _extreme(sign, normal(nested - term + kept), other)
    return atom(*sorted((left, right), key=show))


def fold(dim: Dim, leaf: Callable[[int | str], T], combine: Callable[[str, T, T], T]) -> T:
    """Translate a dim bottom-up.

    `leaf` gets an int or a symbol's name; `combine` gets "add", "mul", "floordiv", "min" or "max" and two operands.
    """
    if isinstance(dim, int) or dim.is_Integer:
        return leaf(int(dim))
    if dim.is_Symbol:
        return leaf(dim.name)
    if dim.is_Pow and dim.exp.is_Integer and dim.exp > 0:
        kind, operands = "mul", [dim.base] * int(dim.exp)
    elif dim.is_Add or dim.is_Mul or isinstance(dim, Atom):
        kind, operands = type(dim).__name__.lower(), dim.args
    else:
        raise CompilerBug(f"{dim} is not a dim: divide and compare with the functions of fxlower.ir.dims")
    result, *others = (fold(operand, leaf, combine) for operand in operands)
    for other in others:
        result = combine(kind, result, other)
    return result


def symbols(*dims: Dim) -> frozenset[str]:
    """The names of the symbols that the dims mention."""
    return frozenset().union(*(_symbols(dim) for dim in dims if not isinstance(dim, int)))


@lru_cache(_CACHE_SIZE)
def _symbols(dim: sympy.Expr) -> frozenset[str]:
    return frozenset(each.name for each in dim.free_symbols)


@lru_cache(_CACHE_SIZE)
def formula(dim: Dim) -> Formula:
    """The size as plain data, which keeps sympy out of the call path."""

    def combine(kind: str, left: Formula, right: Formula) -> Formula:
        return kind, left, right

    return fold(dim, lambda leaf: leaf, combine)


def formulas(shape: Shape) -> tuple[Formula, ...]:
    return tuple(map(formula, shape))


def evaluator(shape: Shape) -> Callable[[Bindings], tuple[int, ...]]:
    return runtime_formulas.evaluator(formulas(shape))


def solve_for_symbols(places: Iterable[tuple[Dim, T]]) -> dict[str, tuple[T, int, int]]:
    """For each symbol, a place whose size is symbol * scale + offset: (place, offset, scale). A plain one if any."""
    solved: dict[str, tuple[T, int, int]] = {}
    for dim, place in sorted(places, key=lambda each: not is_symbol(each[0])):
        variable = terms(dim)
        offset = variable.pop(1, 0)
        match list(variable.items()):
            case [(term, scale)] if is_symbol(term):
                solved.setdefault(show(term), (place, offset, scale))
    return solved


def evaluate(dim: Dim, bindings: Bindings) -> int:
    return dim if isinstance(dim, int) else evaluator((dim,))(bindings)[0]


def typical(dim: Dim) -> int:
    """The size with a middling value for every symbol, for choices that decide only speed or memory."""
    try:
        return evaluate(dim, dict.fromkeys(symbols(dim), 64))
    except ZeroDivisionError:  # The made-up sizes need not satisfy the graph's checks.
        return 0


def show(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) else _show(dim)


@lru_cache(_CACHE_SIZE)
def _show(dim: Dim) -> str:
    text = str(dim).replace(" ", "")
    return text[1:-1] if isinstance(dim, FloorDiv) else text
