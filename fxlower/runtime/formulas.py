"""Size arithmetic as plain data, and its evaluation."""

import ast
import collections
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

Formula: TypeAlias = int | str | tuple[Any, ...]
"""A number, a symbol's name, or "add", "mul", "floordiv", "min", "max" or "abs" followed by its operands."""
Bindings: TypeAlias = Mapping[str, int]
"""The run-time value of each symbol, by name."""
SymbolValues: TypeAlias = dict[str, int]
"""`Bindings` to which a call adds the sizes that depend on data, as it finds them."""

RELATIONS: dict[str, Callable[[int, int], bool]] = {"==": operator.eq, ">=": operator.ge, "!=": operator.ne}
_OPERATORS: dict[str, ast.operator] = {"add": ast.Add(), "mul": ast.Mult(), "floordiv": ast.FloorDiv()}
_FUNCTIONS = {"min": min, "max": max, "abs": abs}
_ANYWHERE: dict[str, Any] = {"lineno": 1, "col_offset": 0}


def largest(formulas: Iterable[Formula]) -> Formula:
    """The formula for the largest of these, which is at least 0."""
    distinct = dict.fromkeys(formulas)
    known = max([0, *(each for each in distinct if isinstance(each, int))])
    others = [each for each in distinct if not isinstance(each, int)]
    return ("max", known, *others) if others else known


def symbols(formula: Formula) -> set[str]:
    if isinstance(formula, tuple):
        return set[str]().union(*map(symbols, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def total(formulas: Sequence[Formula]) -> Formula:
    known = sum(each for each in formulas if isinstance(each, int))
    counts = collections.Counter(each for each in formulas if not isinstance(each, int))
    return "add", known, *(("mul", count, each) for each, count in counts.items())


@functools.lru_cache(1 << 12)
def evaluator(formulas: tuple[Formula, ...]) -> Callable[[Bindings], tuple[int, ...]]:
    if all(isinstance(each, int) for each in formulas):
        return lambda sizes: formulas  # type: ignore[return-value]
    return _compiled(_tuple(map(_expression, formulas)))


def evaluator_of_each(groups: Iterable[Sequence[Formula]]) -> Callable[[Bindings], tuple[tuple[int, ...], ...]]:
    return _compiled(_tuple(_tuple(map(_expression, group)) for group in groups))


def _compiled(body: ast.expr) -> Callable[[Bindings], Any]:
    """Compiles from a syntax tree and never from text, so that no name can be taken for code."""
    parameters = ast.arguments(
        posonlyargs=[], args=[ast.arg("sizes", **_ANYWHERE)], kwonlyargs=[], kw_defaults=[], defaults=[]
    )
    code = compile(ast.Expression(ast.Lambda(parameters, body, **_ANYWHERE)), "<sizes>", "eval")
    function: Callable[[Bindings], Any] = eval(code, {"__builtins__": _FUNCTIONS})
    return function


def _tuple(items: Iterable[ast.expr]) -> ast.expr:
    return ast.Tuple(list(items), ast.Load(), **_ANYWHERE)


@functools.lru_cache(1 << 12)
def _expression(formula: Formula) -> ast.expr:
    if isinstance(formula, int):
        return ast.Constant(formula, **_ANYWHERE)
    if isinstance(formula, str):
        sizes = ast.Name("sizes", ast.Load(), **_ANYWHERE)
        return ast.Subscript(sizes, ast.Constant(formula, **_ANYWHERE), ast.Load(), **_ANYWHERE)
    kind, *operands = formula
    if kind in _FUNCTIONS:
        return ast.Call(ast.Name(kind, ast.Load(), **_ANYWHERE), list(map(_expression, operands)), [], **_ANYWHERE)
    if len(operands) == 1:
        return _expression(operands[0])
    half = len(operands) // 2  # A balanced tree keeps a long sum within the compiler's depth.
    left, right = (_expression((kind, *part)) for part in (operands[:half], operands[half:]))
    return ast.BinOp(left, _OPERATORS[kind], right, **_ANYWHERE)
