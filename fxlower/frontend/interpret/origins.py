"""Finds the place in the user's program that an FX node stands for."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from fxlower.frontend import torch_private
from fxlower.frontend.rules.calls import name_of
from fxlower.ir import Origin

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH_FOLDER = f"{Path(torch.__file__).parent}/"
_SCOPE = re.compile(r"^[LG](?=\[)|\._(?:modules|parameters|buffers)(?=\[)")
_SUBSCRIPT = re.compile(r"\[(?:'([^']*)'|(\d+))\]")
_INPUT_NAME = "fxlower_input_name"


def origin_of(node: torch.fx.Node) -> Origin:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    module = _module_path(list(modules.values())[-1][0]) if modules else ""
    return Origin(node.name, op_name(node), module, *_innermost_user_frame(node.stack_trace or ""))


def op_name(node: torch.fx.Node) -> str:
    """AOTAutograd wraps ops that mutate or have effects; users know them by their own names."""
    wrapped = [arg for arg in node.args[:3] if isinstance(arg, torch_private.OpOverload)]
    return name_of(wrapped[0] if wrapped else node.target)


def name_inputs(module: torch.fx.GraphModule, sources: Sequence[str]) -> None:
    """AOTAutograd calls its inputs `arg0_1` and so on; note what the user calls them."""
    for node in module.graph.find_nodes(op="placeholder"):
        if (position := torch_private.position_in_dynamo_graph(node)) is not None:
            name_input(node, _dotted(sources[position]).removeprefix("self.").removeprefix("kwargs."))


def name_input(placeholder: torch.fx.Node, name: str) -> None:
    placeholder.meta[_INPUT_NAME] = name


def input_name(placeholder: torch.fx.Node) -> str:
    return str(placeholder.meta.get(_INPUT_NAME, placeholder.name))


def _dotted(source: str) -> str:
    """`L['self']._modules['layers'][0].norm` becomes `self.layers.0.norm`."""
    return _SUBSCRIPT.sub(lambda found: f".{found[1] or found[2]}", _SCOPE.sub("", source)).lstrip(".")


@functools.lru_cache(4096)
def _module_path(source: str) -> str:
    """A node's module, from the compiled model down. Dynamo's paths start with the variable that holds it."""
    return _dotted(source).partition(".")[2] if _SCOPE.match(source) else source


@functools.lru_cache(4096)
def _innermost_user_frame(stack_trace: str) -> tuple[str, int]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace)]
    return ([frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames or [("", 0)])[-1]
