"""Builds the `torch_call` nodes that leave work in PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxlower.frontend import torch_private
from fxlower.frontend.lowering import TORCH_DTYPES, Context, Scalar, number_dtype
from fxlower.frontend.rules.declarations import Declarations
from fxlower.frontend.rules.fakes import is_symbolic
from fxlower.frontend.torch_private import OpOverload, pytree
from fxlower.ir import OPAQUE, Dim, TensorType, Value, dims
from fxlower.ops import Tensor, TorchCall

_Filler = Callable[[Sequence[Any], Sequence[int]], Any]


def emit_call(
    ctx: Context,
    target: str,
    function: Callable[..., Sequence[Any]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[TensorType],
    reason: str | None,
    new_symbols: frozenset[str] = frozenset(),
    *,
    is_view: bool = False,
) -> list[Tensor]:
    """`function` returns one object for each of `results`. A call with a `reason` is a fallback."""
    operands: list[Value] = []
    integers: list[Dim] = []

    def filler(argument: Any) -> _Filler:
        if isinstance(argument, Tensor):
            operands.append(argument.value)
            slot = len(operands) - 1
            return (
                (lambda given, _: given[slot].item()) if isinstance(argument, Scalar) else lambda given, _: given[slot]
            )
        if is_symbolic(argument):
            integers.append(argument)
            slot = len(integers) - 1
            return lambda _, given: given[slot]
        if isinstance(argument, dict):
            named = {name: filler(item) for name, item in argument.items()}
            return lambda *given: {name: fill(*given) for name, fill in named.items()}
        if isinstance(argument, list | tuple):
            container, items = list if isinstance(argument, list) else tuple, [filler(item) for item in argument]
            return lambda *given: container([fill(*given) for fill in items])
        return lambda *_: argument

    fill_args, fill_kwargs = filler(list(args)), filler(dict(kwargs))

    def call(operands: Sequence[Any], integers: Sequence[int]) -> Sequence[Any]:
        return function(*fill_args(operands, integers), **fill_kwargs(operands, integers))

    op = TorchCall(tuple(results), target, call, tuple(integers), reason, is_view, new_symbols=new_symbols)
    return [Tensor(ctx.builder, value) for value in ctx.builder.add(op, *operands).outputs]


def call_like(
    ctx: Context,
    declarations: Declarations,
    target: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    example: Any,
    reason: str | None,
) -> Any:
    """Call `function` in PyTorch, and return its lowered results in the structure of their fake `example`."""
    leaves, structure = pytree.tree_flatten(example)
    varying = [at for at, leaf in enumerate(leaves) if leaf is not None and not isinstance(leaf, int | float | str)]

    new_sizes: list[Dim] = []

    def new_size(axis: int) -> Dim:
        new_sizes.append(ctx.sizes.fresh())
        return new_sizes[-1]

    def type_of(leaf: Any) -> TensorType:
        if isinstance(leaf, torch.Tensor):
            return declarations.type_of(leaf, new_size)
        return (
            TensorType(number_dtype(leaf), ())
            if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool)
            else OPAQUE
        )

    def flat_call(*args: Any, **kwargs: Any) -> list[Any]:
        result = function(*args, **kwargs)
        real = [result] if structure.is_leaf() else structure.flatten_up_to(result)
        return [_as_tensor(real[at]) for at in varying]

    types = [type_of(leaves[at]) for at in varying]
    results = emit_call(ctx, target, flat_call, args, kwargs, types, reason, dims.symbols(*new_sizes))
    for at, result in zip(varying, results, strict=True):
        leaves[at] = _as_lowered(ctx, declarations, leaves[at], result)
    return structure.unflatten(leaves)


def with_dtype_pinned(target: Callable[..., Any], example: Any) -> Callable[..., Any]:
    """An op that makes floats without a float operand would give the default dtype of the moment."""
    if not (isinstance(target, OpOverload) and isinstance(example, torch.Tensor) and example.is_floating_point()):
        return target
    dtype, takes_dtype = example.dtype, torch_private.takes_keyword(target, "dtype")

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if torch.get_default_dtype() is dtype or any(x.is_floating_point() or x.is_complex() for x in tensors):
            return target(*args, **kwargs)
        if takes_dtype:
            return target(*args, **kwargs | {"dtype": dtype})
        if torch.Tag.pointwise in target.tags:
            args = tuple(each.to(dtype) if isinstance(each, torch.Tensor) else each for each in args)
        return target(*args, **kwargs)

    return call


def name_of(target: object) -> str:
    """`aten.add.Tensor` for an op, `mul` for a Python function."""
    return str(target) if isinstance(target, str) or hasattr(target, "namespace") else getattr(target, "__name__", "?")


def _as_tensor(result: Any) -> Any:
    is_number = isinstance(result, int | float)
    return torch.tensor(result, dtype=TORCH_DTYPES[number_dtype(result)], device="cpu") if is_number else result


def _as_lowered(ctx: Context, declarations: Declarations, example: Any, result: Tensor) -> Any:
    if isinstance(example, torch.SymInt):
        return declarations.dim_or(example, lambda: ctx.item(result))
    return Scalar(result.builder, result.value) if isinstance(example, torch.SymFloat | torch.SymBool) else result
