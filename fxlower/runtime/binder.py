"""Reads the size symbols off a call's arguments, and checks the arguments against their types."""

import bisect
import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from fxlower.runtime import formulas
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.artifact import ExpectedTensor, Signature, SizeCondition, SymbolSource
from fxlower.runtime.dtypes import DType
from fxlower.runtime.errors import Failure, ShapeError
from fxlower.runtime.formulas import Bindings

_FARTHEST_MINIMUM = 4096


class Binder:
    def __init__(self, signature: Signature, arrays: Arrays) -> None:
        self._arrays, self._given = arrays, signature.given
        self._readers = {source.symbol: _reader(source) for source in signature.sources}
        self._values = [(each, each.size is not None and formulas.evaluator((each.size,))) for each in signature.values]
        self._expected = [_Expectation(each, arrays) for each in signature.tensors]
        # Weights are many and rarely change, so they are checked one by one only if they look different.
        self._expected_inputs = [each for each in self._expected if each.at < self._given]
        self._are_usual_weights: Callable[..., bool] = lambda *weights: not weights

    def __call__(self, args: Sequence[Any]) -> dict[str, int]:
        is_usual = self._are_usual_weights(*args[self._given :])
        expectations = self._expected_inputs if is_usual else self._expected
        for expected in expectations:
            expected.check_kind(args[expected.at])
        for (at, name, size, _), _ in self._values:
            if size is not None and type(args[at]) is not int:
                raise TypeError(f"input {name!r} must be an int, not {type(args[at]).__name__}")
        sizes = {name: read(args) for name, read in self._readers.items()}
        for expected in expectations:
            expected.check_sizes(args[expected.at], sizes)
        for (at, name, _, constant), evaluate in self._values:
            value = evaluate(sizes)[0] if evaluate else constant
            if type(args[at]) is not type(value) or args[at] != value:
                raise ValueError(f"input {name!r} must be {value!r}, as when it was traced, not {args[at]!r}")
        if not is_usual:
            self._are_usual_weights = self._arrays.same_kind_as(args[self._given :])
        return sizes


def size_error(signature: Signature, condition: SizeCondition, sizes: Bindings) -> Exception | None:
    """Names the inputs whose sizes break a condition, and the nearest size that would keep it."""
    names = {at: name for at, name, *_ in signature.tensors} | {at: name for at, name, *_ in signature.values}
    involved = formulas.symbols(condition.left) | formulas.symbols(condition.right)
    sides, compare = formulas.evaluator((condition.left, condition.right)), formulas.RELATIONS[condition.relation]

    def described(source: SymbolSource) -> str:
        symbol, at, axis, offset, scale = source

        def holds(value: int) -> bool:
            with contextlib.suppress(ZeroDivisionError):
                return compare(*sides({**sizes, symbol: value}))
            return False

        given, limit = sizes[symbol], ""
        if given > 1 and holds(1):
            most = bisect.bisect(range(1, given), False, key=lambda value: not holds(value))
            limit = f" (at most {most * scale + offset})" * (not holds(given + 1) and not holds(2 * given))
        elif least := next((each for each in range(given + 1, given + _FARTHEST_MINIMUM) if holds(each)), None):
            limit = f" (at least {least * scale + offset})" * holds(least + 1)
        size = given * scale + offset
        if at >= signature.given:
            return f"the session's {symbol} is {given}{limit}"
        what = {"value": f"is {size}", "elements": f"has {size} elements"}.get(
            str(axis), f"has {size} along axis {axis}"
        )
        return f"input {names[at]!r} {what}{limit}"

    found = [described(each) for each in signature.sources if each.symbol in involved and each.argument in names]
    error, message = condition.failure
    return Failure(error, f"{', and '.join(found)}: {message}").exception() if found else None


def _reader(source: SymbolSource) -> Callable[[Sequence[Any]], int]:
    _, at, axis, offset, scale = source
    read: Callable[[Sequence[Any]], int] = (
        operator.itemgetter(at)
        if axis == "value"
        else (lambda args: math.prod(args[at].shape))
        if axis == "elements"
        else lambda args: args[at].shape[axis]
    )
    return read if (offset, scale) == (0, 1) else lambda args: (read(args) - offset) // scale


class _Expectation:
    """An input's type after refinement, so that a call that cannot work is refused in terms of that input."""

    def __init__(self, expected: ExpectedTensor, arrays: Arrays) -> None:
        self.at, self._expected, self._arrays = expected.argument, expected, arrays
        self._dtype, self._shapes = arrays.dtype(expected.dtype), list(map(formulas.evaluator, expected.shapes))

    def check_kind(self, given: Any) -> None:
        if given.dtype != self._dtype or self._expected.rank not in (None, given.ndim):
            raise self._mismatch(given, {})

    def check_sizes(self, given: Any, sizes: Bindings) -> None:
        actual = given.shape if self._expected.rank is not None else (math.prod(given.shape),)
        for shape in self._shapes:
            if actual != shape(sizes):
                raise self._mismatch(given, sizes)

    def _mismatch(self, given: Any, sizes: Bindings) -> ShapeError:
        expected = self._expected
        known = (each for each in DType if each is not DType.OPAQUE and self._arrays.dtype(each) == given.dtype)
        actual = f"{next(known, given.dtype)}[{','.join(map(str, given.shape))}]"
        values = ", ".join(f"{name}={sizes[name]}" for name in expected.symbols if name in sizes)
        declared = f" (refined from {expected.declared})" if expected.declared != expected.refined else ""
        where = f" with {values}" if values else ""
        return ShapeError(f"input {expected.name!r} must be {expected.refined}{where}{declared}, but is {actual}")
