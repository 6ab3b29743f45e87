"""Random ops, for a program that has a generator of its own. In any other graph they stay in PyTorch.

Each op asks for one stream, a pair of a seed and a counter. An element's bits are a hash of the stream and its own
place, so they depend on no layout, schedule or number of threads.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fxlower import ops
from fxlower.frontend.aten.arguments import aten, require_rank
from fxlower.frontend.aten.creation import chosen_dtype
from fxlower.frontend.aten.sorting import searchsorted
from fxlower.frontend.lowering import TORCH_DTYPES, Context, Unsupported, lowers, lowers_named
from fxlower.frontend.rules.promotion import (
    ARITHMETIC,
    accept,
    broadcast_together,
    convert,
    default_float,
    expand,
    is_tensor,
    same_dtype,
)
from fxlower.ir import Dim, DType, dims
from fxlower.ir.interface import GENERATOR
from fxlower.ops import Operand, Tensor
from fxlower.ops.philox import philox
from fxlower.runtime.dtypes import FLOATS

DRAWS_IN_TORCH = "it draws from PyTorch's random generator"
NEXT_STREAM = "fxlower.next_stream"
"""The call that stands for a stream until a program's generator takes its place."""

_DIGITS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}
_Shape = Sequence[Dim]


class _Bits(NamedTuple):
    """Two independent i64 for each element."""

    first: Tensor
    second: Tensor


def hashed(stream: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The 128 bits that a stream has at each place."""
    seed, counter = (stream.slice(0, at, 1).reshape(()) for at in range(2))
    return philox(seed, places, counter)


def _draw(ctx: Context, shape: _Shape, generator: object) -> _Bits:
    if not ctx.has_generator or generator is not None:
        raise Unsupported(DRAWS_IN_TORCH)
    stream = ctx.call_torch(NEXT_STREAM, partial(torch.randint, 1 << 62, (2,)), [], GENERATOR, DRAWS_IN_TORCH)
    return _Bits(*hashed(stream, ctx.iota(dims.product(shape)).reshape(shape)))


def _lowest(bits: Tensor, count: int, dtype: DType) -> Tensor:
    """The lowest bits as a whole number. Not every vector unit converts an i64."""
    return (bits & (1 << count) - 1).cast(DType.I32 if count < 32 else DType.I64).cast(dtype)


def _fraction(bits: Tensor, dtype: DType) -> Tensor:
    """Random numbers in [0, 1), widened, on a grid that `dtype` holds exactly."""
    return _lowest(bits, _DIGITS[accept(dtype, FLOATS)], dtype.widened) * 2.0 ** -_DIGITS[dtype]


def _exponential(bits: Tensor, dtype: DType) -> Tensor:
    """Widened, and neither 0 nor infinite. It is finest near 0, since samplers divide by it."""
    wide = accept(dtype, FLOATS).widened
    count = 8 * wide.itemsize - 1
    fraction = ((_lowest(bits, count, wide) + 0.5) * 2.0**-count).map("minimum", 1 - 2.0 ** -_DIGITS[wide])
    return -(-fraction).map("log1p")


def _normal(bits: _Bits, dtype: DType) -> Tensor:
    """Widened. This is Box and Muller's transform."""
    angle = _fraction(bits.second, dtype.widened) * math.tau
    return (_exponential(bits.first, dtype) * 2).map("sqrt") * angle.map("cos")


def _checked(ctx: Context, x: Operand, dtype: DType, holds: Callable[[Tensor], Tensor], message: str) -> Tensor:
    """A parameter of a distribution over `dtype`, widened."""
    x = convert(ctx, x, accept(dtype, FLOATS).widened)
    holds(x).check(RuntimeError, message)
    return x


def trials(ctx: Context, shape: _Shape, chance: Operand, generator: object = None) -> Tensor:
    """Random bools, each of which is true with that chance."""
    bits, dtype = _draw(ctx, shape, generator), chance.dtype.widened if is_tensor(chance) else DType.F64
    chance = _checked(ctx, chance, dtype, lambda p: (p >= 0) & (p <= 1), "bernoulli expects p to be in [0, 1]")
    return _fraction(bits.first, dtype) < expand(ctx, chance, shape)


def between(ctx: Context, shape: _Shape, dtype: DType, low: Operand, high: Operand, generator: object) -> Tensor:
    """Uniform floats in [low, high)."""
    fraction, start = _fraction(_draw(ctx, shape, generator).first, dtype), convert(ctx, low, dtype).widened()
    end = _checked(ctx, high, dtype, lambda end: end >= convert(ctx, low, end.dtype), "uniform_ expects from <= to")
    end = end.cast(dtype).widened()
    x = (fraction * (end - start) + start).cast(dtype).widened()
    return (x < end).where(x, start).cast(dtype)


def _last_integer(dtype: DType) -> int:
    """The end of the run of consecutive integers that the dtype holds."""
    return 1 << _DIGITS[dtype] if dtype.is_float else int(dtype.highest)


def _integers(ctx: Context, shape: _Shape, dtype: DType, low: Dim, high: Dim | None, generator: object) -> Tensor:
    """Random integers in [low, high), or else from `low` as far as the dtype counts."""
    bits = _draw(ctx, shape, generator).first & DType.I64.highest
    last = _last_integer(dtype)
    first, high = -last if dtype.is_float else int(dtype.lowest), last + 1 if high is None else high
    if not all(map(dims.is_dim, (low, high))):
        raise Unsupported("a bound is a tensor")
    if isinstance(high - low, int) and high - low > 1 << 63:
        raise Unsupported("its range has more than 2**63 integers")
    ctx.sizes.require(high - low, ">=", 1, "random_ expects 'from' to be less than 'to'", RuntimeError)
    if dtype is not DType.I64:
        for larger, smaller in ((low, first), (last + 1, high)):
            ctx.sizes.require(larger, ">=", smaller, "random_ has a bound that its dtype cannot hold", RuntimeError)
    return (bits.map("rem", high - low) + low).cast(dtype)


@lowers(aten.rand.default, aten.rand.generator)
def rand(ctx: Context, shape: _Shape, *, generator: object = None, **options: Any) -> Tensor:
    dtype = chosen_dtype(default_float(), options)
    return _fraction(_draw(ctx, shape, generator).first, dtype).cast(dtype)


@lowers(aten.randn.default, aten.randn.generator)
def randn(ctx: Context, shape: _Shape, *, generator: object = None, **options: Any) -> Tensor:
    dtype = accept(chosen_dtype(default_float(), options), FLOATS)
    return _normal(_draw(ctx, shape, generator), dtype).cast(dtype)


@lowers(aten.randint.default, aten.randint.generator, aten.randint.low, aten.randint.low_generator)
def randint(ctx: Context, *args: Any, generator: object = None, **options: Any) -> Tensor:
    low, high = (0, *args[:-1])[-2:]
    return _integers(ctx, args[-1], chosen_dtype(DType.I64, options), low, high, generator)


def _like(factory: Callable[..., Tensor], ctx: Context, x: Tensor, *bounds: Dim, **options: Any) -> Tensor:
    return factory(ctx, *bounds, x.shape, **options | {"dtype": options.get("dtype") or TORCH_DTYPES[x.dtype]})


lowers(aten.rand_like)(partial(_like, rand))
lowers(aten.randn_like)(partial(_like, randn))
lowers(aten.randint_like)(partial(_like, randint))


@lowers(aten.random.default, aten.random.to, getattr(aten.random, "from"))
def random(ctx: Context, x: Tensor, *bounds: Any, generator: object = None) -> Tensor:
    low, high = (0, *(bounds or [None]))[-2:]
    return _integers(ctx, x.shape, x.dtype, low, high, generator)


@lowers(aten.randperm.default, aten.randperm.generator)
def randperm(ctx: Context, count: Dim, *, generator: object = None, **options: Any) -> Tensor:
    keys, dtype = _draw(ctx, [count], generator).first, chosen_dtype(DType.I64, options)
    if dtype is not DType.I64:
        ctx.sizes.require(_last_integer(dtype) + 1, ">=", count, "n is too large for the dtype", RuntimeError)
    return keys.apply(ops.Topk(0, count, False)).cast(dtype)


@lowers(aten.uniform.default)
def uniform(ctx: Context, x: Tensor, low: Operand, high: Operand, *, generator: object = None) -> Tensor:
    return between(ctx, x.shape, x.dtype, low, high, generator)


def _scaled_normal(ctx: Context, shape: _Shape, dtype: DType, mean: Operand, std: Operand, generator: object) -> Tensor:
    bits = _draw(ctx, shape, generator)
    std = _checked(ctx, std, dtype, lambda std: std >= 0, "normal expects all elements of std >= 0.0")
    return _normal(bits, dtype) * std + convert(ctx, mean, std.dtype)


@lowers(aten.normal_functional.default)
@lowers_named("fxlower::normal")
def normal_like(ctx: Context, x: Tensor, mean: Operand, std: Operand, *, generator: object = None) -> Tensor:
    return _scaled_normal(ctx, x.shape, x.dtype, mean, std, generator).cast(x.dtype)


@lowers(aten.normal.float_float)
def normal(
    ctx: Context, mean: Operand, std: Operand, shape: _Shape, *, generator: object = None, **rest: Any
) -> Tensor:
    like = ctx.full(shape, 0, chosen_dtype(default_float(), rest))
    return normal_like(ctx, like, mean, std, generator=generator)


@lowers(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal_each(ctx: Context, mean: Operand, std: Operand, *, generator: object = None) -> Tensor:
    if is_tensor(mean) and is_tensor(std):
        same_dtype(mean, std)  # Tracing promotes them, and eager does not.
        mean, std = broadcast_together(ctx, mean, std)
    return normal_like(ctx, next(filter(is_tensor, (mean, std))), mean, std, generator=generator)


@lowers(aten.log_normal.default)
def log_normal(ctx: Context, x: Tensor, mean: Operand, std: Operand, *, generator: object = None) -> Tensor:
    drawn = _scaled_normal(ctx, x.shape, x.dtype, mean, std, generator)
    _checked(ctx, std, x.dtype, lambda std: std > 0, "log_normal_ expects std > 0.0")
    return drawn.map("exp").cast(x.dtype)


@lowers(aten.exponential.default)
def exponential(ctx: Context, x: Tensor, rate: Operand, *, generator: object = None) -> Tensor:
    drawn = _exponential(_draw(ctx, x.shape, generator).first, x.dtype)
    rate = _checked(ctx, rate, x.dtype, lambda rate: rate > 0, "exponential_ expects lambda > 0.0")
    return (drawn / rate).cast(x.dtype)


@lowers(aten.geometric.default)
def geometric(ctx: Context, x: Tensor, chance: Operand, *, generator: object = None) -> Tensor:
    drawn = _exponential(_draw(ctx, x.shape, generator).first, DType.F64)
    chance = _checked(ctx, chance, DType.F64, lambda p: (p > 0) & (p < 1), "geometric_ expects p to be in (0, 1)")
    return (-(drawn / (-chance).map("log1p")).map("floor")).cast(accept(x.dtype, ARITHMETIC))


@lowers(aten.cauchy.default)
def cauchy(ctx: Context, x: Tensor, median: Operand, scale: Operand, *, generator: object = None) -> Tensor:
    angle = (_fraction(_draw(ctx, x.shape, generator).first, x.dtype.widened) - 0.5) * math.pi
    scale = _checked(ctx, scale, x.dtype, lambda scale: scale > 0, "cauchy_ expects sigma > 0.0")
    return (angle.map("tan") * scale + convert(ctx, median, scale.dtype)).cast(x.dtype)


@lowers(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
@lowers_named("fxlower::bernoulli", "fxlower::bernoulli_each")
def bernoulli(ctx: Context, x: Tensor, chance: "Operand | None" = None, *, generator: object = None) -> Tensor:
    return trials(ctx, x.shape, x if chance is None else chance, generator).cast(x.dtype)


@lowers(aten.multinomial.default)
def multinomial(ctx: Context, x: Tensor, count: Dim, replacement: bool, *, generator: object = None) -> Tensor:
    require_rank(x, "the probabilities", 1, 2)
    axis, is_independent = x.rank - 1, replacement or count == 1
    bits = _draw(ctx, [*x.shape[:axis], count] if is_independent else x.shape, generator).first
    ctx.sizes.require(count, ">=", 1, "cannot sample n_sample <= 0 samples", RuntimeError)
    message = "probability tensor contains either `inf`, `nan` or element < 0"
    weights = _checked(ctx, x, x.dtype, lambda p: (p >= 0) & (p < math.inf), message)
    message = "invalid multinomial distribution (sum of probabilities <= 0)"
    (weights.reduce("max", [axis]) > 0).check(RuntimeError, message)
    weights = weights.cast(DType.F64)
    if not is_independent:  # The first to arrive in a race of exponential waits.
        return (weights / _exponential(bits, DType.F64)).apply(ops.Topk(axis, count, True))
    totals = weights.apply(ops.Scan("sum", axis))
    wanted = _fraction(bits, DType.F64) * totals.reduce("max", [axis])
    return searchsorted(ctx, totals, wanted, right=True)
