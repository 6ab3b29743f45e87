"""What torch declares of an op."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

aten = torch.ops.aten


def written_operands(target: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The operands that an op's schema declares it to write to."""
    if isinstance(target, OpOverloadPacket) and target.overloads() == ["default"]:
        target = target.default
    parameters = target._schema.arguments if isinstance(target, OpOverload) else []
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
    return [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]


def is_mutating(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def out_of_place_twin(target: Any) -> OpOverload | None:
    """`aten.add.Tensor` for `aten.add_.Tensor`."""
    name = target.overloadpacket.__name__
    if not name.endswith("_") or is_random(target):
        return None
    return getattr(getattr(aten, name[:-1], None), target._overloadname, None)


def is_view(target: object) -> bool:
    """Whether its results share memory with its first argument."""
    return isinstance(target, OpOverload) and bool(target.is_view or target is aten._unsafe_view.default)


def is_random(target: object) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def is_composite(target: Any) -> bool:
    """Whether torch defines it by other ops, through `target.decompose`."""
    return bool(target._can_decompose())


def positional_arguments(
    target: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """One spelling of a call: all that may be positional is, with the schema's defaults filled in."""
    positional, keywords = list(args), dict(kwargs)
    for parameter in target._schema.arguments[len(args) :]:
        if parameter.kwarg_only:
            break
        if parameter.name not in keywords and not parameter.has_default_value():
            raise ValueError(f"{target} is missing its argument {parameter.name!r}")
        positional.append(keywords.pop(parameter.name, parameter.default_value))
    return positional, keywords


def takes_keyword(target: OpOverload, name: str) -> bool:
    return any(each.kwarg_only and each.name == name for each in target._schema.arguments)


def axis_argument(target: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call's `dim`, which is the last axis unless given."""
    positional, keywords = positional_arguments(target, args, kwargs)
    names = (parameter.name for parameter in target._schema.arguments)
    return (dict(zip(names, positional, strict=False)) | keywords).get("dim", -1)


def decomposition_of(target: OpOverload) -> Callable[..., Any]:
    return decomposition_table[target]


def higher_order_name(target: object) -> str:
    return target.name() if isinstance(target, HigherOrderOperator) else ""
