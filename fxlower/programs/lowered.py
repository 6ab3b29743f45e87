"""A program that `fxlower.lower` made. It runs on torch tensors, and reads the model's own weights."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from fxlower.adapter import exchange
from fxlower.adapter.compiled import Compiled
from fxlower.adapter.tensors import TENSORS
from fxlower.adapter.vetting import require_memory
from fxlower.frontend import torch_private
from fxlower.frontend.capture.sources import Source
from fxlower.frontend.interpret.arrays import borrowed_array, to_array
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Array, DType, Graph
from fxlower.ir.interface import Interface
from fxlower.programs.compiling import for_sessions, state_of, written_state
from fxlower.programs.inputs import Inputs
from fxlower.programs.module import Code, Convert, Module
from fxlower.programs.program import Program
from fxlower.programs.saving import Saving, draft_of
from fxlower.programs.state import State
from fxlower.runtime.function import Call, Function
from fxlower.saved.container import Draft
from fxlower.verification import function_of

_ALL_ROWS = 1 << 62


class Part(NamedTuple):
    """One function of the program."""

    source: Source
    compiled: Compiled
    seeded: Callable[[], Compiled] | None = None
    """If `compiled` draws from PyTorch's generator, this gives the same graph with a generator of its own."""

    @property
    def standalone(self) -> "Part":
        return Part(self.source, self.seeded()) if self.seeded else self

    @property
    def exact(self) -> "Part":
        """The same function at full precision, reading the weights where they lie."""
        options = dataclasses.replace(self.compiled.options, precision="exact", freeze=False, keep_exact=())
        return self._replace(compiled=dataclasses.replace(self.compiled, options=options))


class LoweredModule(Module):
    arrays = TENSORS

    def __init__(self, parts: Mapping[str, Part], original: "LoweredModule | None" = None) -> None:
        """`original` is the module that this one stands in for, once it has been seeded."""
        self._parts, self._original, sources = parts, original, [each.source for each in parts.values()]
        self._models_state = {name: x for each in sources for name, x in zip(each.state, each.tensors, strict=False)}
        self._initial: Mapping[str, Any] = (
            original._initial if original else {name: _initial_value(x) for name, x in self._models_state.items()}
        )
        self.sizes = {name: size for each in sources for name, size in each.sizes.items()}
        interfaces = {name: each.compiled.lowered.interface for name, each in parts.items()}
        self.functions = {
            name: _LoweredCode(name, part, self._initial, written_state(interfaces[n] for n in parts if n != name))
            for name, part in parts.items()
        }

    @property
    def family(self) -> object:
        return self._original or self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a program from fxlower.lower cannot be pickled: save it, and pickle what fxlower.load gives")

    def on_the_models_state(self) -> Program:
        return Program(self, self._completed(self._models_state, self.sizes), self._reset_the_model)

    def _completed(self, tensors: Mapping[str, Any], sizes: Mapping[str, int]) -> State:
        """A state with the model's pieces from `tensors`. Anyone may have written those, so all their rows count."""
        counters = {each.filled.counter for each in self.state.values() if each.filled}
        pieces = self.state | {name: self.state[name]._replace(initial=_ALL_ROWS) for name in counters}
        return State(pieces, sizes, self.arrays, {name: tensors[name] for name in self._models_state})

    def seedable(self, state: State) -> tuple[Module, State]:
        if not any(each.seeded for each in self._parts.values()):
            return self, state
        if any(each.compiled.options.verify for each in self._parts.values()):
            raise ValueError("verify=True compares with eager, which draws from PyTorch: use torch.manual_seed")
        return self._twin, self._twin._completed(state.tensors, state.sizes)

    @functools.cached_property
    def _twin(self) -> "LoweredModule":
        return LoweredModule({name: each.standalone for name, each in self._parts.items()}, self)

    @torch.inference_mode()  # The only mode in which every tensor may be written.
    def _reset_the_model(self) -> None:
        for name, x in self._models_state.items():
            if self._initial[name] is None:
                x.zero_()
            else:
                x.copy_(exchange.tensor_of_result(self._initial[name]))

    def draft(self, more: Mapping[str, Array]) -> Draft:
        functions = {
            name: Saving(each.standalone.compiled, each.source.convention, each.source.weights)
            for name, each in self._parts.items()
        }
        return draft_of(functions, self._initial, self.sizes).with_tensors(more)


class _LoweredCode(Code):
    """A function that generates its code when it is first called, since a program that is only saved needs none."""

    def __init__(self, name: str, part: Part, initial: Mapping[str, Any], written_by_others: set[str]) -> None:
        compiled, interface = part.compiled, part.compiled.lowered.interface
        self._source, self._weights = (compiled.graph, interface), part.source.weights
        self.convention, self.inputs, self.state = (
            part.source.convention,
            Inputs.of(interface),
            state_of(interface, initial),
        )
        if self.state and not compiled.options.verify:
            graph, interface, self.state = for_sessions(name, *self._source, initial, written_by_others)
            compiled = compiled.with_graph(graph, interface)
        self._compiled = compiled

    @functools.cached_property
    def _function(self) -> Function:
        return function_of(self._compiled)

    @functools.cached_property
    def _batched(self) -> Function:
        if self._compiled.options.verify:
            raise ValueError("verify=True compares one call at a time with eager: use `run`")
        interface = dataclasses.replace(self._compiled.lowered.interface, is_batched=True)
        return self._compiled.with_graph(self._compiled.graph, interface).function()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.convention.flatten(*torch_private.as_plain_tree((args, kwargs)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self, inputs: list[Any], state: Sequence[Any]) -> list[Any]:
        convert = self._enter(inputs)
        with torch.no_grad():
            return convert(self._function([*inputs, *state, *self._weights]))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin(self, inputs: list[Any], state: Sequence[Any]) -> tuple[Call, Convert]:
        convert = self._enter(inputs)
        with torch.no_grad():
            args = [x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x for x in inputs]
            return self._batched([*args, *state, *self._weights])[0], convert

    def _enter(self, inputs: list[Any]) -> Convert:
        """Turns the inputs into tensors of the right dtypes."""
        (names, dtypes, written), has_tensors = self.inputs, False
        for at, dtype in dtypes.items():
            if isinstance(x := inputs[at], torch.Tensor):
                has_tensors = True
                if CORE_DTYPES.get(x.dtype, dtype) is dtype or at in written or dtype is DType.OPAQUE:
                    continue
                x = exchange.array_of(x, names[at], is_written=False).copy()
            inputs[at] = exchange.tensor_of(self.inputs.converted(at, x), names[at], is_written=at in written)
        return list if has_tensors or not dtypes else lambda results: list(map(exchange.array_of_result, results))

    def compile_for_batches(self) -> object:
        return self._batched

    def source(self) -> tuple[Graph, Interface]:
        return self._source


def session_of(parts: Mapping[str, Part]) -> Program:
    """A program with a state of its own."""
    module = LoweredModule(parts)
    return Program(module, module.fresh_state(module.sizes))


def _initial_value(x: torch.Tensor) -> Any:
    """A copy, as a `StatePiece` keeps it. Negative zeros count as values."""
    if not (torch_private.is_plain(x) and x.dtype in CORE_DTYPES):
        with torch.inference_mode(False):
            return x.detach().clone()
    return to_array(x) if borrowed_array(require_memory(x)).ravel("K").view(np.uint8).any() else None
