"""From compiled graphs and their weights to the contents of a file. One narrowed weight exists at a time."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fxlower import ops
from fxlower.adapter.compiled import Compiled
from fxlower.adapter.frozen import Frozen
from fxlower.adapter.vetting import require_memory
from fxlower.frontend import torch_private
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Array, DType, Graph
from fxlower.ir.interface import Interface, Role
from fxlower.passes.preparation import without_large_constants
from fxlower.pipeline.stages import NARROWING, run_stages, split_off_preparation
from fxlower.runtime.convention import Convention
from fxlower.runtime.preparation import Preparer
from fxlower.saved.container import ArrayType, Draft
from fxlower.saved.decode import decode
from fxlower.saved.encode import encode
from fxlower.saved.model import SavedFunction, SavedProgram


class Saving(NamedTuple):
    """A function that is to be saved."""

    compiled: Compiled
    convention: Convention
    weights: Sequence[torch.Tensor]


def draft_of(functions: Mapping[str, Saving], initial: Mapping[str, Array | None], sizes: Mapping[str, int]) -> Draft:
    """`initial` has the first values of the state, with None for zeros."""
    tensors = _Tensors()
    saved = {name: _function(*each, initial, tensors) for name, each in functions.items()}
    try:
        decode(text := encode(SavedProgram(saved, dict(sizes))), tensors.types)
    except ValueError as error:
        raise ValueError(f"cannot save the program, since it does not fit the format: {error}") from error
    return Draft(text, tensors.types, tensors.computed())


class _Tensors:
    """The file's. What two functions or two tied layers make of the same memory is stored once."""

    def __init__(self) -> None:
        self.types: dict[str, ArrayType] = {}
        self._made: dict[Hashable, tuple[list[str], Callable[[], list[Array]]]] = {}

    def add(self, key: Hashable, types: Sequence[ArrayType], compute: Callable[[], list[Array]]) -> list[str]:
        if key not in self._made:
            names = [f"tensor{len(self.types) + at}" for at in range(len(types))]
            self.types.update(zip(names, types, strict=True))
            self._made[key] = names, compute
        return self._made[key][0]

    def add_array(self, array: Array) -> str:
        return self.add(_identity(array), [(DType.of(array), array.shape)], lambda: [array])[0]

    def computed(self) -> Iterator[tuple[str, Array]]:
        for names, compute in self._made.values():
            yield from zip(names, compute(), strict=True)


def _identity(array: Array) -> Hashable:
    return array.ctypes.data, array.dtype, array.shape, array.strides


def _function(
    compiled: Compiled,
    convention: Convention,
    tensors: Sequence[torch.Tensor],
    initial: Mapping[str, Array | None],
    stored: _Tensors,
) -> SavedFunction:
    interface, options = compiled.lowered.interface, compiled.options
    _require_no_torch(compiled.graph, interface)
    weights = Frozen(dict(zip(interface.positions(Role.WEIGHT), map(torch_private.resolved, tensors), strict=True)))
    for at, x in weights.items():
        type = interface.arguments[at].type
        if type is None or (CORE_DTYPES.get(x.dtype), x.shape) != (type.dtype, type.shape) or not x.is_cpu:
            raise ValueError(f"cannot save the program: its weight {interface.arguments[at].name!r} has changed type")
        require_memory(x)
    settings = dataclasses.replace(compiled.settings(weights), is_standalone=True)
    arrays = settings.weights
    graph, preparation = split_off_preparation(run_stages(compiled.graph, settings, NARROWING), settings, arrays.keys())
    graph, constants = without_large_constants(graph)
    preparer, names = Preparer(preparation, arrays, settings.threads), dict[int, str]()
    for each in preparation.derivations:
        key = each.recipe, *(_identity(arrays[at]) for at in each.inputs)
        names.update(zip(each.outputs, stored.add(key, each.types, functools.partial(preparer, each)), strict=True))
    firsts = (initial.get(interface.arguments[at].name) for at in interface.positions(Role.STATE))
    arguments = [each for each in interface.arguments if each.role is not Role.WEIGHT]
    return SavedFunction(
        graph,
        dataclasses.replace(interface, arguments=arguments),
        convention,
        [None if each is None else stored.add_array(each) for each in firsts],
        [*(names[at] for at in range(len(names))), *map(stored.add_array, constants)],
        repacks=options.freeze or not options.is_exact,
    )


def _require_no_torch(graph: Graph, interface: Interface) -> None:
    calls = (node for node in graph.walk() if isinstance(node.op, ops.TorchCall))
    problems = [
        f"{node.origin.op}{f' at {node.origin.source}' if node.origin.source else ''}: "
        f"{getattr(node.op, 'reason', None) or 'it needs PyTorch or Python'}"
        for node in calls
    ]
    opaque = (each for each in interface.arguments if each.type and each.type.dtype is DType.OPAQUE)
    problems += [f"{each.name}: only PyTorch can read it" for each in opaque]
    if problems:
        lines = "".join(f"\n  {each}" for each in dict.fromkeys(problems))
        if any(each.type.dtype is DType.OPAQUE for each in (*graph.inputs, *graph.outputs)):
            lines += "\nIn place of a complex input or result, use the real one that torch.view_as_real gives."
        raise ValueError(f"cannot save the program, since a saved one runs without PyTorch:{lines}")
