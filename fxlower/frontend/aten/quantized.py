"""Products with weights that the user has quantised. An executor can dequantise them on the way, with no copy."""

import functools

import torch

from fxlower import ops
from fxlower.frontend import torch_private
from fxlower.frontend.aten.arguments import aten, require_rank
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import accept, same_dtype
from fxlower.ir import DType
from fxlower.ops import Tensor

_FLOATS = (DType.F16, DType.BF16, DType.F32)
_GROUP_SIZES = (32, 64, 128, 256)
_NARROWEST_BLOCK, _WIDEST_BLOCK = 32, 64


@lowers(aten._int_mm.default)
def int_mm(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    accept(a.dtype, [DType.I8, DType.U8])
    accept(b.dtype, [DType.I8])
    for factor in (a, b):
        require_rank(factor, "a factor", 2)
    return a.apply(ops.IntMatmul(), b.swap_axes(0, 1))


@lowers(aten._weight_int8pack_mm.default)
def int8_weight_mm(ctx: Context, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    dtype = same_dtype(x, scales, accepted=_FLOATS)
    accept(weight.dtype, [DType.I8])
    for factor in (x, weight):
        require_rank(factor, "a factor", 2)
    ctx.sizes.require_same_shape(scales.shape, weight.shape[:1], "there must be a scale for each row of the weight")
    return (x.widened() @ weight.cast(DType.F32).swap_axes(0, 1) * scales.widened()).cast(dtype)


@lowers(aten._weight_int4pack_mm_for_cpu.default)
def int4_weight_mm(ctx: Context, x: Tensor, packed: Tensor, group_size: int, scales_and_zeros: Tensor) -> Tensor:
    """`packed` is blocks of columns, each [depth][width / 2]. A last, narrower block has its own order."""
    dtype = same_dtype(x, scales_and_zeros, accepted=_FLOATS)
    accept(packed.dtype, [DType.U8])
    for factor in (x, packed):
        require_rank(factor, "a factor", 2)
    columns, depth = packed.shape[0], packed.shape[1] * 2
    if not (packed.type.is_static and group_size in _GROUP_SIZES and depth % group_size == columns % 16 == 0 < columns):
        raise Unsupported("the weight must have a known size, in whole groups and in multiples of 16 rows")
    groups = depth // group_size
    ctx.sizes.require_same_shape(scales_and_zeros.shape, (groups, columns, 2), "each group needs a scale and a zero")

    def product(first: int, count: int, width: int, distance: int) -> Tensor:
        shape = count // width, groups, group_size, width // distance // 2, 1, distance
        pairs = packed.slice(0, first, count).reshape(shape)
        codes = pairs.map("shift_right", (ctx.iota(2) * 4).cast(DType.U8).unsqueeze(1)) & 15
        codes = codes.move_axis(0, 2).reshape((groups, group_size, count))
        own = scales_and_zeros.slice(1, first, count)
        scale, zero = (own.slice(2, at, 1).reshape((groups, 1, count)).widened() for at in range(2))
        return x.widened() @ ((codes.cast(DType.F32) - 8) * scale + zero).reshape((depth, count))

    distance = _distance_within_a_byte()
    width = max(2 * distance, _NARROWEST_BLOCK)
    whole, rest = columns - columns % width, columns % width
    parts = [(0, whole, width, distance), (whole, rest, rest, 1)]
    return ops.concat([product(*part) for part in parts if part[1]], 1).cast(dtype)


@functools.cache
def _distance_within_a_byte() -> int:
    """The distance between the two columns that share a byte.

    It depends on the instruction set that PyTorch has chosen.
    """
    with torch_private.real_tensors():
        sixteens = torch.arange(_WIDEST_BLOCK, dtype=torch.int32, device="cpu").unsqueeze(1).repeat(1, 2) // 16
        return int(aten._convert_weight_to_int4pack_for_cpu(sixteens, 1)[0, 0] >> 4) * 16 or 1
