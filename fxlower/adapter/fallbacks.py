"""Tells the user what stays in PyTorch."""

import collections
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxlower.frontend import Unfaithful
from fxlower.ir import Graph, Origin
from fxlower.ops import TorchCall

_MOST_LISTED = 10


class FallbackError(RuntimeError):
    """An op would run in PyTorch, and `fallback=False` forbids that."""


class FallbackWarning(UserWarning):
    """Some ops of a graph run in PyTorch. The results are right, but may come more slowly."""


class Fallback(NamedTuple):
    op: str
    types: str
    reason: str
    origin: Origin

    @property
    def is_dropout(self) -> bool:
        """Whether the op is a dropout. PyTorch draws its mask so that seeds match, which no user can or need mend."""
        return self.op.startswith("aten.bernoulli")

    def __str__(self) -> str:
        return f"{self.op}({self.types}){f' at {self.origin.source}' if self.origin.source else ''}: {self.reason}"


def fallbacks_of(graph: Graph) -> Iterator[Fallback]:
    for node in graph.walk():
        if isinstance(node.op, TorchCall) and node.op.reason is not None:
            types = ", ".join(str(value.type) for value in node.inputs)
            yield Fallback(node.op.target, types, node.op.reason, node.origin)


def report_fallbacks(fallbacks: Sequence[Fallback], *, allowed: bool) -> None:
    """Tells the user what stays in PyTorch, in one warning or one error for the whole graph."""
    counts = collections.Counter(str(each) for each in fallbacks if not (allowed and each.is_dropout))
    if not counts:
        return
    lines = [f"\n  {text}{f' ({count} times)' if count > 1 else ''}" for text, count in counts.items()]
    if not allowed:
        raise FallbackError(f"fallback=False, but these ops would run in PyTorch:{''.join(lines)}")
    more = f"\n  and {len(lines) - _MOST_LISTED} more: see fxlower.explain" if len(lines) > _MOST_LISTED else ""
    warnings.warn(f"fxlower leaves these ops in PyTorch:{''.join(lines[:_MOST_LISTED])}{more}", FallbackWarning, 2)


def report_refusal(refusal: Unfaithful, *, allowed: bool) -> None:
    place = f" at {refusal.origin.source}" if refusal.origin.source else ""
    if not allowed:
        raise FallbackError(f"fallback=False, but a whole graph would run in PyTorch: {refusal}{place}") from None
    warnings.warn(f"fxlower leaves a whole graph in PyTorch: {refusal}{place}", FallbackWarning, 2)
