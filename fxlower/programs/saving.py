"""From a compiled graph and its weights to the contents of a file."""

import dataclasses
from collections.abc import Sequence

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
from fxlower.pipeline.stages import NARROWING, detach_weights, run_stages
from fxlower.runtime.convention import Convention
from fxlower.saved import container
from fxlower.saved.decode import decode
from fxlower.saved.encode import encode
from fxlower.saved.model import SavedProgram


def contents_of(
    compiled: Compiled, convention: Convention, initial: Sequence[Array | None], tensors: Sequence[torch.Tensor]
) -> container.Contents:
    """`initial` has the first values of the state, with None for zeros, and `tensors` are the weights."""
    interface, options = compiled.lowered.interface, compiled.options
    _require_no_torch(compiled.graph, interface)
    weights = Frozen(dict(zip(interface.positions(Role.WEIGHT), map(torch_private.resolved, tensors), strict=True)))
    for at, x in weights.items():
        type = interface.arguments[at].type
        if type is None or (CORE_DTYPES.get(x.dtype), x.shape) != (type.dtype, type.shape) or not x.is_cpu:
            raise ValueError(f"cannot save the program: its weight {interface.arguments[at].name!r} has changed type")
        require_memory(x)
    settings = dataclasses.replace(compiled.settings(weights), is_standalone=True)
    graph, arrays = detach_weights(run_stages(compiled.graph, settings, NARROWING), settings)
    graph, constants = without_large_constants(graph)

    names: dict[object, str] = {}
    named: dict[str, Array] = {}

    def stored(array: Array) -> str:
        """A tied weight is stored once."""
        name = names.setdefault((array.ctypes.data, array.dtype, array.shape, array.strides), f"tensor{len(names)}")
        named[name] = array
        return name

    program = SavedProgram(
        graph,
        dataclasses.replace(
            interface, arguments=[each for each in interface.arguments if each.role is not Role.WEIGHT]
        ),
        convention,
        [None if each is None else stored(each) for each in initial],
        [stored(each) for each in (*arrays, *constants)],
        repacks=options.freeze or not options.is_exact,
    )
    try:
        decode(contents := container.contents_of(encode(program), named))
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
