"""Ops that work element by element."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fxlower.ir import Array, Concrete, Dim, DType, Op, Shape, Sizes, TensorType
from fxlower.ops import scalar_math
from fxlower.runtime.dtypes import BOOLS, INTEGERS, NUMBERS, REALS


class Row(NamedTuple):
    arity: int
    dtypes: frozenset[DType]
    compute: Callable[..., Array]
    gives_bool: bool = False


def _extreme(choose: np.ufunc, x: Array, other: Array) -> Array:
    """NaN wins. A zero that meets a bound of the other sign stays as it is, as in eager's `relu` and `clamp` on x86."""
    result = np.asarray(choose(x, other))
    if other.ndim == 0 and other == 0:
        np.copyto(result, x, where=x == 0)
    return result


FUNCTIONS: dict[str, Row] = {
    "neg": Row(1, NUMBERS, np.negative),
    "abs": Row(1, NUMBERS, np.abs),
    "not": Row(1, BOOLS | INTEGERS, np.invert),
    "floor": Row(1, REALS, np.floor),
    "round": Row(1, REALS, np.rint),
    "sqrt": Row(1, REALS, np.sqrt),
    "exp": Row(1, REALS, np.exp),
    "expm1": Row(1, REALS, np.expm1),
    "log": Row(1, REALS, np.log),
    "log1p": Row(1, REALS, np.log1p),
    "erf": Row(1, REALS, scalar_math.erf),
    "sin": Row(1, REALS, np.sin),
    "cos": Row(1, REALS, np.cos),
    "tan": Row(1, REALS, np.tan),
    "asin": Row(1, REALS, np.arcsin),
    "acos": Row(1, REALS, np.arccos),
    "atan": Row(1, REALS, np.arctan),
    "sinh": Row(1, REALS, np.sinh),
    "cosh": Row(1, REALS, np.cosh),
    "tanh": Row(1, REALS, np.tanh),
    "asinh": Row(1, REALS, np.arcsinh),
    "acosh": Row(1, REALS, np.arccosh),
    "atanh": Row(1, REALS, np.arctanh),
    "add": Row(2, NUMBERS, np.add),
    "sub": Row(2, NUMBERS, np.subtract),
    "mul": Row(2, NUMBERS, np.multiply),
    "div": Row(2, NUMBERS, scalar_math.divide),
    "rem": Row(2, NUMBERS, np.fmod),  # Takes the dividend's sign; 0 for an integer divisor of 0.
    "pow": Row(2, NUMBERS, scalar_math.power),
    "atan2": Row(2, REALS, np.arctan2),
    "maximum": Row(2, NUMBERS, partial(_extreme, np.maximum)),
    "minimum": Row(2, NUMBERS, partial(_extreme, np.minimum)),
    "and": Row(2, BOOLS | INTEGERS, np.bitwise_and),
    "or": Row(2, BOOLS | INTEGERS, np.bitwise_or),
    "xor": Row(2, BOOLS | INTEGERS, np.bitwise_xor),
    "shift_left": Row(2, INTEGERS, np.left_shift),  # A negative or too large count shifts every bit out.
    "shift_right": Row(2, INTEGERS, np.right_shift),
    "eq": Row(2, BOOLS | NUMBERS, np.equal, gives_bool=True),
    "lt": Row(2, NUMBERS, np.less, gives_bool=True),
    "le": Row(2, NUMBERS, np.less_equal, gives_bool=True),
}


def broadcast_shapes(sizes: Sizes, *shapes: Shape) -> Shape:
    """The shape that all broadcast to.

    Only a missing axis or a literal 1 is stretched; all other sizes must be equal.
    """
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1:
                result[axis] = sizes.require_equal(result[axis], dim, "sizes must match to broadcast")
    return tuple(result)


@dataclass(frozen=True)
class Pointwise(Op):
    """Each element of the result depends only on the operands' elements at its place, after broadcasting."""


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One row of `FUNCTIONS`."""

    function: str
    unprinted = ("function",)

    @property
    def name(self) -> str:
        return self.function

    def infer(self, sizes: Sizes, *operands: TensorType) -> TensorType:
        row, dtype = FUNCTIONS[self.function], operands[0].dtype
        self.expect(len(operands) == row.arity, "wrong number of operands")
        if dtype not in row.dtypes or operands[-1].dtype is not dtype:
            self.expect(False, f"not defined on {operands}")
        shape = broadcast_shapes(sizes, *(operand.shape for operand in operands))
        return TensorType(DType.BOOL if row.gives_bool else dtype, shape)

    def compute(self, out: Concrete, *operands: Array) -> Array:
        return FUNCTIONS[self.function].compute(*operands)


@dataclass(frozen=True)
class Where(Pointwise):
    def infer(self, sizes: Sizes, condition: TensorType, then: TensorType, otherwise: TensorType) -> TensorType:
        self.expect(condition.dtype is DType.BOOL, "the condition must be bool")
        self.expect(then.dtype is otherwise.dtype, "the branches must share a dtype")
        return then.with_shape(broadcast_shapes(sizes, condition.shape, then.shape, otherwise.shape))

    def compute(self, out: Concrete, condition: Array, then: Array, otherwise: Array) -> Array:
        return np.where(condition, then, otherwise)
