"""Reads the size symbols off a call's arguments, and checks the arguments against their types."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from fxlower.runtime import formulas
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.artifact import ExpectedTensor, Signature, SymbolSource
from fxlower.runtime.dtypes import DType
from fxlower.runtime.errors import ShapeError
from fxlower.runtime.formulas import Bindings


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
