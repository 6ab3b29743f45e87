"""`fxlower.lower`: a shape checker and a compiler for graphs that did not come from Dynamo."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxlower.adapter import exchange
from fxlower.adapter.compiled import Compiled, compile_graph
from fxlower.adapter.vetting import require_memory
from fxlower.frontend import lower_typed, source_of, torch_private
from fxlower.frontend.interpret.arrays import borrowed_array
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Graph
from fxlower.ir.fingerprint import fingerprint
from fxlower.ir.interface import Interface
from fxlower.options import Options
from fxlower.passes.unfilled import skipping_unfilled_rows
from fxlower.pipeline.collector import collector_paused
from fxlower.pipeline.progress import showing
from fxlower.programs.program import Program
from fxlower.programs.saving import contents_of
from fxlower.runtime.convention import Convention
from fxlower.saved.container import Contents
from fxlower.verification import function_of

_ALL_ROWS = 1 << 62


class LoweredProgram(Program):
    """It runs on the model's own tensors. Only a new session has state that nothing else can write."""

    def __init__(self, compiled: Compiled, convention: Convention) -> None:
        interface = compiled.lowered.interface
        count = len(interface.arguments) - len(interface.held)
        self._compiled, self._convention, self._held = compiled, convention, list(interface.held)
        self._names = [each.name for each in interface.arguments[:count]]
        self._tensors = [at for at, each in enumerate(interface.arguments[:count]) if each.type]
        self._written = {each.argument for each in interface.write_backs}
        self._initial = {at: _unless_zeros(x) for at, x in enumerate(interface.held) if at + count in self._written}
        zeroed = [at + count for at, initial in self._initial.items() if initial is None]
        skipping = None if compiled.options.verify else skipping_unfilled_rows(compiled.graph, interface, zeroed)
        if skipping:
            graph, interface = skipping
            self._held.append(torch.tensor(_ALL_ROWS, device="cpu"))
            interface.held = self._held
            lowered = dataclasses.replace(compiled.lowered, interface=interface)
            digest = compiled.fingerprint and fingerprint(graph, interface)
            compiled = dataclasses.replace(compiled, refine=lambda: graph, lowered=lowered, fingerprint=digest)
        self._function, self._owns_state = function_of(compiled), False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._flatten(*torch_private.as_plain_tree((args, kwargs)))
        arrays = [at for at in self._tensors if isinstance(given[at], np.ndarray | np.generic)]
        for at in arrays:
            given[at] = exchange.tensor_of(given[at], self._names[at], is_written=at in self._written)
        results = self._call(given)
        gives_arrays = 0 < len(arrays) == len(self._tensors)
        return self._convention.unflatten(list(map(exchange.array_of_result, results)) if gives_arrays else results)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, args: Sequence[Any]) -> list[Any]:
        with torch.no_grad():
            return self._function([*args, *self._held])

    def reset(self) -> None:
        with torch.inference_mode():  # The only mode in which every tensor may be written.
            for at, initial in (self._initial_with_count if self._owns_state else self._initial).items():
                if initial is None:
                    self._held[at].zero_()
                else:
                    self._held[at].copy_(initial)

    def new_session(self) -> "LoweredProgram":
        session = super().new_session()
        session._owns_state = True
        return session

    def _fresh(self) -> list[Any]:
        held = list(self._held)
        with torch.inference_mode(False):
            for at, initial in self._initial_with_count.items():
                held[at] = torch.zeros_like(held[at]) if initial is None else initial.clone()
        return held

    @property
    def _initial_with_count(self) -> dict[int, torch.Tensor | None]:
        """With the count of filled rows, if there is one."""
        return dict.fromkeys(range(len(self._compiled.lowered.interface.held), len(self._held))) | self._initial

    def _contents(self) -> Contents:
        return contents_of(self._compiled, self._convention, self._initial)

    def _source(self) -> tuple[Graph, Interface]:
        return self._compiled.graph, self._compiled.lowered.interface


def _unless_zeros(x: torch.Tensor) -> torch.Tensor | None:
    """A copy. Negative zeros count as values."""
    is_readable = torch_private.is_plain(x) and x.dtype in CORE_DTYPES
    is_zero = is_readable and not borrowed_array(require_memory(x)).ravel("K").view(np.uint8).any()
    return None if is_zero else x.detach().clone()


def lower(graph: GraphModule | ExportedProgram, *input_types: str, **options: object) -> Program:
    """Compile an aten-level graph for inputs of the given types, such as `"f32[batch,384]"`, or else for its own."""
    with showing("decompose"), collector_paused():
        chosen, source = Options.parse(options), source_of(graph)
        return LoweredProgram(compile_graph(lambda: lower_typed(source, input_types), chosen), source.convention)
