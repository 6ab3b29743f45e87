"""The flat arguments that a function's caller passes, and the conversions that they get."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fxlower.runtime.dtypes import DType, is_bfloat16

if TYPE_CHECKING:
    from fxlower.ir.interface import Interface

_PLAIN = np.ndarray, np.memmap, list, tuple, int, float, bool


class Inputs(NamedTuple):
    names: list[str]
    tensors: dict[int, DType]
    """The dtypes of those that are tensors, by position."""
    written: list[int]
    """The positions of those that a call updates in place."""

    @staticmethod
    def of(interface: Interface) -> Inputs:
        from fxlower.ir.interface import Role

        given = {at: interface.arguments[at] for at in interface.positions(Role.INPUT)}
        written = [each.argument for each in interface.write_backs if each.argument in given]
        dtypes = {at: each.type.dtype for at, each in given.items() if each.type}
        return Inputs([each.name for each in given.values()], dtypes, written)

    def converted(self, at: int, x: Any) -> Any:
        """The value as an array of the input's dtype, if numpy's `same_kind` rule allows that.

        Else as it is, to be refused.
        """
        dtype, name = self.tensors[at], self.names[at]
        if not (type(x) in _PLAIN or isinstance(x, np.generic)) or dtype is DType.OPAQUE or at in self.written:
            return x
        try:
            array = np.asarray(x)
        except ValueError as error:
            raise ValueError(f"input {name!r} is not an array: {error}") from None
        if array.dtype == dtype.numpy:
            return array
        is_float, is_blank = (
            array.dtype.kind == "f" or is_bfloat16(array),
            x is not array and not array.size,
        )
        if not (is_blank or np.can_cast(array.dtype, np.float64 if dtype.is_float else dtype.numpy, "same_kind")):
            return array
        with np.errstate(all="ignore"):
            result = array.astype(dtype.numpy)
            if not is_float and ((result != array) | (result.astype(array.dtype) != array)).any():
                raise ValueError(f"input {name!r} holds an integer that does not fit {dtype}")
        return result
