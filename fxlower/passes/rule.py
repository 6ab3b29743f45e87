"""What a rewrite rule is, and how one looks at its operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from fxlower.ir import Builder, Node, Op, Value
from fxlower.ops import Broadcast, Constant, Reshape, Tensor

SomeOp = TypeVar("SomeOp", bound=Op)


@dataclass(frozen=True)
class Declined:
    """The rule's pattern is there, but the named guard forbids the rewrite."""

    guard: str


@dataclass(frozen=True)
class Rule:
    """`function(op, *operands)` builds a replacement, declines, or returns None if its pattern is not there."""

    name: str
    op_types: tuple[type[Op], ...]
    function: Callable[..., Tensor | Declined | None]

    def __call__(self, builder: Builder, node: Node) -> Value | Declined | None:
        outcome = self.function(node.op, *(Tensor(builder, value) for value in node.inputs))
        return outcome.value if isinstance(outcome, Tensor) else outcome


def rule(*op_types: type[Op]) -> Callable[[Callable[..., Tensor | Declined | None]], Rule]:
    return lambda function: Rule(function.__name__, op_types, function)


def made_by(x: Tensor, op_type: type[SomeOp]) -> tuple[SomeOp, list[Tensor]] | None:
    """The op and operands that computed `x`, if the op is of this type."""
    node = x.value.node
    if node is None or not isinstance(node.op, op_type):
        return None
    return node.op, [Tensor(x.builder, value) for value in node.inputs]


def operands_of(x: Tensor, op: Op) -> list[Tensor] | None:
    """The operands that computed `x`, if just this op did."""
    found = made_by(x, type(op))
    return found[1] if found and found[0] == op else None


def uniform_value(x: Tensor) -> float | None:
    """The value of every element, if `x` is a small constant of one value, perhaps broadcast."""
    if found := made_by(x, Broadcast):
        x = found[1][0]
    constant = made_by(x, Constant)
    return constant[0].uniform_value if constant else None


def as_matrix(x: Tensor, factor: Tensor) -> Tensor | None:
    """The right factor of a product as one matrix of known size, if it is the same for all of x's batch."""
    node = factor.value.node
    if node and isinstance(node.op, Broadcast | Reshape) and factor.shape[:-2] == x.shape[:-2] != ():
        source = Tensor(x.builder, node.inputs[0])
        factor = source if source.type.ranked and source.shape == factor.shape[-2:] else factor
    return factor if factor.rank == 2 and factor.type.is_static and factor.numel > 0 else None
