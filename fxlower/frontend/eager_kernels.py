"""Ops that torch traces through Python definitions which do not do what eager does, and what capture uses instead."""

from collections.abc import Callable
from typing import Any

import torch

from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.torch_private import OpOverload


def _dropout(x: torch.Tensor, chance: float, train: bool) -> Any:
    """One that does nothing gives its input, so a write to the result must reach that."""
    return aten.native_dropout(x, chance, train)[0] if train and chance != 0 else x


EAGER_KERNELS: dict[OpOverload, Callable[..., Any] | None] = {aten.dropout.default: _dropout}
"""None stands for eager's own definition."""
