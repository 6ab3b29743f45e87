"""Opens the models that were pickled after `fxlower.compile` by releases whose files name this module."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from fxlower.dynamo import models
from fxlower.options import Options


def CompiledForward(
    model: nn.Module,
    own_forward: Callable[..., Any] | None,
    parts: Sequence[nn.Module],
    dynamic: bool | None,
    options: Options,
) -> models.CompiledForward:
    (forward := models.CompiledForward(model, own_forward, dynamic, options)).install(parts)
    return forward
