"""Recurrent layers on a `PackedSequence`.

Dynamo cannot trace such a layer's `forward`, which reads the batch's size from a tensor. So that runs in eager, and
hands its one heavy op to a function that Dynamo can trace.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from fxlower.frontend import torch_private

_RECURRENCES = torch.lstm, torch.gru, torch.rnn_relu, torch.rnn_tanh


@torch_private.never_a_frame
def call_recurrent_layer(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(args[0] if args else kwargs.get("input"), PackedSequence):
        return call(*args, **kwargs)
    with _HandingOver():
        return call(*args, **kwargs)


class _HandingOver(torch.overrides.TorchFunctionMode):
    @torch_private.never_a_frame
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _recur(function, *args) if function in _RECURRENCES and not kwargs else function(*args, **kwargs or {})


def _recur(recurrence: Callable[..., Any], *args: Any) -> Any:
    return recurrence(*args)
