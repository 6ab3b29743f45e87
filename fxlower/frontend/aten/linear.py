"""Matrix products and attention. 16-bit operands stay 16-bit; the f32 result gets its bias and is rounded once."""

import functools
import math
from typing import Any

from fxlower import ops
from fxlower.frontend.aten import floats
from fxlower.frontend.aten.arguments import aten, existing_axis, require_rank, static_float, wrap_axes
from fxlower.frontend.aten.assembly import inverse_permutation
from fxlower.frontend.lowering import Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import ARITHMETIC, accept, convert, expand, promote, same_dtype
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import Dim, DType, ShapeError, dims
from fxlower.ops import Operand, Tensor
from fxlower.runtime.dtypes import FLOATS, REALS

_LEAST_BLAS_WORK = 400
"""With fewer multiplications for each matrix, eager's `baddbmm` does not call BLAS."""
_TRILINEAR_BLOCK = 8


def _product(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`, before rounding."""
    same_dtype(a, b, accepted=ARITHMETIC)
    if min(a.rank, b.rank) == 0:
        raise ShapeError(f"both arguments to matmul need to be at least 1D, but they are {a.type} and {b.type}")
    if b.rank == 1:
        column = _product(ctx, a, b.unsqueeze(1))
        return column.squeeze(column.rank - 1)
    if a.rank == 1:
        return (a.unsqueeze(0) @ b).squeeze(b.rank - 2)
    return a @ b


def _strict_product(ctx: Context, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> Tensor:
    require_rank(a, "the first factor", ranks[0])
    require_rank(b, "the second factor", ranks[1])
    ctx.sizes.require_same_shape(a.shape[:-2], b.shape[:-2], "the batch sizes must match")
    return _product(ctx, a, b)


def _scaled(ctx: Context, x: Tensor, factor: Operand) -> Tensor:
    return x if factor == 1 else x * convert(ctx, factor, x.dtype)


def _plus_bias(ctx: Context, product: Tensor, bias: Tensor, beta: Operand = 1) -> Tensor:
    """The scaled product plus the scaled bias. With a `beta` of 0 the bias is not read, so its NaNs do not spread."""
    expand(ctx, bias, product.shape)
    addend = _scaled(ctx, bias.widened(), beta)
    if beta != 1:
        addend = convert(ctx, beta, product.dtype).eq(0).where(-0.0, addend)
    return (product + addend).cast(bias.dtype)


def _times_alpha(ctx: Context, product: Tensor, alpha: Operand, a: Tensor, work: Dim = _LEAST_BLAS_WORK) -> Tensor:
    """BLAS, which takes f32 and f64, reads no factor if `alpha` is 0. Eager's own loops do, and multiply by 0."""
    if alpha == 1 or a.dtype not in REALS:
        return _scaled(ctx, product, alpha)
    is_skipped = convert(ctx, alpha, a.dtype).eq(0) & (ctx.scalar(work, DType.I64) >= _LEAST_BLAS_WORK)
    return is_skipped.where(0, _scaled(ctx, product, alpha))


def _register_product(plain: OpOverload, biased: OpOverload, ranks: tuple[int, int]) -> None:
    @lowers(plain)
    def multiply(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        return _strict_product(ctx, a, b, ranks).cast(a.dtype)

    @lowers(biased)
    def multiply_add(
        ctx: Context, bias: Tensor, a: Tensor, b: Tensor, *, beta: Operand = 1, alpha: Operand = 1
    ) -> Tensor:
        same_dtype(bias, a)
        product = _strict_product(ctx, a, b, ranks)
        work = dims.product([*a.shape[1:], b.shape[2]]) if a.rank == 3 else _LEAST_BLAS_WORK
        return _plus_bias(ctx, _times_alpha(ctx, product, alpha, a, work), bias, beta)


_register_product(aten.mm.default, aten.addmm.default, (2, 2))
_register_product(aten.bmm.default, aten.baddbmm.default, (3, 3))
_register_product(aten.mv.default, aten.addmv.default, (2, 1))


@lowers(aten.dot.default, aten.vdot.default)
def dot(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    """Lowers the product as a sum, which threads can share."""
    dtype = same_dtype(a, b, accepted=ARITHMETIC)
    require_rank(a, "the first factor", 1)
    ctx.sizes.require_same_shape(a.shape, b.shape, "the factors of a dot product must have one size")
    return (a.widened() * b.widened()).reduce("sum", [0]).squeeze(0).cast(dtype)


@lowers(aten.addbmm.default)
def addbmm(ctx: Context, bias: Tensor, a: Tensor, b: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    same_dtype(bias, a)
    product = _strict_product(ctx, a, b, (3, 3)).reduce("sum", [0]).squeeze(0)
    return _plus_bias(ctx, _times_alpha(ctx, product, alpha, a), bias, beta)


@lowers(aten.matmul.default)
def matmul(ctx: Context, a: Tensor, b: Tensor) -> Tensor:
    return _product(ctx, a, b).cast(a.dtype)


@lowers(aten.linear.default)
def linear(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_rank(weight, "the weight", 1, 2)
    dtype, product = same_dtype(x, bias), _product(ctx, x, weight.swap_axes(0, -1))
    return product.cast(dtype) if bias is None else _plus_bias(ctx, product, bias)


@lowers(aten.linalg_cross.default)
def cross(ctx: Context, a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    dtype, axis = same_dtype(a, b, accepted=ARITHMETIC), existing_axis(dim, a, "cross")
    require_rank(b, "the second factor", a.rank)
    for factor in (a, b):
        ctx.sizes.require_equal(factor.shape[axis], 3, f"linalg.cross: dimension {dim} must have length 3")
    a, b = promote(ctx, dtype, a, b)
    following, preceding = ((ctx.iota(3) + step).map("rem", 3) for step in (1, 2))
    return (a.take(axis, following) * b.take(axis, preceding) - a.take(axis, preceding) * b.take(axis, following)).cast(
        dtype
    )


def _attention(
    q: Tensor, dropout: float, causal: bool, mask: Tensor | None, scale: "Operand | None"
) -> tuple[ops.Attention, Tensor, list[Tensor]]:
    """The op, its queries and its mask. A scale that varies between calls goes into the queries."""
    if dropout:
        raise Unsupported("this kernel has no dropout")
    require_rank(q, "the query", 4)
    masks = []
    if mask is not None:
        accept(mask.dtype, (q.dtype, DType.F32))
        require_rank(mask, "the mask", 2, 4)
        masks.append(mask.cast(q.dtype.widened).reshape([*[1] * (4 - mask.rank), *mask.shape]))
    if (factor := _varying_scale(q, scale)) is not None:
        return ops.Attention(1.0, causal), q.widened() * factor, masks
    return ops.Attention(1 / math.sqrt(max(q.shape[3], 1)) if scale is None else static_float(scale), causal), q, masks


def _varying_scale(q: Tensor, scale: "Operand | None") -> Tensor | None:
    if scale is None and not isinstance(q.shape[3], int):
        scale = floats.rsqrt(ops.scalar(q.builder, q.shape[3], DType.F64))
    return scale.cast(q.dtype.widened) if isinstance(scale, Tensor) else None


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(
    ctx: Context,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: "Operand | None" = None,
) -> tuple[Tensor, Tensor]:
    dtype = same_dtype(q, k, v, accepted=FLOATS)
    op, q, masks = _attention(q, dropout, causal, attn_mask, scale)
    k, v = k.cast(q.dtype), v.cast(q.dtype)
    result, normalizer = q.apply_for_all(ops.AttentionWithNormalizer(op.scale, causal), k, v, *masks)
    return (result if ctx.is_result_read(1) else q.apply(op, k, v, *masks)).cast(dtype), normalizer.squeeze(3)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(
    ctx: Context,
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Tensor,
    normalizer: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: "Operand | None" = None,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = same_dtype(grad, q, k, v, accepted=FLOATS)
    op, scaled, masks = _attention(q, dropout, causal, attn_mask, scale)
    grad, operands = grad.widened(), [each.widened() for each in (scaled, k, v)]
    statistics = normalizer.widened().unsqueeze(3), (grad * result.widened()).reduce("sum", [3])
    of_q, of_k, of_v = grad.apply_for_all(ops.AttentionGradients(op.scale, causal), *statistics, *operands, *masks)
    if (factor := _varying_scale(q, scale)) is not None:
        of_q *= factor
    return of_q.cast(dtype), of_k.cast(dtype), of_v.cast(dtype)


@lowers(aten._trilinear.default)
def trilinear(ctx: Context, *args: Any) -> Tensor:
    """`F.bilinear` and its gradients: three factors, the axes to insert in each, those to sum, and one to loop over."""
    factors, insertions, (summed, unrolled) = args[:3], args[3:6], args[6:]
    dtype, rank = same_dtype(*factors, accepted=ARITHMETIC), factors[0].rank + len(insertions[0])
    a, b, c = (
        functools.reduce(Tensor.unsqueeze, sorted(wrap_axes(axes, rank)), factor.widened())
        for factor, axes in zip(factors, insertions, strict=True)
    )
    axes = wrap_axes(summed, rank)
    for axis in set.intersection(*(set(wrap_axes(each, rank)) for each in insertions)):
        if axis == unrolled or axis not in axes:  # Eager takes the size of an axis that no factor has for 0.
            a, b, c = (each.slice(axis, 0, 0) for each in (a, b, c))
    early = [axis for axis in axes if c.shape[axis] == 1]
    shape = [
        1 if axis in axes else size
        for axis, size in enumerate(ops.broadcast_shapes(ctx.sizes, a.shape, b.shape, c.shape))
    ]
    # The first two factors' product is far larger than any operand, so it is made in blocks.
    cut = max((at for at in range(rank) if at not in axes and (a.shape[at], b.shape[at]) != (1, 1)), default=0)

    def block(take: ops.TakeBlock, *factors: Tensor) -> Tensor:
        a, b, c = (each if each.shape[cut] == 1 else take(each, cut) for each in factors)
        return _contract(_contract(a, b, early), c, [axis for axis in axes if axis not in early])

    return ops.in_blocks(tuple(shape), a.dtype, cut, _TRILINEAR_BLOCK, (a, b, c), block).squeeze(*axes).cast(dtype)


def _contract(a: Tensor, b: Tensor, axes: list[int]) -> Tensor:
    """The sum of `a * b` over axes that are kept, as one matrix product."""
    a = a.reduce("sum", [axis for axis in axes if b.shape[axis] == 1])
    b = b.reduce("sum", [axis for axis in axes if a.shape[axis] == 1])
    kept = [axis for axis in range(a.rank) if axis not in axes]
    rows = [axis for axis in kept if b.shape[axis] == 1]
    columns = [axis for axis in kept if a.shape[axis] == 1 and axis not in rows]
    batch = [axis for axis in kept if axis not in rows + columns]

    def matrices(x: Tensor, *groups: list[int]) -> Tensor:
        moved = x.transpose(axis for group in groups for axis in group)
        return moved.reshape(dims.product(x.shape[axis] for axis in group) for group in groups)

    product = matrices(a, batch, rows + columns, axes) @ matrices(b, batch, axes, rows + columns)
    order = batch + rows + columns + axes
    shape = [1 if axis in axes else (b if axis in columns else a).shape[axis] for axis in order]
    return product.reshape(shape).transpose(inverse_permutation(order))
