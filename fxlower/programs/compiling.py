"""The steps of compiling that only a program has. They need the compiler, but not torch."""

from collections.abc import Sequence
from typing import Any

from fxlower.executors.choice import executor_named
from fxlower.ir import Graph
from fxlower.ir.interface import Interface, Role
from fxlower.passes.unfilled import skipping_unfilled_rows
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.stages import Settings, generate, run_stages
from fxlower.programs.blueprint import Blueprint
from fxlower.programs.module import Inputs
from fxlower.programs.state import StatePiece
from fxlower.runtime.preparation import Weights
from fxlower.saved.container import Contents
from fxlower.saved.decode import decode


def for_sessions(
    graph: Graph, interface: Interface, initial: Sequence[Any]
) -> tuple[Graph, Interface, list[StatePiece]]:
    """Uses that nothing else writes a session's state. It may gain a last piece, which counts filled rows."""
    zeroed = [at for at, each in zip(interface.positions(Role.STATE), initial, strict=False) if each is None]
    graph, interface, rows = skipping_unfilled_rows(graph, interface, zeroed) or (graph, interface, {})
    pieces = zip(interface.positions(Role.STATE), state_of(interface, initial), strict=True)
    return graph, interface, [piece._replace(rows=tuple(rows.get(at, ()))) for at, piece in pieces]


def state_of(interface: Interface, initial: Sequence[Any]) -> list[StatePiece]:
    """Pieces past the end of `initial` start as zeros."""
    types, values = {at: interface.arguments[at].type for at in interface.positions(Role.STATE)}, iter(initial)
    return [
        StatePiece(each.dtype, each.shape, next(values, None), is_generator=at == interface.generator)
        for at, each in types.items()
        if each
    ]


def compile_saved(contents: Contents, executor: str, threads: int) -> Blueprint:
    graph, interface, convention, initial, weights, repacks = decode(contents)
    graph, interface, state = for_sessions(graph, interface, initial)
    names = dict(enumerate(weights, len(graph.inputs) - len(weights)))
    arrays = Weights({at: contents.tensors[name] for at, name in names.items()})
    settings = Settings(
        executor_named(executor), Observer(), arrays, threads=threads, is_standalone=True, repacks=repacks
    )
    artifact, _ = generate(run_stages(graph, settings), interface, settings)
    return Blueprint(artifact, convention, Inputs.of(interface), state, names)
