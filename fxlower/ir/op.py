"""The base of every core op."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import sympy

from fxlower.ir.dims import Dim
from fxlower.ir.errors import CompilerBug
from fxlower.ir.types import TensorType
from fxlower.runtime.dtypes import Array


@dataclass(frozen=True)
class Op:
    """An operation and its attributes. Equal ops on the same operands give the same result."""

    is_pure: ClassVar[bool] = True
    """May be folded, merged with its equal, and run by an executor."""
    is_preparation: ClassVar[bool] = False
    """Whether on frozen weights the op is evaluated once, even if its result is larger than they are."""
    is_heavy: ClassVar[bool] = False
    """A product, a convolution or the like, after which profiles name the step that holds it."""
    takes_any_value: ClassVar[bool] = False
    """Accepts unranked and opaque operands."""
    unprinted: ClassVar[tuple[str, ...]] = ()
    """Attributes that the name or the result types already show."""

    @property
    def name(self) -> str:
        return _snake_case(type(self).__name__)

    @property
    def is_effect(self) -> bool:
        """Must run, in order with the other effects, even if its results go unused."""
        return False

    def infer(self, *args: Any, **kwargs: Any) -> TensorType | tuple[TensorType, ...]:
        """`infer(sizes, *operand_types)`: the only place where a result's type is decided."""
        raise NotImplementedError

    def compute(self, *args: Any, **kwargs: Any) -> Array | None:
        """`compute(out, *arrays)`: the op's definition. It is told its result's type; its dims are ints by then."""
        raise NotImplementedError

    def attributes(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._field_names()}

    @classmethod
    @cache
    def _field_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in dataclasses.fields(cls))

    def dims(self) -> list[Dim]:
        """The symbolic dims among the attributes."""
        found: list[Dim] = []
        _map_dims(tuple(self.attributes().values()), found.append)
        return found

    @cached_property
    def _distinct_dims(self) -> frozenset[Dim]:
        return frozenset(self.dims())

    def map_dims(self, function: Callable[[Dim], Dim]) -> Self:
        if all(function(each) is each for each in self._distinct_dims):
            return self
        changes: dict[str, Any] = {name: _map_dims(value, function) for name, value in self.attributes().items()}
        return dataclasses.replace(self, **changes)

    def expect(self, condition: bool, rule: str) -> None:
        """Reject what no frontend should have let through."""
        if not condition:
            raise CompilerBug(f"{self}: {rule}")


def _map_dims(attribute: object, function: Callable[[Dim], Dim]) -> object:
    if isinstance(attribute, tuple):
        return getattr(attribute, "_make", tuple)(_map_dims(item, function) for item in attribute)
    return function(attribute) if isinstance(attribute, sympy.Expr) else attribute


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
