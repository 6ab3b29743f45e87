"""Exports a model's functions, with the sizes that differ among some example calls left open."""

import copy
import inspect
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.export import Dim

from fxlower.frontend import torch_private
from fxlower.frontend.aten.recurrent import RECURRENT_LAYERS
from fxlower.frontend.capture.sources import Source, move_last, source_of
from fxlower.frontend.interpret.layout import is_written
from fxlower.frontend.interpret.origins import name_input
from fxlower.frontend.rules.declarations import example_of
from fxlower.frontend.torch_private import pytree
from fxlower.runtime.convention import Convention, paths_of

T = TypeVar("T", bound=torch.Tensor)
Functions = Mapping[str, Callable[..., Any]]
Place = tuple[int, int | None]
"""Where a call has a size: a flat argument, and its axis, or None if the argument is an integer."""

_AXES = "fxlower_resizable_axes"
_OWNER = "call.owner"


class Example(NamedTuple):
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def sizes(self) -> dict[Place, int]:
        leaves = list(enumerate(pytree.tree_leaves(self[1:])))
        axes: dict[Place, int] = {
            (at, axis): n for at, x in leaves if isinstance(x, torch.Tensor) for axis, n in enumerate(x.shape)
        }
        return {**axes, **{(at, None): x for at, x in leaves if type(x) is int}}


def resizable(buffer: T, **axes: int) -> T:
    """Marks axes of a buffer whose sizes each session may choose, as in `resizable(keys, capacity=2)`. Returns it.

    The model must write the buffer in place, and it must start as zeros. This serves `lower` with `examples`.
    """
    if not all(type(axis) is int and -buffer.dim() <= axis < buffer.dim() for axis in axes.values()) or "seed" in axes:
        raise ValueError(f"{axes} is not valid: name axes of the buffer, which has {buffer.dim()}, but none 'seed'")
    setattr(buffer, _AXES, {axis % buffer.dim(): name for name, axis in axes.items()})
    return buffer


def examples_of(given: Sequence[Any], names: Collection[str], *, is_named: bool) -> list[Example]:
    def example(each: Any) -> Example:
        match each if is_named else (*names, each):
            case (str(name), tuple(args)) if name in names:
                return Example(name, args, {})
            case (str(name), Mapping() as kwargs) if name in names:
                return Example(name, (), dict(sorted(kwargs.items())))
        form = f"a pair: one of {list(names)}, and " * is_named
        raise TypeError(f"each example must be {form}a tuple of arguments or a dict of named ones")

    return list(map(example, given))


def varying_sizes(calls: Sequence[Example]) -> list[list[Place]]:
    """The sizes that differ among one function's calls, in groups that are equal in each call."""
    sizes = [each.sizes() for each in calls]
    if len({(str(pytree.tree_structure(call[1:])), *own) for call, own in zip(calls, sizes, strict=True)}) > 1:
        raise ValueError(f"the examples of {calls[0].function!r} must all have the same arguments, of the same ranks")
    groups: dict[tuple[int, ...], list[Place]] = {}
    for place in sizes[0]:
        groups.setdefault(tuple(each[place] for each in sizes), []).append(place)
    return [places for values, places in groups.items() if len(set(values)) > 1]


def private_copy(functions: Functions) -> Functions:
    """A copy of the model that shares its parameters.

    Whatever tracing or running does to the rest, the user's model stays as it is.
    """
    parameters = {id(x): x for each in functions.values() for x in _owner_of(each).parameters()}
    return copy.deepcopy(dict(functions), parameters)


def _owner_of(function: Callable[..., Any]) -> nn.Module:
    owner = function.__self__ if isinstance(function, types.MethodType) else function
    if not isinstance(owner, nn.Module):
        raise TypeError(f"examples are for a torch.nn.Module or a method of one, not a {type(function).__name__}")
    return owner


def sources_from_examples(functions: Functions, examples: Sequence[Example]) -> dict[str, Source]:
    sources = {
        name: _source(each, [one for one in examples if one.function == name]) for name, each in functions.items()
    }
    held = [each for source in sources.values() for each in source.held.items() if hasattr(each[1], _AXES)]
    written, sizes = {id(x) for node, x in held if is_written(node)}, dict[str, int]()
    for _, x in held:
        for axis, name in getattr(x, _AXES).items():
            if id(x) not in written or x.any() or sizes.setdefault(name, x.shape[axis]) != x.shape[axis]:
                raise ValueError(f"buffers with the size {name!r} must agree on it, start as zeros, and be written")
    return sources


class _Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner, self.method = _owner_of(function), getattr(function, "__func__", None)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.method(self.owner, *args, **kwargs) if self.method else self.owner(*args, **kwargs)


class _WithBuffersAsInputs(nn.Module):
    """Export gives symbolic sizes only to inputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.call = _Call(function)
        self.axes = {path: getattr(x, _AXES) for path, x in self.call.named_buffers() if hasattr(x, _AXES)}

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], buffers: dict[str, torch.Tensor]) -> Any:
        sizes: dict[str, int] = {}
        for path, axes in self.axes.items():
            for axis, name in axes.items():
                size = buffers[path].shape[axis]
                torch_private.check(size == sizes.setdefault(name, size), f"buffers disagree about {name!r}")
        return torch.func.functional_call(self.call, buffers, args, kwargs)


def _source(function: Callable[..., Any], calls: Sequence[Example]) -> Source:
    varying = [place for group in varying_sizes(calls) for place in group]
    traced = next((each for each in calls if all(each.sizes()[place] > 1 for place in varying)), None)
    if traced is None:
        raise ValueError(f"{calls[0].function!r} needs an example in which all the sizes that vary are at least 2")
    model = _WithBuffersAsInputs(function)
    buffers = {path: model.call.get_buffer(path) for path in model.axes}
    leaves, structure = pytree.tree_flatten((traced.args, traced.kwargs, buffers))
    varying += [(at, axis) for at, x in enumerate(leaves) for axis in getattr(x, _AXES, ())]
    specs = [_spec(x, {axis for place, axis in varying if place == at}) for at, x in enumerate(leaves)]
    args = structure.unflatten([x.clone() if isinstance(x, torch.Tensor) else x for x in leaves])  # No two alike.
    with torch_private.exporting(RECURRENT_LAYERS):
        program = torch.export.export(model, args, dynamic_shapes=torch_private.dynamic_shapes_of(args, specs))
    source = source_of(program)
    _name_inputs(source, function)
    _unwrap_module_paths(source.module)
    _hold_buffers(source, buffers)
    return source


def _spec(leaf: Any, varying: Collection[int | None]) -> Any:
    if isinstance(leaf, torch.Tensor):
        return dict.fromkeys(varying, Dim.AUTO)
    return Dim.AUTO if varying else None


def _name_inputs(source: Source, function: Callable[..., Any]) -> None:
    """Names the inputs after the function's own parameters, and not the wrapper's."""
    args, kwargs, _ = source.convention.parameters.values()
    assert isinstance(args, tuple)
    assert isinstance(kwargs, dict)
    parameters = dict(zip(_positional_names(function), args, strict=False)) | kwargs
    source.convention = Convention(parameters, len(args), source.convention.returns)
    placeholders = source.module.graph.find_nodes(op="placeholder")
    for node, (name, *keys) in zip(placeholders, paths_of(parameters), strict=False):
        name_input(node, name + "".join(f"[{key!r}]" for key in keys))
        example = example_of(node)
        sizes = (
            {f"{name}_{at}": n for at, n in enumerate(example.shape)} if torch.is_tensor(example) else {name: example}
        )
        for own_name, size in sizes.items() if name.isidentifier() and not keys else ():
            if isinstance(size, torch.SymInt) and (symbol := torch_private.expression(size)).is_Symbol:
                source.size_names.setdefault(symbol.name, own_name)


def _unwrap_module_paths(module: torch.fx.GraphModule) -> None:
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        stack = node.meta.get("nn_module_stack", {}).items()
        node.meta["nn_module_stack"] = {
            key: (path.removeprefix(_OWNER).lstrip("."), kind) for key, (path, kind) in stack if path.startswith(_OWNER)
        }


def _positional_names(function: Callable[..., Any]) -> Iterator[str]:
    for each in inspect.signature(
        function.forward if isinstance(function, nn.Module) else function
    ).parameters.values():
        if each.kind is each.VAR_POSITIONAL:
            yield from (f"{each.name}{at}" for at in itertools.count())
        yield each.name


def _hold_buffers(source: Source, buffers: Mapping[str, torch.Tensor]) -> None:
    """The inputs that stood in for resizable buffers become tensors of the model again."""
    held, placeholders = source.held, source.module.graph.find_nodes(op="placeholder")
    inputs = dict(zip(placeholders[len(placeholders) - len(held) - len(buffers) :], buffers.items(), strict=False))
    for node, (path, x) in inputs.items():
        name_input(node, path.removeprefix("owner."))
        for axis, name in getattr(x, _AXES).items():
            if not (symbol := torch_private.expression(example_of(node).shape[axis])).is_Symbol:
                raise ValueError(f"the model fixes the size {name!r} of {path.removeprefix('owner.')}, in Python")
            source.size_names[symbol.name], source.sizes[name] = name, x.shape[axis]
    source.tensors = move_last(source.module.graph, {node: x for node, (_, x) in inputs.items()} | held)
