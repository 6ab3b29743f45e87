"""Decides, for each call, whether compiled code may take it. PyTorch runs the others, and the user is told."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule

from fxlower.dynamo.ledger import THREAD, GraphRecord
from fxlower.frontend import Unfaithful, torch_private
from fxlower.runtime.function import Function

Refuse = Callable[[Unfaithful], None]
"""Tells the user, or raises."""


def admit_forward(
    module: GraphModule, compile: Callable[[], Callable[..., Any]], refuse: Refuse, record: GraphRecord
) -> Callable[..., Any]:
    """`module` is Dynamo's graph, which does just what eager does."""

    def eager(args: Sequence[Any]) -> Any:
        record.calls_in_pytorch += 1
        return module(*args)

    in_torch = _in_torch(eager, refuse)
    try:
        compiled = compile()
    except Unfaithful as refusal:
        always = refusal.with_traceback(None)
        return lambda *args: in_torch(args, always)
    first_thread = threading.get_ident()

    def run(*args: Any) -> Any:
        if threading.get_ident() != first_thread:
            torch_private.keep_order_of_graphs()
        try:
            require_no_tangents(args)
            results = compiled(*args)
        except Unfaithful as refusal:
            return in_torch(args, refusal)
        record.calls += 1
        THREAD.graphs_run += 1
        return results

    return torch_private.serializable_as(compiled, run)


def admit_backward(module: GraphModule, function: Function, refuse: Refuse) -> Function:
    """`module` is the aten graph."""
    in_torch = _in_torch(lambda args: list(module(*args)), refuse)

    def run(args: Sequence[Any]) -> Any:
        try:
            require_no_tangents(args)
            return function(args)
        except Unfaithful as refusal:
            return in_torch(args, refusal)

    return run


def _in_torch(run: Callable[[Sequence[Any]], Any], refuse: Refuse) -> Callable[[Sequence[Any], Unfaithful], Any]:
    told: set[str] = set()

    def call(args: Sequence[Any], refusal: Unfaithful) -> Any:
        if str(refusal) not in told:
            refuse(refusal)
            told.add(str(refusal))
        return run(args)

    return call


def require_no_tangents(args: Sequence[Any]) -> None:
    if torch_private.may_have_tangents():
        tensors = (each for each in args if isinstance(each, torch.Tensor))
        if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
            raise Unfaithful("an input has a tangent of forward-mode AD, which compiled code would lose")
