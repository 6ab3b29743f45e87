"""Describes nodes of Dynamo's graph so that equal descriptions mean that AOTAutograd would trace the same."""

import functools
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.capture.writes import call_name, tags_of
from fxlower.frontend.interpret.origins import origin_of
from fxlower.frontend.torch_private import OpOverload, OpOverloadPacket, dynamo_example

_TORCH_FOLDER = Path(torch.__file__).parent
_CHANGING_FLAGS = {"detach_", "requires_grad_", "setattr", "set_", "resize_", "resize_as_"}
_LITERALS = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Indescribable(Exception):
    """What the nodes do depends on something else than their description, such as the body of a user's function."""


class Structure(NamedTuple):
    description: str
    inputs: list[Node]
    """The other nodes that they read, in the description's order."""


def structure_of(nodes: Sequence[Node]) -> Structure:
    numbers, inputs = {node: at for at, node in enumerate(nodes)}, dict[Node, int]()

    def plain(x: Any) -> object:
        if isinstance(x, Node):
            return ("node", numbers[x]) if x in numbers else ("input", inputs.setdefault(x, len(inputs)))
        if isinstance(x, tuple | list):
            return type(x).__name__, *map(plain, x)
        if isinstance(x, slice):
            return "slice", plain(x.start), plain(x.stop), plain(x.step)
        if isinstance(x, dict):
            return "dict", *((plain(key), plain(each)) for key, each in x.items())
        if type(x) not in _LITERALS:
            raise Indescribable
        return x

    if any(torch_private.depends_on_data(dynamo_example(node)) for node in nodes):
        raise Indescribable
    calls = [(node.op, _target_of(node), plain(node.args), plain(node.kwargs)) for node in nodes]
    return Structure(repr((calls, _kinds_of(list(inputs)))), list(inputs))


def describe_graph(module: GraphModule) -> str:
    """With all that its lowering keeps of it: the names of its inputs, and where each node comes from."""
    nodes, inputs = list(module.graph.nodes), module.graph.find_nodes(op="placeholder")
    if any(map(changes_a_layout, nodes)):
        raise Indescribable
    roles = [(torch_private.source_text(node), torch_private.is_static_input(node)) for node in inputs]
    places = [(origin.module, origin.file, origin.line) for origin in map(origin_of, nodes)]
    return repr((structure_of(nodes).description, _kinds_of(inputs), roles, places))


def changes_a_layout(node: Node) -> bool:
    """Whether a node changes a tensor's layout, as `t_` does.

    Dynamo's examples of the earlier nodes then no longer show what those gave.
    """
    name = call_name(node)
    return name in _CHANGING_FLAGS or torch.Tag.inplace_view in tags_of(name)


def _target_of(node: Node) -> object:
    target: Any = node.target
    if node.op in ("placeholder", "call_method", "output"):
        return target
    if node.op == "get_attr" and isinstance(inner := getattr(node.graph.owning_module, target, None), GraphModule):
        return describe_graph(inner)
    if isinstance(target, OpOverload | OpOverloadPacket) and str(target).startswith(("aten.", "prims.")):
        return str(target)
    if isinstance(target, types.FunctionType) and _is_torchs_own(target):
        return target.__module__, target.__qualname__, target.__code__.co_firstlineno
    if isinstance(target, types.BuiltinFunctionType) and _is_builtin(target):
        return target.__module__, target.__qualname__
    if (name := torch_private.higher_order_name(target)) in ("cond", "while_loop", "scan"):
        return name
    raise Indescribable


@functools.lru_cache(1024)
def _is_torchs_own(function: types.FunctionType) -> bool:
    """Whether torch's module has the function by its name. Any other could be a wrapper of a user's."""
    is_inside = Path(function.__code__.co_filename).is_relative_to(_TORCH_FOLDER)
    return is_inside and torch_private.is_registered(function)


def _is_builtin(function: types.BuiltinFunctionType) -> bool:
    return str(function.__module__).partition(".")[0] in ("torch", "_operator", "builtins", "math")


_text = functools.lru_cache(4096)(str)


def _kinds_of(inputs: Sequence[Node]) -> list[object]:
    """What tracing sees of each, and which of them share memory."""
    storages: dict[torch.UntypedStorage, int] = {}

    def kind(x: Any) -> object:
        if isinstance(x, torch.SymInt):
            return _text(torch_private.expression(x))
        if type(x) is int:
            return str(x)
        if not torch_private.is_plain_example(x):
            raise Indescribable
        layout = [list(map(kind, each)) for each in (x.shape, x.stride(), [x.storage_offset()])]
        flags = x.requires_grad, x.is_leaf, x.is_neg(), x.is_conj(), x.is_inference()
        return x.dtype, x.device, layout, flags, storages.setdefault(x.untyped_storage(), len(storages))

    return [kind(dynamo_example(node)) for node in inputs]
