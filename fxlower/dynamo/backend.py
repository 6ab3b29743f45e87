"""The `torch.compile` entry point."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxlower.options import Options
from fxlower.pipeline.cpython import collector_paused

with collector_paused():
    from fxlower.dynamo.compilation import compile_captured
    from fxlower.verification import function_of

_MODES = (None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
"""The modes that tune Inductor.

They are accepted, and change nothing, so that switching backends is a change of one word.
"""


def backend(
    module: GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    if mode not in _MODES:
        raise ValueError(f"unknown mode {mode!r}: use one of {', '.join(map(repr, _MODES[1:]))}")
    return compile_captured(module, examples, Options.parse(options), function_of)
