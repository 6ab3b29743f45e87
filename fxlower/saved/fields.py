"""The kinds of value in a program's text. Each is written as JSON, and is checked when it is read."""

import base64
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from fxlower.ir import Array, Dim, DType, Shape, TensorType, dims
from fxlower.ir.types import MAX_RANK
from fxlower.runtime.errors import ERRORS

MOST_ELEMENTS = 1 << 40
MOST_DEGREE = 8
MOST_TERMS = 256
MOST_OPERANDS = 256
"""The numbers and symbols in one size."""

Symbols = Mapping[str, Dim]
"""The symbols that have a value at this point of the graph, by their names in the file."""


class Field(NamedTuple):
    write: Callable[[Any], Any]
    read: Callable[[Any, Symbols], Any]
    """Raises ValueError."""


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def of_type(kind: type, found: Any) -> Any:
    require(type(found) is kind, f"expected a {kind.__name__}, not {found!r:.40}")
    return found


def integer(low: int, high: int = (1 << 31) - 1) -> Field:
    def read(found: Any, symbols: Symbols) -> int:
        require(low <= of_type(int, found) <= high, f"expected an integer from {low} to {high}, not {found!r:.40}")
        return int(found)

    return Field(int, read)


def one_of(choices: Mapping[str, Any] | Collection[str]) -> Field:
    meanings = choices if isinstance(choices, Mapping) else {name: name for name in choices}

    def read(found: Any, symbols: Symbols) -> Any:
        require(of_type(str, found) in meanings, f"{found!r:.40} is not one of {', '.join(meanings)}")
        return meanings[found]

    return Field({meaning: name for name, meaning in meanings.items()}.__getitem__, read)


def for_each_axis(item: Field, count: int | None = None) -> Field:
    def read(found: Any, symbols: Symbols) -> tuple[Any, ...]:
        require(len(of_type(list, found)) <= MAX_RANK, f"the limit is {MAX_RANK} axes")
        require(count in (None, len(found)), f"expected {count} entries, not {len(found)}")
        return tuple(item.read(each, symbols) for each in found)

    return Field(lambda items: list(map(item.write, items)), read)


def _read_size(found: Any, symbols: Symbols) -> Dim:
    """Reads a size. Its degree and terms are bounded before each step, since sympy multiplies everything out."""
    budget = MOST_OPERANDS

    def read(formula: Any) -> Dim:
        nonlocal budget
        match formula:
            case ["add" | "mul" | "floordiv" | "min" | "max" as kind, left, right]:
                require((budget := budget - 1) > 0, f"a size may have {MOST_OPERANDS} operands")
                operands = read(left), read(right)
                if kind == "mul":
                    require_small_product(operands)
                return dims.normal(_SIZE_FUNCTIONS[kind](*operands))
            case str():
                require(formula in symbols, f"the size {formula!r:.40} has no value here")
                return symbols[formula]
        require(abs(of_type(int, formula)) <= 1 << 63, "a number must fit 64 bits")
        return int(formula)

    return read(found)


_SIZE_FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "add": lambda left, right: left + right,
    "mul": lambda left, right: left * right,
    "floordiv": dims.floor_div,
    "min": dims.minimum,
    "max": dims.maximum,
}


def require_small_product(factors: Shape) -> None:
    extents = [dims.fold(each, _leaf_extent, _combined_extent) for each in factors if not isinstance(each, int)]
    require(all(each.operands <= MOST_OPERANDS for each in extents), f"a size may have {MOST_OPERANDS} operands")
    require(sum(each.degree for each in extents) <= MOST_DEGREE, f"a size may have degree {MOST_DEGREE}")
    require(math.prod(each.terms for each in extents) <= MOST_TERMS, f"a size may have {MOST_TERMS} terms")


class _Extent(NamedTuple):
    operands: int
    degree: int
    terms: int


def _leaf_extent(leaf: int | str) -> _Extent:
    return _Extent(1, isinstance(leaf, str), 1)


def _combined_extent(kind: str, left: _Extent, right: _Extent) -> _Extent:
    operands = left.operands + right.operands
    if kind == "mul":
        return _Extent(operands, left.degree + right.degree, left.terms * right.terms)
    return _Extent(operands, max(left.degree, right.degree), left.terms + right.terms if kind == "add" else 1)


def _write_type(type: TensorType) -> dict[str, Any]:
    sizes = {"shape": SHAPE.write(type.shape)} if type.ranked else {"elements": SIZE.write(type.numel)}
    return {"dtype": DTYPE.write(type.dtype), **sizes}


def _read_type(found: Any, symbols: Symbols) -> TensorType:
    dtype = DTYPE.read(found["dtype"], symbols)
    if "elements" in found:
        return TensorType(dtype, (SIZE.read(found["elements"], symbols),), ranked=False)
    return TensorType(dtype, SHAPE.read(found["shape"], symbols))


def _read_shape(found: Any, symbols: Symbols) -> Shape:
    shape: Shape = for_each_axis(SIZE).read(found, symbols)
    require_small_product(shape)
    return shape


def _write_array(array: Array) -> dict[str, Any]:
    return _write_type(TensorType(DType.of(array), array.shape)) | {"data": base64.b64encode(array.tobytes()).decode()}


def _read_array(found: Any, symbols: Symbols) -> Array:
    type, data = _read_type(found, {}), base64.b64decode(of_type(str, found["data"]), validate=True)
    require(min(type.shape, default=0) >= 0, "a size cannot be negative")
    return np.frombuffer(data, type.dtype.numpy).reshape(type.shape)


def _write_literal(value: object) -> Any:
    require(value is None or type(value) in (bool, int, float, str), f"a file cannot hold the value {value!r}")
    return {"float": REAL.write(value)} if type(value) is float else value


def _read_literal(found: Any, symbols: Symbols) -> Any:
    return REAL.read(found["float"], symbols) if isinstance(found, dict) else _write_literal(found)


BOOLEAN = Field(bool, lambda found, symbols: of_type(bool, found))
TEXT = Field(str, lambda found, symbols: of_type(str, found))
REAL = Field(lambda number: repr(float(number)), lambda found, symbols: float(of_type(str, found)))
"""A float is stored as text, since JSON has no infinity."""
AXIS = integer(0, MAX_RANK - 1)
DTYPE = one_of({each.value: each for each in DType if each is not DType.OPAQUE})
ERROR = one_of(ERRORS)
SIZE = Field(dims.formula, _read_size)
SHAPE = Field(dims.formulas, _read_shape)
TYPE = Field(_write_type, _read_type)
ARRAY = Field(_write_array, _read_array)
LITERAL = Field(_write_literal, _read_literal)
