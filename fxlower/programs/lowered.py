"""`fxlower.lower`: a shape checker and a compiler for graphs that did not come from Dynamo."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fxlower.adapter import exchange
from fxlower.adapter.compiled import Compiled, compile_graph
from fxlower.adapter.tensors import TENSORS
from fxlower.adapter.vetting import require_memory
from fxlower.frontend import Lowered, lower_typed, source_of, torch_private
from fxlower.frontend.aten.random import DRAWS_IN_TORCH
from fxlower.frontend.capture.sources import Source
from fxlower.frontend.interpret.arrays import borrowed_array, to_array
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Graph
from fxlower.ir.fingerprint import fingerprint
from fxlower.ir.interface import Interface, Role
from fxlower.options import Options
from fxlower.pipeline.collector import collector_paused
from fxlower.pipeline.progress import showing
from fxlower.programs.compiling import for_sessions, state_of
from fxlower.programs.module import Inputs, Module
from fxlower.programs.program import Program
from fxlower.programs.saving import contents_of
from fxlower.programs.seeding import with_generator
from fxlower.programs.state import fresh_state
from fxlower.saved.container import Contents
from fxlower.verification import function_of

_ALL_ROWS = 1 << 62


class LoweredModule(Module):
    """It runs on torch tensors, and reads the model's own weights."""

    arrays = TENSORS

    def __init__(
        self, compiled: Compiled, source: Source, initial: Sequence[Any], seeded: Lowered | None = None
    ) -> None:
        """If `compiled` draws from PyTorch's generator, `seeded` is the same graph with a generator of its own."""
        interface, self._compiled, self.convention = compiled.lowered.interface, compiled, source.convention
        count, self.inputs, self._source, self._seeded = len(initial), Inputs.of(interface), source, seeded
        self._models_state, self._weights = source.tensors[:count], source.tensors[count:]
        self._initial, self.state = initial, state_of(interface, initial)
        if count and not compiled.options.verify:
            graph, interface, self.state = for_sessions(compiled.graph, interface, self._initial)
            lowered = dataclasses.replace(compiled.lowered, interface=interface)
            digest = compiled.fingerprint and fingerprint(graph, interface)
            compiled = dataclasses.replace(compiled, refine=lambda: graph, lowered=lowered, fingerprint=digest)
        self._function = function_of(compiled)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a program from fxlower.lower cannot be pickled: save it, and pickle what fxlower.load gives")

    def on_the_models_state(self) -> Program:
        return Program(self, self._completed(self._models_state), self._reset_the_model)

    def _completed(self, state: list[Any]) -> list[Any]:
        """The model's pieces of a state, and then this module's. Anyone may have written those, so all rows count."""
        count = len(self._models_state)
        own = [each._replace(initial=None if each.is_generator else _ALL_ROWS) for each in self.state[count:]]
        return state[:count] + fresh_state(own, self.arrays)

    def seedable(self, state: list[Any]) -> tuple[Module, list[Any]]:
        if self._seeded is None:
            return self, state
        if self._compiled.options.verify:
            raise ValueError("verify=True compares with eager, which draws from PyTorch: use torch.manual_seed")
        return self._twin, self._twin._completed(state)

    @functools.cached_property
    def _twin(self) -> "LoweredModule":
        return LoweredModule(self._standalone, self._source, self._initial)

    @functools.cached_property
    def _standalone(self) -> Compiled:
        """The graph with a generator of its own, if it draws."""
        seeded = self._seeded
        return self._compiled if seeded is None else compile_graph(lambda: seeded, self._compiled.options)

    @torch.inference_mode()  # The only mode in which every tensor may be written.
    def _reset_the_model(self) -> None:
        for x, initial in zip(self._models_state, self._initial, strict=True):
            if initial is None:
                x.zero_()
            else:
                x.copy_(exchange.tensor_of_result(initial))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.convention.flatten(*torch_private.as_plain_tree((args, kwargs)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self, inputs: list[Any], state: Sequence[Any]) -> list[Any]:
        names, tensors, written = self.inputs
        arrays = [at for at in tensors if isinstance(inputs[at], np.ndarray | np.generic)]
        for at in arrays:
            inputs[at] = exchange.tensor_of(inputs[at], names[at], is_written=at in written)
        with torch.no_grad():
            results = self._function([*inputs, *state, *self._weights])
        return list(map(exchange.array_of_result, results)) if 0 < len(arrays) == len(tensors) else results

    def contents(self) -> Contents:
        generator = [None] * (self._standalone.lowered.interface.generator is not None)
        return contents_of(self._standalone, self.convention, [*self._initial, *generator], self._weights)

    def source(self) -> tuple[Graph, Interface]:
        return self._compiled.graph, self._compiled.lowered.interface


def _initial_value(x: torch.Tensor) -> Any:
    """A copy, as a `StatePiece` keeps it. Negative zeros count as values."""
    if not (torch_private.is_plain(x) and x.dtype in CORE_DTYPES):
        with torch.inference_mode(False):
            return x.detach().clone()
    return to_array(x) if borrowed_array(require_memory(x)).ravel("K").view(np.uint8).any() else None


def lower(graph: GraphModule | ExportedProgram, *input_types: str, **options: object) -> Program:
    """Compile an aten-level graph for inputs of the given types, such as `"f32[batch,384]"`, or else for its own."""
    with showing("decompose"), collector_paused():
        chosen, source = Options.parse(options), source_of(graph)

        def lowered(has_generator: bool) -> Lowered:
            return with_generator(lower_typed(source, input_types, has_generator))

        compiled = compile_graph(lambda: lowered(not (chosen.fallback or chosen.verify)), chosen)
        draws = any(each.reason.endswith(DRAWS_IN_TORCH) for each in compiled.fallbacks)
        state = source.tensors[: len(source.tensors) - len(compiled.lowered.interface.positions(Role.WEIGHT))]
        module = LoweredModule(compiled, source, list(map(_initial_value, state)), lowered(True) if draws else None)
        return module.on_the_models_state()
