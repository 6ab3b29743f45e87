"""Admits a graph that counts masks only if it holds for every count, since Dynamo guesses wherever a count decides."""

import torch
from torch.fx import GraphModule, Node

from fxlower.adapter.compiled import Compiled
from fxlower.adapter.fallbacks import FallbackError
from fxlower.frontend import torch_private
from fxlower.runtime.function import Function
from fxlower.verification import function_of

_VIEW_OR_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "to"}


class _CountMatters(Exception):
    """A graph holds only for some counts."""


def function_for_any_count(module: GraphModule, compiled: Compiled) -> Function:
    """A check on a count would raise where eager may not: in eager, a count of 1 broadcasts, or is squeezed away."""
    if compiled.lowered.graph.sizes.checks_data() or any(map(_is_guessed_copy, module.graph.nodes)):
        raise _CountMatters
    return function_of(compiled)


def is_refusal(error: Exception) -> bool:
    """Whether an error says only that a function cannot be compiled with its counts."""
    cause = error.inner_exception if isinstance(error, torch_private.BackendCompilerFailed) else error
    return isinstance(cause, (_CountMatters, FallbackError, *torch_private.CANNOT_TRACE, *torch_private.TRACING_ERRORS))


def _is_guessed_copy(node: Node) -> bool:
    """With a count of 1, eager may give a view instead, and a later write would tell."""
    if getattr(node.target, "__name__", node.target) not in _VIEW_OR_COPY or not node.all_input_nodes:
        return False
    result, x = map(torch_private.dynamo_example, (node, node.all_input_nodes[0]))
    if not (isinstance(x, torch.Tensor) and torch_private.has_data_dependent_size(x)):
        return False
    return bool(result.dtype is x.dtype and result.untyped_storage() is not x.untyped_storage())
