"""From the contents of a file to a blueprint. It needs the compiler, but not torch."""

import dataclasses

from fxlower.executors.choice import executor_named
from fxlower.passes.unfilled import skipping_unfilled_rows
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.stages import Settings, generate, run_stages
from fxlower.programs.blueprint import Blueprint, StatePiece
from fxlower.saved.container import Contents
from fxlower.saved.decode import decode


def compile_saved(contents: Contents, executor: str, threads: int) -> Blueprint:
    graph, interface, convention, initial, weights, repacks = decode(contents)
    count = len(interface.arguments) - len(initial)
    zeroed = [at for at, tensor in enumerate(initial, count) if tensor is None]
    if skipping := skipping_unfilled_rows(graph, interface, zeroed):
        (graph, interface), initial = skipping, [*initial, None]
    held = [dataclasses.replace(each, is_dense=True) for each in interface.arguments[count:]]
    interface.arguments[count:], interface.weights = held, frozenset(range(count, len(interface.arguments)))

    names = dict(enumerate(weights, len(graph.inputs) - len(weights)))
    arrays = {at: contents.tensors[name] for at, name in names.items()}
    settings = Settings(
        executor_named(executor), Observer(), arrays, threads=threads, is_standalone=True, repacks=repacks
    )
    artifact, _ = generate(run_stages(graph, settings), interface, settings)
    state = [
        StatePiece(each.type.dtype, each.type.shape, tensor)
        for each, tensor in zip(held, initial, strict=True)
        if each.type
    ]
    return Blueprint(artifact, convention, [each.name for each in interface.arguments[:count]], state, names)
