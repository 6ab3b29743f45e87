"""The ops that are lowered through torch's own decompositions."""

from collections.abc import Callable
from typing import Any

from fxlower.frontend.torch_private import OpOverload

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
