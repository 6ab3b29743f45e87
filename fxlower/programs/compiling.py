"""The steps of compiling that only a program has. They need the compiler, but not torch."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from fxlower.executors.choice import executor_named
from fxlower.ir import Graph, dims
from fxlower.ir.interface import Interface, Role
from fxlower.passes.unfilled import skipping_unfilled_rows
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.stages import Settings, generate, run_stages
from fxlower.programs.blueprint import Blueprint
from fxlower.programs.inputs import Inputs
from fxlower.programs.state import Filled, StatePiece
from fxlower.runtime.dtypes import Array
from fxlower.runtime.preparation import Weights
from fxlower.saved.model import SavedProgram


def written_state(interfaces: Iterable[Interface]) -> set[str]:
    """The names of the pieces that these functions write."""
    written = (each.arguments[at] for each in interfaces for at, *_ in each.write_backs)
    return {each.name for each in written if each.role is Role.STATE}


def for_sessions(
    name: str, graph: Graph, interface: Interface, initial: Mapping[str, Any], written_by_others: Collection[str]
) -> tuple[Graph, Interface, dict[str, StatePiece]]:
    """Uses that only this function writes some pieces. It may gain a last one, which counts their filled rows."""
    names, counter = (
        {at: interface.arguments[at].name for at in interface.positions(Role.STATE)},
        f"rows filled by {name}",
    )
    zeroed = [at for at, each in names.items() if initial.get(each) is None and each not in written_by_others]
    graph, interface, rows = skipping_unfilled_rows(graph, interface, zeroed, counter) or (graph, interface, {})
    pieces = state_of(interface, initial)
    for at, (stride, capacity) in rows.items():
        pieces[names[at]] = pieces[names[at]]._replace(
            filled=Filled(dims.formula(stride), dims.formula(capacity), counter)
        )
    return graph, interface, pieces


def state_of(interface: Interface, initial: Mapping[str, Any]) -> dict[str, StatePiece]:
    """Pieces that have no initial value start as zeros."""
    return {
        each.name: StatePiece(
            each.type.dtype, dims.formulas(each.type.shape), initial.get(each.name), None, at == interface.generator
        )
        for at, each in enumerate(interface.arguments)
        if each.role is Role.STATE and each.type
    }


def compile_saved(
    program: SavedProgram, name: str, tensors: Mapping[str, Array], executor: str, threads: int, *, is_batched: bool
) -> Blueprint:
    graph, interface, convention, firsts, weights, repacks = program.functions[name]
    others = written_state(each.interface for other, each in program.functions.items() if other != name)
    initial = dict(zip((interface.arguments[at].name for at in interface.positions(Role.STATE)), firsts, strict=True))
    graph, interface, state = for_sessions(name, graph, interface, initial, others)
    names = dict(enumerate(weights, len(graph.inputs) - len(weights)))
    arrays = Weights({at: tensors[each] for at, each in names.items()})
    settings = Settings(
        executor_named(executor), Observer(), arrays, threads=threads, is_standalone=True, repacks=repacks
    )
    artifact, _ = generate(run_stages(graph, settings), dataclasses.replace(interface, is_batched=is_batched), settings)
    return Blueprint(artifact, convention, Inputs.of(interface), state, names)
