"""Finds the place in the user's program that an FX node stands for."""

import functools
import re
from pathlib import Path

import torch

from fxlower.frontend.calls import name_of
from fxlower.ir import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_ROOT = re.compile(r"^[LG]\['\w+'\]\.?")
_CHILD = re.compile(r"(?:\._modules)?\[(?:'([^']*)'|(\d+))\]")


def origin_of(node: torch.fx.Node) -> Origin:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    module = _module_path(list(modules.values())[-1][0]) if modules else ""
    return Origin(node.name, name_of(node.target), module, *_innermost_user_frame(node.stack_trace or ""))


@functools.lru_cache(4096)
def _module_path(source: str) -> str:
    """`L['self'].layers[0].norm` becomes `layers.0.norm`."""
    return (
        _CHILD.sub(lambda found: f".{found[1] or found[2]}", _ROOT.sub(".", source)).replace("._modules", "").strip(".")
    )


@functools.lru_cache(4096)
def _innermost_user_frame(stack_trace: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    return ([frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames or [("", 0)])[-1]
