"""Ops on complex tensors that are their real selves applied to the parts: movement, sums and products."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fxlower.frontend.aten.arguments import aten, overload_named
from fxlower.frontend.lowering import TORCH_DTYPES, Context, Unsupported
from fxlower.frontend.rules.complexes import COMPLEX_DTYPES, PART_DTYPES, is_complex, lowers_complex
from fxlower.frontend.rules.promotion import is_tensor
from fxlower.frontend.torch_private import OpOverload, pytree
from fxlower.ir import DType
from fxlower.ops import Complex, Tensor

_PARTWISE = {
    (): "empty.memory_format empty_permuted empty_strided zeros _efficientzerotensor",
    (0,): """
        _reshape_alias _reshape_copy _to_copy _unsafe_index.Tensor _unsafe_view alias alias_copy cat channel_shuffle
        clone col2im cumsum detach diag_embed diagonal diagonal_backward diagonal_copy empty_like expand expand_copy
        flip gather im2col index.Tensor index_select lift_fresh lift_fresh_copy masked_select mean mean.dim narrow_copy
        neg new_empty new_empty_strided new_zeros permute permute_copy pixel_shuffle pixel_unshuffle reflection_pad1d
        reflection_pad2d reflection_pad3d repeat replication_pad1d replication_pad2d replication_pad3d reshape
        resolve_conj resolve_neg roll scalar_tensor select.int select_backward select_copy.int slice.Tensor
        slice_backward slice_copy.Tensor split.Tensor split_copy.Tensor split_with_sizes split_with_sizes_copy squeeze
        squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims stack sum sum.dim_IntList t t_copy take
        transpose.int transpose_copy.int tril triu unbind.int unbind_copy.int unfold unfold_backward unfold_copy
        unsqueeze unsqueeze_copy view view_copy zero zeros_like
    """,
    (1,): "full",
    (0, 1): """
        add.Scalar add.Tensor diagonal_scatter fill.Scalar fill.Tensor full_like reflection_pad1d_backward
        reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
        replication_pad3d_backward rsub.Scalar rsub.Tensor select_scatter slice_scatter sub.Scalar sub.Tensor
    """,
    (0, 2): """
        _unsafe_index_put constant_pad_nd index_put masked_fill.Scalar masked_fill.Tensor masked_scatter new_full put
    """,
    (0, 3): "index_add index_copy index_fill.int_Scalar index_fill.int_Tensor scatter.src scatter.value scatter_add",
    (1, 2): "where.self",
}
"""Ops that only move, add or scale elements, by the positions of the arguments that supply those."""
_PROMOTING = {aten.add, aten.full, aten.rsub, aten.sub, aten.where}
"""The ops whose result any complex argument makes complex. For the others, a `dtype` or the first argument decides."""
_REAL_VALUED = "eye eye.m new_ones ones ones_like"
_SIZES = "sym_size.int sym_numel"
_PRODUCTS = "bmm dot matmul mm mv"
_BIASED_PRODUCTS = {aten.addmm: aten.mm, aten.addmv: aten.mv, aten.baddbmm: aten.bmm}


def parts_of(ctx: Context, operand: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of a tensor, a number or a list of them. These promote as the whole would."""
    if isinstance(operand, list | tuple):
        reals, imags = zip(*(parts_of(ctx, each) for each in operand), strict=True)
        return reals, imags
    if isinstance(operand, Complex | complex):
        return operand.real, operand.imag
    if is_tensor(operand):
        return operand.widened(), ctx.full(operand.shape, 0, operand.dtype.widened)
    return operand, 0


def _partwise(positions: Sequence[int], target: OpOverload, ctx: Context, *args: Any, **kwargs: Any) -> Any:
    """The op on the real parts, and again on the imaginary ones."""
    dtype, others = kwargs.pop("dtype", None), [each for at, each in enumerate(args) if at not in positions]
    if is_complex([*others, *kwargs.values()]):
        raise Unsupported("one of its arguments cannot be complex")
    if dtype:
        kwargs["dtype"] = TORCH_DTYPES[PART_DTYPES[dtype]] if dtype in PART_DTYPES else dtype
    parts = [parts_of(ctx, each) if at in positions else (each, each) for at, each in enumerate(args)]
    real, imag = (ctx.call(target, *operands, **kwargs) for operands in zip(*parts, strict=True))
    if dtype and not dtype.is_complex:
        return _converted(real, imag)
    if not (dtype or target.overloadpacket in _PROMOTING or isinstance(args[0], Complex | list | tuple)):
        raise Unsupported("it would put complex values in a real tensor")
    return pytree.tree_map(Complex, real, imag)


def _converted(real: Tensor, imag: Tensor) -> Tensor:
    """A conversion to a real dtype drops the imaginary part, unless it asks whether the number is zero."""
    return real | imag if real.dtype is DType.BOOL else real


def _real_valued(target: OpOverload, ctx: Context, *args: Any, **kwargs: Any) -> Any:
    """A factory whose imaginary parts are 0."""
    result = _partwise((0,) if args and is_complex(args[0]) else (), target, ctx, *args, **kwargs)
    return Complex(*parts_of(ctx, result.real)) if isinstance(result, Complex) else result


def _size(target: OpOverload, ctx: Context, z: Complex, *args: Any) -> Any:
    return ctx.call(target, z.real, *args)


@lowers_complex(aten._assert_tensor_metadata.default)
def assert_metadata(ctx: Context, z: Any, size: Any, strides: Any, dtype: Any, **options: Any) -> None:
    if not isinstance(z, Complex) or dtype not in (None, COMPLEX_DTYPES[z.real.dtype]):
        raise Unsupported("its operand's dtype is not the one asserted")
    ctx.call(aten._assert_tensor_metadata.default, z.real, size, strides, **options)


@lowers_complex(torch.ops.prims.convert_element_type.default)
def convert_element_type(ctx: Context, x: Any, dtype: torch.dtype) -> Any:
    return ctx.call(aten._to_copy.default, x, dtype=dtype)


@lowers_complex(aten.copy.default)
def copy(ctx: Context, x: Tensor | Complex, source: Any, non_blocking: bool) -> Tensor | Complex:
    real, imag = (
        ctx.call(aten.copy.default, x.real if isinstance(x, Complex) else x, part) for part in parts_of(ctx, source)
    )
    return Complex(real, imag) if isinstance(x, Complex) else _converted(real, imag)


def _product(target: OpOverload, ctx: Context, a: Tensor | Complex, b: Tensor | Complex) -> Complex:
    if not (isinstance(a, Complex) and isinstance(b, Complex)):
        raise Unsupported("its operands' dtypes differ")
    return a.product(b, partial(ctx.call, target))


@lowers_complex(aten.vdot.default)
def vdot(ctx: Context, a: Tensor | Complex, b: Tensor | Complex) -> Complex:
    return _product(aten.dot.default, ctx, a.conjugate() if isinstance(a, Complex) else a, b)


def _biased_product(
    target: OpOverload, ctx: Context, bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    """The scaled product plus the scaled bias. With a `beta` of 0 the bias is not read, so its NaNs do not spread."""
    product = _product(target, ctx, a, b)
    if not isinstance(bias, Complex) or bias.real.dtype is not product.real.dtype:
        raise Unsupported("its operands' dtypes differ")
    bias = ctx.call(aten.expand.default, bias, product.shape)
    product, bias = (z if n == 1 else ctx.call(aten.mul.Tensor, z, n) for z, n in ((product, alpha), (bias, beta)))
    return product if beta == 0 else ctx.call(aten.add.Tensor, product, bias)


def _register(names: str, lowering: Callable[..., Any]) -> None:
    for target in map(overload_named, names.split()):
        lowers_complex(target)(partial(lowering, target))


for _positions, _names in _PARTWISE.items():
    _register(_names, partial(_partwise, _positions))
_register(_REAL_VALUED, _real_valued)
_register(_SIZES, _size)
_register(_PRODUCTS, _product)
for _biased, _plain in _BIASED_PRODUCTS.items():
    lowers_complex(_biased.default)(partial(_biased_product, _plain.default))
