"""`Program`: a module and one state for it, whether it was lowered or loaded."""

from __future__ import annotations

import copy
import operator
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fxlower.programs.module import Module
from fxlower.programs.state import seed_generator, state_from, written_parts
from fxlower.saved import container

if TYPE_CHECKING:
    from fxlower.ir import TensorType


class Program:
    """A compiled model, with its weights and its state. `str()` prints its core graph."""

    def __init__(
        self,
        module: Module,
        state: list[Any] | None = None,
        reset_in_place: Callable[[], None] | None = None,
        seed: int | None = None,
    ) -> None:
        """`reset_in_place` comes with a state that belongs to the model. `seed` is the one to `reset` to."""
        self._module, self._reset_in_place, self._lock = module, reset_in_place, threading.RLock()
        self._state, self._seed = module.fresh_state() if state is None else state, seed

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
        if not (module := self._module).state:
            return module.call(inputs, ())
        with self._lock:
            return self._module.call(inputs, self._state)

    def reset(self) -> None:
        """Give the state, such as a KV cache, the values that it had when the program was lowered.

        A seeded session then repeats its random numbers.
        """
        with self._lock:
            if self._reset_in_place:
                self._reset_in_place()
            else:
                self._state = self._module.fresh_state()
            self._restart_generator()

    def seed(self, seed: int) -> None:
        """From now on, random ops draw the numbers of this seed. The rest of the state stays as it is."""
        if not -(1 << 63) <= (seed := operator.index(seed)) < 1 << 64:
            raise ValueError(f"seed={seed} is not valid: use an integer of at most 64 bits")
        with self._lock:
            (self._module, self._state), self._seed = self._module.seedable(self._state), seed
            self._restart_generator()

    def _restart_generator(self) -> None:
        seed_generator(self._module.state, self._state, self._module.arrays, self._seed)

    def new_session(self, *, seed: int | None = None) -> Program:
        """A program with a fresh state of its own, which shares this one's weights and code, but not its seed."""
        session = Program(self._module)
        if seed is not None:
            session.seed(seed)
        return session

    def copy(self) -> Program:
        """A session that goes on from this one's state. It costs what has been written, not a cache's capacity."""
        with self._lock:
            parts = written_parts(self._module.state, self._state, self._module.arrays)
            return _resumed(self._module, parts, self._seed)

    def __copy__(self) -> Program:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            parts = written_parts(self._module.state, self._state, self._module.arrays)
            return _resumed, (self._module, copy.deepcopy(parts), self._seed)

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


def _resumed(module: Module, parts: list[Any], seed: int | None = None) -> Program:
    return Program(module, state_from(module.state, parts, module.arrays), seed=seed)
