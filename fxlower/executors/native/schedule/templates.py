"""What the scheduler and the templates share. A template fits an op to its kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, Generic, Protocol, TypeVar

from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.expr import index as ix
from fxlower.executors.native.expr.definitions import Indexable
from fxlower.executors.native.expr.elements import Expr, Load, substitute
from fxlower.executors.native.expr.index import Index, Point, Var
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.ir import DType, Op


@dataclass(frozen=True)
class Sketch:
    """A kernel whose terms still hold reads. Once they are resolved, `build(*arguments)` makes it."""

    build: Callable[..., Kernel]
    arguments: tuple[Any, ...]


class Memory(Protocol):
    """What the scheduler tells a template about its operands."""

    @property
    def isa(self) -> Isa: ...

    @property
    def is_in_a_loop(self) -> bool: ...

    def is_stored(self, element: Expr) -> bool:
        """Whether it lies in memory in any case, looking through views."""

    def as_arithmetic(self, element: Expr) -> Expr:
        """In terms of its operands, if it is an elementwise op's result or a view of one. Otherwise as it is."""

    def as_formula(self, element: Expr) -> Expr | None:
        """In terms of the graph's inputs, if it is a little arithmetic on those alone, as a dequantised weight is."""

    def leading_read(self, formula: Expr) -> Expr:
        """The formula's read of the largest tensor."""

    def strides(self, element: Expr, *variables: Var) -> list[Index | None]:
        """How far apart in memory the element's steps along each variable lie, looking through views."""

    def in_place(self, element: Expr, *variables: Var, unit: Var | None = None, granule: int = 1) -> Expr:
        """Arrange that the element is a load with fixed strides along the variables.

        That along `unit` is 1, and the others are multiples of `granule`.
        """

    def in_place_if_strided(self, element: Expr, var: Var) -> None:
        """Have the element's tensor stored, unless its steps along the variable are consecutive already."""


def result(dtype: DType, offset: Index, number: int = 0) -> Load:
    """A kernel's first buffers are those that it writes."""
    return Load(number, dtype, offset)


def all_points(tensor: Indexable, name: str = "i") -> tuple[Var, Index, Point]:
    var, offset = ix.variable(name, tensor.numel)
    return var, offset, ix.unflatten(offset, tensor.shape)


Operands = TypeVar("Operands")


@dataclass(frozen=True)
class Contraction(Generic[Operands]):
    """A product before its epilogue is known."""

    build: Callable[[Isa, Operands, Load, Expr], Kernel]
    """Makes the kernel from the operands, the place that is written, and the value for it."""
    operands: Operands
    offset: Index
    """The offset of an element of the result, in the operands' variables."""
    accumulator: Expr
    """What stands for that element in the epilogue."""

    def kernel(self, isa: Isa, var: Var, epilogue: Expr) -> Kernel:
        """`epilogue` is the value to store at each offset `var`."""
        value = substitute(epilogue, var, self.offset)
        return self.build(isa, self.operands, result(epilogue.dtype, self.offset), value)


def is_at_most(extent: Index, limit: int) -> bool:
    return extent.constant is not None and extent.constant <= limit


@singledispatch
def own_kernels(op: Op, memory: Memory, *tensors: Indexable) -> list[Sketch]:
    """The kernels that write the op's results, in order. The tensors are those results, and then its operands."""
    raise NotImplementedError(f"{op.name} has no kernel of its own")
