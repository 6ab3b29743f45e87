"""`Program`: a module and one state for it, whether it was lowered or loaded."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fxlower.programs.module import Module
from fxlower.programs.state import state_from, written_parts
from fxlower.saved import container

if TYPE_CHECKING:
    from fxlower.ir import TensorType


class Program:
    """A compiled model, with its weights and its state. `str()` prints its core graph."""

    def __init__(
        self, module: Module, state: list[Any] | None = None, reset_in_place: Callable[[], None] | None = None
    ) -> None:
        """`reset_in_place` comes with a state that belongs to the model."""
        self._module, self._reset_in_place = module, reset_in_place
        self._state = module.fresh_state() if state is None else state
        self._turn = threading.RLock() if module.state else contextlib.nullcontext()

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        """Takes the inputs flattened, and returns a tuple."""
        names = self._module.inputs.names
        if len(args) != len(names):
            raise TypeError(f"the program takes {len(names)} input(s) ({', '.join(names)}), not {len(args)}")
        return tuple(self._call(list(args)))

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's own arguments, as tensors or numpy arrays, and returns its result as the same kind."""
        return self._module.convention.unflatten(self._call(self._module.flatten(args, kwargs)))

    def _call(self, inputs: list[Any]) -> list[Any]:
        for at, x in enumerate(inputs):
            if isinstance(x, np.generic) and at not in self._module.inputs.tensors:
                inputs[at] = x.item()
        with self._turn:
            return self._module.call(inputs, self._state)

    def reset(self) -> None:
        """Give the state, such as a KV cache, the values that it had when the program was lowered."""
        with self._turn:
            if self._reset_in_place:
                self._reset_in_place()
            else:
                self._state = self._module.fresh_state()

    def new_session(self) -> Program:
        """A program with a fresh state of its own, which shares this one's weights and code."""
        return Program(self._module)

    def copy(self) -> Program:
        """A session that goes on from this one's state. It costs what has been written, not a cache's capacity."""
        with self._turn:
            return _resumed(self._module, written_parts(self._module.state, self._state, self._module.arrays))

    def __copy__(self) -> Program:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._turn:
            parts = written_parts(self._module.state, self._state, self._module.arrays)
            return _resumed, (self._module, copy.deepcopy(parts))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, the weights and the initial state to one file, for `fxlower.load`."""
        if not (path := Path(path)).parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
        container.write(path, self._module.contents())

    @property
    def output_types(self) -> tuple[TensorType, ...]:
        """The type of each tensor that a call returns. Each prints as it is written, such as `f32[batch,384]`."""
        graph, interface = self._module.source()
        return tuple(graph.outputs[each.payload].type for each in interface.results if each.kind == "tensor")

    def __str__(self) -> str:
        from fxlower.ir import format_graph

        return format_graph(self._module.source()[0])


def _resumed(module: Module, parts: list[Any]) -> Program:
    return Program(module, state_from(module.state, parts, module.arrays))
