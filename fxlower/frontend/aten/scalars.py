"""Lowerings of the Python-level arithmetic on sizes and numbers that an FX graph holds."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fxlower.frontend.aten.python_floats import ON_FLOATS
from fxlower.frontend.lowering import TORCH_DTYPES, Context, Scalar, lowers, number_dtype
from fxlower.frontend.rules.calls import emit_call, name_of
from fxlower.frontend.rules.fakes import is_symbolic
from fxlower.frontend.rules.promotion import convert
from fxlower.ir import Dim, DType, TensorType, dims
from fxlower.ir.sizes import Relation, comparison
from fxlower.ops import Tensor

aten = torch.ops.aten

_ON_DIMS: dict[Any, Callable[..., Dim]] = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.neg: operator.neg,
    operator.pos: operator.pos,
    operator.abs: lambda dim: dims.maximum(dim, -dim),
    operator.floordiv: dims.floor_div,
    operator.mod: dims.mod,
    **dict.fromkeys([torch.sym_min, min], dims.minimum),
    **dict.fromkeys([torch.sym_max, max], dims.maximum),
    **dict.fromkeys([torch.sym_int, math.floor, math.ceil, math.trunc], operator.pos),
}

COMPARISONS: dict[Any, str] = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.ge: ">=",
    operator.gt: ">",
    operator.le: "<=",
    operator.lt: "<",
}

_ON_TRUTHS: dict[Any, Callable[..., Tensor]] = {
    operator.and_: operator.and_,
    operator.or_: operator.or_,
    operator.not_: operator.invert,
    torch.sym_not: operator.invert,
}

_GIVES_INTEGER = {torch.sym_int, math.floor, math.ceil, math.trunc, round}
_GIVES_FLOAT = {torch.sym_float, operator.truediv}


def is_number(argument: object) -> bool:
    return isinstance(argument, bool | float | Scalar) or dims.is_dim(argument)


def lower_python(ctx: Context, function: Callable[..., Any], args: tuple[Any, ...], example: Any) -> Any:
    """A Python function of numbers. Integer arithmetic stays symbolic, and rare functions are left to Python."""
    if function is torch.sym_sum:
        return functools.reduce(operator.add, args[0] if isinstance(args[0], list | tuple) else args)
    if not any(map(is_symbolic, args)):
        return function(*args)
    if all(map(dims.is_dim, args)):
        if function in (operator.floordiv, operator.mod):
            ctx.sizes.require(args[1], "!=", 0, "integer division or modulo by zero", ZeroDivisionError)
        if function in _ON_DIMS:
            return ctx.sizes.simplify(_ON_DIMS[function](*args))
        if function is operator.pow and isinstance(args[1], int) and args[1] >= 0:
            return dims.product([args[0]] * args[1])
        if function in COMPARISONS:
            return _compare(ctx, *comparison(args[0], COMPARISONS[function], args[1]))
        if function is torch.sym_float:
            return _as_scalar(ctx.scalar(args[0], DType.F64))
    if function in _ON_TRUTHS and all(number_dtype(arg) is DType.BOOL for arg in args):
        truths = (arg if isinstance(arg, Tensor) else ctx.scalar(arg, DType.BOOL) for arg in args)
        return _as_scalar(_ON_TRUTHS[function](*truths))
    dtype = _result_dtype(function, args, example)
    is_of_floats = function in _GIVES_FLOAT or DType.F64 in map(number_dtype, args)
    if is_of_floats and (compute := ON_FLOATS.get((function, len(args)))):
        result = compute(*(convert(ctx, arg, DType.F64) for arg in args))
        if result.dtype is dtype:
            return ctx.item(result) if dtype is DType.I64 else _as_scalar(result)
    return _leave_to_python(ctx, function, args, dtype)


def _compare(ctx: Context, left: Dim, relation: Relation, right: Dim) -> Scalar:
    gap = ctx.scalar(left - right, DType.I64)
    return _as_scalar(gap >= 0 if relation == ">=" else gap.eq(0) if relation == "==" else gap.ne(0))


def _result_dtype(function: Callable[..., Any], args: tuple[Any, ...], example: Any) -> DType:
    if example is not None:
        return number_dtype(example)
    if function in COMPARISONS:
        return DType.BOOL
    floats = function in _GIVES_FLOAT or DType.F64 in map(number_dtype, args)
    return DType.F64 if floats and function not in _GIVES_INTEGER else DType.I64


def _leave_to_python(ctx: Context, function: Callable[..., Any], args: tuple[Any, ...], dtype: DType) -> Any:
    def call(*numbers: Any) -> list[torch.Tensor]:
        return [torch.tensor(function(*numbers), dtype=TORCH_DTYPES[dtype], device="cpu")]

    (result,) = emit_call(ctx, name_of(function), call, args, {}, [TensorType(dtype, ())], reason=None)
    return ctx.item(result) if dtype is DType.I64 else _as_scalar(result)


def _as_scalar(x: Tensor) -> Scalar:
    return Scalar(x.builder, x.value)


@lowers(aten.sym_size)
def sym_size(ctx: Context, x: Tensor, dim: int | None = None) -> Any:
    if dim is not None and not -x.rank <= dim < x.rank:
        raise IndexError(f"dimension {dim} is out of range for {x.type}")
    return list(x.shape) if dim is None else x.shape[dim]


@lowers(aten.sym_numel)
def sym_numel(ctx: Context, x: Tensor) -> Dim:
    return x.numel


@lowers(aten._local_scalar_dense.default, aten.item.default)
def item(ctx: Context, x: Tensor) -> Scalar | Dim:
    if x.dtype.is_integer:
        return ctx.item(x)
    return _as_scalar(x.reshape(()).cast(DType.F64 if x.dtype.is_float else DType.BOOL))


@lowers(aten._assert_scalar.default)
def assert_scalar(ctx: Context, condition: Scalar | bool, assert_msg: str) -> None:
    (condition if isinstance(condition, Tensor) else ctx.scalar(condition, DType.BOOL)).check(RuntimeError, assert_msg)


@lowers(aten.sym_constrain_range.default)
def constrain_range(ctx: Context, size: Dim, *, min: int | None = None, max: int | None = None) -> None:
    if min is not None:
        ctx.sizes.require(size, ">=", min, "a value is below its range", RuntimeError)
    if max is not None:
        ctx.sizes.require(max, ">=", size, "a value is above its range", RuntimeError)


@lowers(aten.sym_constrain_range_for_size.default)
def constrain_size(ctx: Context, size: Dim, *, min: int | None = None, max: int | None = None) -> None:
    constrain_range(ctx, size, min=min or 0, max=max)
