"""Functions of one element."""

import math
from collections.abc import Callable
from functools import partial

import torch

from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import aten, static_int
from fxlower.frontend.lowering import TORCH_DTYPES, Context, lowers
from fxlower.frontend.rules.promotion import ARITHMETIC, BITS, accept, convert, floating
from fxlower.ir import DType
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import FLOATS

Formula = Callable[[Tensor], Tensor]


def _logarithm(base: int, x: Tensor) -> Tensor:
    """Exact at the powers of the base, since `floor(log2(n))` is a common idiom."""
    exponent = x.cast(DType.F64).map("log") / math.log(base)
    if x.dtype is not DType.F64:
        return exponent.cast(x.dtype)
    whole = exponent.map("round")
    return x.like(base).map("pow", whole).eq(x).where(whole, exponent)


def _sinc(x: Tensor) -> Tensor:
    angle = x * math.pi
    return x.eq(0).where(1, angle.map("sin") / angle)


def _entropy(x: Tensor) -> Tensor:
    return (x < 0).where(-math.inf, x.eq(0).where(0, -x * x.map("log")))


_CORE_FUNCTIONS = "sqrt exp expm1 log log1p erf sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"

REAL_FUNCTIONS: dict[str, Formula] = {
    **{name: partial(Tensor.map, function=name) for name in _CORE_FUNCTIONS.split()},
    "reciprocal": lambda x: 1 / x,
    "rsqrt": floats.rsqrt,
    "sigmoid": floats.sigmoid,
    "exp2": lambda x: x.like(2).map("pow", x),
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "sinc": _sinc,
    "angle": lambda x: floats.is_nan(x).where(x, (x < 0).cast(x.dtype) * math.pi),
    "special_entr": _entropy,
}
"""The functions that take integers as floats."""

_ROUNDINGS: dict[str, Formula] = {
    "floor": lambda x: x.map("floor"),
    "ceil": floats.ceil,
    "trunc": floats.trunc,
    "round": lambda x: x.map("round"),
}

_FLOAT_TESTS: dict[str, Formula] = {
    "isnan": floats.is_nan,
    "isinf": floats.is_inf,
    "isposinf": lambda x: x.eq(math.inf),
    "isneginf": lambda x: x.eq(-math.inf),
}


def real_function(formula: Formula, ctx: Context, x: Tensor) -> Tensor:
    dtype = floating(x.dtype)
    return formula(x.cast(dtype).widened()).cast(dtype)


def _rounding(formula: Formula, ctx: Context, x: Tensor) -> Tensor:
    return formula(x.widened()).cast(x.dtype) if accept(x.dtype, ARITHMETIC).is_float else x


def _float_test(formula: Formula, ctx: Context, x: Tensor) -> Tensor:
    return formula(x.widened()) if x.dtype.is_float else ctx.full(x.shape, False, DType.BOOL)


for _table, _lowering in ((REAL_FUNCTIONS, real_function), (_ROUNDINGS, _rounding), (_FLOAT_TESTS, _float_test)):
    for _name, _formula in _table.items():
        lowers(getattr(aten, _name).default)(partial(_lowering, _formula))


@lowers(aten.neg.default, aten._neg_view.default, aten._neg_view_copy.default)
def neg(ctx: Context, x: Tensor) -> Tensor:
    dtype = accept(x.dtype, ARITHMETIC)
    return (-x.widened()).cast(dtype)


@lowers(aten.abs.default)
def absolute(ctx: Context, x: Tensor) -> Tensor:
    dtype = accept(x.dtype, ARITHMETIC)
    return x.widened().map("abs").cast(dtype)


@lowers(aten.sign.default, aten.sgn.default)
def sign(ctx: Context, x: Tensor) -> Tensor:
    return x if x.dtype is DType.BOOL else floats.sign(x.widened()).cast(x.dtype)


@lowers(aten.signbit.default)
def signbit(ctx: Context, x: Tensor) -> Tensor:
    return (floats.bits(x) if x.dtype.is_float else x.cast(DType.I64)) < 0


@lowers(aten.frac.default)
def frac(ctx: Context, x: Tensor) -> Tensor:
    dtype, x = accept(x.dtype, FLOATS), x.widened()
    return (x - floats.trunc(x)).cast(dtype)


@lowers(aten.round.decimals)
def round_to_decimals(ctx: Context, x: Tensor, *, decimals: int) -> Tensor:
    dtype, x = accept(x.dtype, FLOATS), x.widened()
    scale = 10.0 ** min(abs(static_int(decimals)), 308)
    return ((x * scale).map("round") / scale if decimals >= 0 else (x / scale).map("round") * scale).cast(dtype)


@lowers(aten.bitwise_not.default)
def bitwise_not(ctx: Context, x: Tensor) -> Tensor:
    accept(x.dtype, BITS)
    return ~x


@lowers(aten.logical_not.default)
def logical_not(ctx: Context, x: Tensor) -> Tensor:
    return ~x.cast(DType.BOOL)


@lowers(aten.logit.default)
def logit(ctx: Context, x: Tensor, eps: float | None = None) -> Tensor:
    def formula(p: Tensor) -> Tensor:
        if eps is not None and eps >= 0:
            high = 1 - p.like(eps)
            p = (p < eps).where(eps, (p > high).where(high, p))
        return (p / (1 - p)).map("log")

    return real_function(formula, ctx, x)


@lowers(aten.nan_to_num.default)
def nan_to_num(
    ctx: Context, x: Tensor, nan: "Operand | None" = None, high: "Operand | None" = None, low: "Operand | None" = None
) -> Tensor:
    if not x.dtype.is_float:
        return x
    wide, largest = x.widened(), torch.finfo(TORCH_DTYPES[x.dtype]).max
    cases = ((floats.is_nan(wide), nan, 0.0), (wide.eq(math.inf), high, largest), (wide.eq(-math.inf), low, -largest))
    for found, given, default in cases:
        x = found.where(convert(ctx, default if given is None else given, x.dtype), x)
    return x
