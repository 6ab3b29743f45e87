"""The dtypes of complex tensors, and the table of their lowerings."""

from collections.abc import Callable

import torch

from fxlower.frontend.lowering import F, Lowering
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import DType
from fxlower.ops import Complex

PART_DTYPES = {torch.complex64: DType.F32, torch.complex128: DType.F64}
COMPLEX_DTYPES = {part: dtype for dtype, part in PART_DTYPES.items()}

COMPLEX_LOWERINGS: dict[OpOverload, Lowering] = {}


def lowers_complex(*targets: OpOverload) -> Callable[[F], F]:
    """Register the lowering for calls that have a complex tensor, number or dtype."""

    def register(lowering: F) -> F:
        COMPLEX_LOWERINGS.update(dict.fromkeys(targets, lowering))
        return lowering

    return register


def is_complex(argument: object) -> bool:
    """Whether a lowered argument is a complex tensor, number or dtype, or a list that has one."""
    if isinstance(argument, list | tuple):
        return any(map(is_complex, argument))
    return isinstance(argument, Complex | complex) or (isinstance(argument, torch.dtype) and argument.is_complex)
