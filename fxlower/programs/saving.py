"""From a compiled graph and its weights to the contents of a file."""

import dataclasses
from collections.abc import Mapping

import torch

from fxlower import ops
from fxlower.adapter.compiled import Compiled
from fxlower.adapter.vetting import require_memory
from fxlower.frontend import torch_private
from fxlower.frontend.interpret.arrays import to_array
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Array, DType, Graph
from fxlower.ir.interface import Interface
from fxlower.passes.preparation import without_large_constants
from fxlower.pipeline.stages import NARROWING, detach_weights, run_stages
from fxlower.runtime.convention import Convention
from fxlower.saved import container
from fxlower.saved.decode import decode
from fxlower.saved.encode import encode
from fxlower.saved.model import SavedProgram


def contents_of(
    compiled: Compiled, convention: Convention, state: Mapping[int, torch.Tensor | None]
) -> container.Contents:
    """`state` has the initial values of some held tensors, by position. None stands for zeros."""
    interface, options = compiled.lowered.interface, compiled.options
    _require_no_torch(compiled.graph, interface)
    count = len(interface.arguments) - len(interface.held)
    weights = {at + count: torch_private.resolved(x) for at, x in enumerate(interface.held) if at not in state}
    for at, x in weights.items():
        type = interface.arguments[at].type
        if type is None or (CORE_DTYPES.get(x.dtype), x.shape) != (type.dtype, type.shape) or not x.is_cpu:
            raise ValueError(f"cannot save the program: its weight {interface.arguments[at].name!r} has changed type")
        require_memory(x)
    settings = dataclasses.replace(compiled.settings(weights), is_standalone=True)
    graph, arrays = detach_weights(run_stages(compiled.graph, settings, NARROWING), settings)
    graph, constants = without_large_constants(graph)

    initial = [None if x is None else to_array(x) for x in state.values()]
    names: dict[object, str] = {}
    tensors: dict[str, Array] = {}

    def stored(array: Array) -> str:
        """A tied weight is stored once."""
        name = names.setdefault((array.ctypes.data, array.dtype, array.shape, array.strides), f"tensor{len(names)}")
        tensors[name] = array
        return name

    program = SavedProgram(
        graph,
        _keeping(interface, [*range(count), *(at + count for at in state)]),
        convention,
        [None if each is None else stored(each) for each in initial],
        [stored(each) for each in (*arrays, *constants)],
        repacks=options.freeze or not options.is_exact,
    )
    try:
        decode(contents := container.contents_of(encode(program), tensors))
    except ValueError as error:
        raise ValueError(f"cannot save the program, since it does not fit the format: {error}") from error
    return contents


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
        raise ValueError(f"cannot save the program, since a saved one runs without PyTorch:{lines}")


def _keeping(interface: Interface, positions: list[int]) -> Interface:
    return dataclasses.replace(
        interface,
        arguments=[interface.arguments[at] for at in positions],
        write_backs=[each._replace(argument=positions.index(each.argument)) for each in interface.write_backs],
    )
