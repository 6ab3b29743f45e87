"""Assertions on tensors."""

from collections.abc import Sequence
from typing import Any

from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.lowering import TORCH_DTYPES, Context, Unsupported, lowers
from fxlower.frontend.rules.promotion import (
    convert,
)
from fxlower.ir import Dim, DType
from fxlower.ops import Tensor


@lowers(aten._assert_async.default, aten._assert_async.msg)
def assert_async(ctx: Context, condition: Tensor, message: str = "Expected a Tensor with one nonzero value") -> None:
    convert(ctx, condition, DType.BOOL).reshape([]).check(RuntimeError, message)


@lowers(aten._assert_tensor_metadata.default)
def assert_metadata(
    ctx: Context, x: Tensor, shape: Sequence[Dim] | None, strides: object, dtype: Any, **_: Any
) -> None:
    if strides is not None or dtype not in (None, TORCH_DTYPES[x.dtype]):
        raise Unsupported("it asks about strides, or fails")
    if shape is not None:
        ctx.sizes.require_same_shape(x.shape, tuple(shape), "Tensor sizes mismatch")
