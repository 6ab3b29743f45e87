"""Lowers `torch.cond` and `while_loop`, with their bodies."""

from collections.abc import Sequence
from typing import Any

import torch

from fxlower import ops
from fxlower.frontend.lowering import Context, Scalar, lowers_named, number_dtype
from fxlower.ir import Dim, DType, Graph, ShapeError, TensorType, dims
from fxlower.ops import Tensor


@lowers_named("invoke_subgraph")
def region(ctx: Context, body: torch.fx.GraphModule, identifier: object, *operands: Any) -> Any:
    return ctx.inline(body, *operands)


@lowers_named("cond")
def cond(ctx: Context, predicate: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    (then, results), (otherwise, _) = (_subgraph(ctx, branch, (), operands) for branch in (then, otherwise))
    nodes = then.nodes + otherwise.nodes
    local = frozenset[str]().union(*(node.op.binds for node in nodes if isinstance(node.op, ops.HostOp)))
    new_sizes: list[Dim] = []

    def either(left: Dim, right: Dim) -> Dim:
        """A size on which the branches may differ becomes a new symbol."""
        if ctx.sizes.is_equal(left, right) and local.isdisjoint(dims.symbols(left)):
            return left
        new_sizes.append(ctx.sizes.fresh())
        return new_sizes[-1]

    types = []
    for a, b in zip((each.type for each in then.outputs), (each.type for each in otherwise.outputs), strict=True):
        if (a.dtype, a.rank) != (b.dtype, b.rank):
            raise ShapeError(f"the branches return {a} and {b}")
        types.append(a.with_shape(map(either, a.shape, b.shape)))
    op = ops.Cond(tuple(types), then, otherwise, new_symbols=dims.symbols(*new_sizes))
    return _emit(ctx, op, [_pack(ctx, predicate).reshape(()).cast(DType.BOOL), *_tensors(operands)], results)


@lowers_named("while_loop")
def while_loop(ctx: Context, condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    (condition, _), (body, _) = (_subgraph(ctx, module, carried, others) for module in (condition, body))
    first = [_pack(ctx, each) for each in carried]
    for before, after in zip(first, body.outputs, strict=True):
        before.type.meet(body.sizes, after.type)
    op = ops.Loop(tuple(each.type for each in first), body, condition)
    return _emit(ctx, op, [*first, *_tensors(others)], carried)


def _subgraph(
    ctx: Context, module: torch.fx.GraphModule, varying: Sequence[Any], fixed: Sequence[Any]
) -> tuple[Graph, Sequence[Any]]:
    """Integers that are `fixed` stay the outer graph's dims; `varying` ones travel as tensors."""
    inner = ctx.nested()

    def enter(outer: Any) -> Any:
        kind = outer.type if isinstance(outer, Tensor) else TensorType(number_dtype(outer), ())
        return _unpack(inner, outer, Tensor(inner.builder, inner.builder.input(kind)))

    results = inner.inline(
        module, *map(enter, varying), *(enter(each) if isinstance(each, Tensor) else each for each in fixed)
    )
    results = results if isinstance(results, list | tuple) else [results]
    return inner.builder.finish(_pack(inner, each).value for each in results if each is not None), results


def _emit(ctx: Context, op: ops.Declared, operands: Sequence[Tensor], models: Sequence[Any]) -> tuple[Any, ...]:
    values = iter(ctx.builder.add(op, *(operand.value for operand in operands)).outputs)
    return tuple(None if model is None else _unpack(ctx, model, Tensor(ctx.builder, next(values))) for model in models)


def _tensors(operands: Sequence[Any]) -> list[Tensor]:
    return [operand for operand in operands if isinstance(operand, Tensor)]


def _pack(ctx: Context, lowered: Any) -> Tensor:
    return lowered if isinstance(lowered, Tensor) else ctx.scalar(lowered, number_dtype(lowered))


def _unpack(ctx: Context, model: Any, x: Tensor) -> Any:
    """`x` as the kind of thing that `model` is."""
    if dims.is_dim(model):
        return ctx.item(x)
    return Scalar(x.builder, x.value) if isinstance(model, Scalar | bool | float) else x
