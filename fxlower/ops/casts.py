"""Ops that change a value's type, or assert something of it."""

from dataclasses import dataclass

import numpy as np

from fxlower.ir import Array, Concrete, DType, Op, Sizes, TensorType
from fxlower.ops.elementwise import Pointwise


@dataclass(frozen=True)
class Cast(Pointwise):
    """Converts as eager does: to and from 16-bit floats by way of f32, from floats to integers by way of i64 or i32.

    What does not fit that, NaN included, gives its lowest value on every processor.
    """

    dtype: DType
    unprinted = ("dtype",)

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        return x.with_dtype(self.dtype)

    def compute(self, out: Concrete, x: Array) -> Array:
        if DType.of(x).is_half or self.dtype.is_half:
            x = x.astype(DType.F32.numpy)
        if DType.of(x).is_float and self.dtype.is_integer:
            wide = DType.I64 if self.dtype in (DType.U8, DType.I64) else DType.I32
            x = np.where(np.abs(x) < -float(wide.lowest), x, x.dtype.type(wide.lowest)).astype(wide.numpy)
        return x.astype(out.dtype, copy=False)


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """The same bits, read as another type of the same width. Neither is bool."""

    dtype: DType
    unprinted = ("dtype",)

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        self.expect(x.dtype.itemsize == self.dtype.itemsize, "the widths must match")
        self.expect(DType.BOOL not in (x.dtype, self.dtype), "bool has no defined bits")
        return x.with_dtype(self.dtype)

    def compute(self, out: Concrete, x: Array) -> Array:
        return x.view(out.dtype)


@dataclass(frozen=True)
class TensorStaticInfoCast(Op):
    """Changes no value, only what is known of it. Refinement removes it, so no executor meets one."""

    declared: TensorType
    takes_any_value = True
    unprinted = ("declared",)

    def infer(self, sizes: Sizes, x: TensorType) -> TensorType:
        return x.meet(sizes, self.declared)

    def compute(self, out: Concrete, x: Array) -> Array:
        return x.reshape(out.shape)


@dataclass(frozen=True)
class Check(Op):
    """Raises `error(message)` unless every element is true. Every other op is total."""

    error: type[Exception]
    message: str

    @property
    def is_effect(self) -> bool:
        return True

    def infer(self, sizes: Sizes, condition: TensorType) -> tuple[()]:
        self.expect(condition.dtype is DType.BOOL, "the condition must be bool")
        return ()

    def compute(self, out: None, condition: Array) -> None:
        if not condition.all():
            raise self.error(self.message)
