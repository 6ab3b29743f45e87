"""Eager's rules for mixing dtypes, Python numbers and shapes, spelled out as explicit core ops."""

import math
from collections.abc import Collection
from functools import cache, reduce
from typing import TypeGuard

import torch

from fxlower.frontend.lowering import TORCH_DTYPES, Context, Scalar, Unsupported, core_dtype
from fxlower.ir import Dim, DType, dims
from fxlower.ops import Operand, Tensor, broadcast_shapes
from fxlower.runtime.dtypes import BOOLS, FLOATS, INTEGERS

ARITHMETIC = INTEGERS | FLOATS
BITS = BOOLS | INTEGERS
EVERY_DTYPE = BOOLS | ARITHMETIC


def is_tensor(operand: object) -> TypeGuard[Tensor]:
    """Whether eager sees a tensor, and not a Python number."""
    return isinstance(operand, Tensor) and not isinstance(operand, Scalar)


def default_float() -> DType:
    return core_dtype(torch.get_default_dtype())


def floating(dtype: DType) -> DType:
    """The result of a function such as `sqrt`."""
    return dtype if dtype.is_float else default_float()


def accept(dtype: DType, accepted: Collection[DType]) -> DType:
    """Fake tensors let through much that eager has no kernel for. Left in PyTorch, that raises eager's own error."""
    if dtype not in accepted:
        raise Unsupported(f"it is not defined on {TORCH_DTYPES[dtype]}")
    return dtype


def same_dtype(*tensors: Tensor | None, accepted: Collection[DType] = EVERY_DTYPE) -> DType:
    """The operands' one dtype, for the ops that do not promote."""
    first, *others = (tensor.dtype for tensor in tensors if tensor is not None)
    if any(dtype is not first for dtype in others):
        raise Unsupported("its operands' dtypes differ")
    return accept(first, accepted)


def result_type(*operands: Operand) -> DType:
    """Tensors with axes outrank those without, which outrank numbers, unless the weaker is of a higher kind."""
    tiers: dict[int, list[DType]] = {}
    for operand in operands:
        tier = (1 if operand.rank == 0 else 0) if is_tensor(operand) else 2
        tiers.setdefault(tier, []).append(_own_dtype(operand))
    result, *weaker = (reduce(_join, tiers[tier]) for tier in sorted(tiers))
    for dtype in weaker:
        if (dtype.is_float, dtype.is_integer) > (result.is_float, result.is_integer):
            result = dtype
    return result


@cache
def _join(first: DType, second: DType) -> DType:
    return core_dtype(torch.promote_types(TORCH_DTYPES[first], TORCH_DTYPES[second]))


def _own_dtype(operand: Operand) -> DType:
    if isinstance(operand, Tensor):
        return default_float() if isinstance(operand, Scalar) and operand.dtype.is_float else operand.dtype
    if isinstance(operand, bool):
        return DType.BOOL
    if isinstance(operand, complex):
        raise Unsupported("complex numbers are not supported")
    return default_float() if isinstance(operand, float) else DType.I64


def convert(ctx: Context, operand: Operand, dtype: DType) -> Tensor:
    """A tensor or number as a tensor of `dtype`. Integers wrap, as an operand of arithmetic does."""
    if isinstance(operand, complex):
        raise Unsupported("complex numbers are not supported")
    return Tensor(ctx.builder, operand.value).cast(dtype) if isinstance(operand, Tensor) else ctx.scalar(operand, dtype)


def convert_checked(ctx: Context, operand: Operand, dtype: DType) -> Tensor:
    """Converts as a fill value or a bound converts: eager refuses a number that does not fit."""
    if dtype is not DType.BOOL and not isinstance(operand, Tensor):
        limits = (torch.finfo if dtype.is_float else torch.iinfo)(TORCH_DTYPES[dtype])
        lowest = -limits.max if dtype is DType.U8 and not isinstance(operand, float) else limits.min
        message = f"value cannot be converted to type {TORCH_DTYPES[dtype]} without overflow"
        if isinstance(operand, int | float):
            if not (lowest <= operand <= limits.max or (dtype.is_float and not math.isfinite(operand))):
                raise Unsupported(message)
        elif dims.is_dim(operand) and limits.max < 2**62:
            ctx.sizes.require(operand, ">=", int(lowest), message)
            ctx.sizes.require(int(limits.max), ">=", operand, message)
    return convert(ctx, operand, dtype)


def promote(ctx: Context, dtype: DType, *operands: Operand) -> list[Tensor]:
    """Ready for arithmetic whose result is `dtype`: rounded to it, widened if it has 16 bits, and aligned."""
    return align(ctx, *(convert(ctx, operand, dtype).widened() for operand in operands))


def align(ctx: Context, *tensors: Tensor) -> list[Tensor]:
    """Core ops stretch only a literal 1, so spell as 1 each symbolic size that eager would stretch."""
    if all(tensor.value.type.is_static for tensor in tensors):
        return list(tensors)
    shapes = [tensor.shape for tensor in tensors]

    def spelled(dim: Dim, axis: int) -> Dim:
        rivals = (shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1)
        return 1 if any(not ctx.sizes.is_equal(dim, rival) for rival in rivals) and ctx.is_one(dim) else dim

    return [x.reshape([spelled(dim, axis) for axis, dim in enumerate(x.shape, -x.rank)]) for x in tensors]


def broadcast_together(ctx: Context, *tensors: Tensor) -> list[Tensor]:
    aligned = align(ctx, *tensors)
    shape = broadcast_shapes(ctx.sizes, *(tensor.shape for tensor in aligned))
    return [tensor.broadcast(shape) for tensor in aligned]


def expand(ctx: Context, x: Tensor, shape: Collection[Dim]) -> Tensor:
    """Broadcast `x` alone, to a shape that is given."""
    targets = list(shape)[max(len(shape) - x.rank, 0) :]
    if len(targets) == x.rank:
        pairs = zip(x.shape, targets, strict=True)
        x = x.reshape([1 if not ctx.sizes.is_equal(dim, want) and ctx.is_one(dim) else dim for dim, want in pairs])
    return x.broadcast(shape)
