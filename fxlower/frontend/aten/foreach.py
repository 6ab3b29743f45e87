"""The optimizers' ops on lists of tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.lowering import Context, lowers
from fxlower.frontend.torch_private import OpOverload
from fxlower.ir import ShapeError
from fxlower.ops import Operand, Tensor


def _for_each(target: OpOverload, ctx: Context, *args: Any, **kwargs: Any) -> list[Tensor]:
    """A list has an entry for each call; anything else serves them all."""
    counts = {len(arg) for arg in args if isinstance(arg, Sequence)}
    if len(counts) != 1:
        raise ShapeError(f"the lists must have one length, not {sorted(counts)}")
    rows = ([arg[at] if isinstance(arg, Sequence) else arg for arg in args] for at in range(counts.pop()))
    if target in (aten.addcmul.default, aten.addcdiv.default):
        return [ctx.call(target, *row[:3], value=row[3]) for row in rows]
    return [ctx.call(target, *row, **kwargs) for row in rows]


_ON_LISTS: dict[OpOverload, str] = {
    **{
        getattr(aten, name).default: "default"
        for name in ["abs", "exp", "log", "neg", "reciprocal", "rsqrt", "sign", "sqrt", "zero", "copy"]
    },
    **{getattr(aten, name).Tensor: "List Scalar ScalarList Tensor" for name in ("add", "mul", "div")},
    **{getattr(aten, name).Tensor: "List Scalar ScalarList" for name in ("sub", "lerp", "clamp_min", "clamp_max")},
    **{getattr(aten, name).default: "List Scalar ScalarList" for name in ("maximum", "minimum")},
    **{getattr(aten, name).default: "Scalar ScalarList" for name in ("addcmul", "addcdiv")},
    aten.pow.Tensor_Tensor: "List Scalar ScalarList ScalarAndTensor",
}
for _target, _overloads in _ON_LISTS.items():
    _packet = getattr(aten, f"_foreach_{_target.overloadpacket.__name__}")
    lowers(*(getattr(_packet, name) for name in _overloads.split()))(partial(_for_each, _target))


@lowers(aten._foreach_norm.Scalar)
def norms_of_each(ctx: Context, tensors: Sequence[Tensor], order: Operand, dtype: Any) -> list[Tensor]:
    return [ctx.call(aten.linalg_vector_norm.default, x, order, dtype=dtype) for x in tensors]
