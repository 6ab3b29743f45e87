"""`Program`: a module and one state for it, whether it was lowered or loaded."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fxlower.programs.module import Module
from fxlower.programs.state import fresh_state
from fxlower.saved import container

if TYPE_CHECKING:
    from fxlower.ir import TensorType


class Program:
    """A compiled model, with its weights and its state. `str()` prints its core graph."""

    def __init__(self, module: Module, borrowed: tuple[list[Any], Callable[[], None]] | None = None) -> None:
        """`borrowed` is a state that belongs to the model, with the function that resets it in place."""
        self._module = module
        self._state = borrowed[0] if borrowed else fresh_state(module.state, module.arrays)
        self._reset_in_place = borrowed[1] if borrowed else None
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
                self._state = fresh_state(self._module.state, self._module.arrays)

    def new_session(self) -> Program:
        """A program with a fresh state of its own, which shares this one's weights and code."""
        return Program(self._module)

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
