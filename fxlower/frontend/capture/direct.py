"""Calls an inference graph without AOTAutograd's wrappers, where those would do next to nothing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fxlower.frontend import torch_private
from fxlower.frontend.capture.aliases import Function, WrittenInputs


class DirectCall(NamedTuple):
    written: WrittenInputs
    dynamic_axes: list[tuple[int, set[int]]]
    """The dynamic axes of the results. After a graph break, Dynamo takes those for symbolic from the start."""

    def of(self, function: Function) -> Callable[..., Any]:
        """What Dynamo can call."""
        checked, dynamic_axes = self.written.kept_apart_for(function), self.dynamic_axes

        def call(*args: Any) -> Any:
            if torch.is_grad_enabled():
                with torch.no_grad():
                    return call(*args)
            results = checked(args)
            for at, axes in dynamic_axes:
                torch_private.mark_dynamo_propagated_dynamic_indices(results[at], axes)
            return results

        return call
