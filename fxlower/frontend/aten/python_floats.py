"""Python's arithmetic on floats, as core ops on rank-0 f64. Where Python raises, a check does."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fxlower.frontend import torch_private
from fxlower.frontend.aten import floats
from fxlower.ir import DType
from fxlower.ops import Tensor


def _divide(a: Tensor, b: Tensor) -> Tensor:
    b.ne(0).check(ZeroDivisionError, "float division by zero")
    return a / b


def _power(a: Tensor, b: Tensor) -> Tensor:
    result, are_finite = a.map("pow", b), _is_finite(a) & _is_finite(b)
    (~(a.eq(0) & (b < 0) & are_finite)).check(ZeroDivisionError, "0.0 cannot be raised to a negative power")
    (~(floats.is_nan(result) & are_finite)).check(ValueError, "a negative number's fractional power is not a float")
    (~(floats.is_inf(result) & are_finite)).check(OverflowError, "a power is out of range")
    return result


def _root(x: Tensor) -> Tensor:
    (~(x < 0)).check(ValueError, "math domain error")
    return x.map("sqrt")


def _to_integer(rounded: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def convert(x: Tensor) -> Tensor:
        x.eq(x).check(ValueError, "cannot convert float NaN to integer")
        (x.map("abs") < 2.0**63).check(OverflowError, "a float is too large for a 64-bit integer")
        return rounded(x).cast(DType.I64)

    return convert


def _is_finite(x: Tensor) -> Tensor:
    return x.map("abs") < math.inf


ON_FLOATS: dict[tuple[Any, int], Callable[..., Tensor]] = {
    **{(each, 2): each for each in (operator.add, operator.sub, operator.mul)},
    **{(each, 2): each for each in (operator.lt, operator.le, operator.gt, operator.ge)},
    (operator.eq, 2): Tensor.eq,
    (operator.ne, 2): Tensor.ne,
    (operator.truediv, 2): _divide,
    (operator.pow, 2): _power,
    (math.pow, 2): _power,
    (torch.sym_min, 2): lambda a, b: (b < a).where(b, a),
    (torch.sym_max, 2): lambda a, b: (b > a).where(b, a),
    (operator.neg, 1): operator.neg,
    (operator.abs, 1): lambda x: x.map("abs"),
    (operator.pos, 1): lambda x: x,
    (torch.sym_float, 1): lambda x: x,
    (math.sqrt, 1): _root,
    (torch_private.sym_sqrt, 1): _root,
    (math.floor, 1): _to_integer(lambda x: x.map("floor")),
    (math.ceil, 1): _to_integer(floats.ceil),
    (math.trunc, 1): _to_integer(lambda x: x),
    (torch.sym_int, 1): _to_integer(lambda x: x),
    (round, 1): _to_integer(lambda x: x.map("round")),
}
"""The lowerings of Python's arithmetic on floats, by the function and its number of arguments."""
