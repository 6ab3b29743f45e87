"""`Program`: a module and one state for it, whether it was lowered or loaded."""

from __future__ import annotations

import contextlib
import copy
import operator
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fxlower.programs.module import Code, Convert, Module
from fxlower.programs.state import State
from fxlower.runtime.function import Call, run_together
from fxlower.runtime.outcomes import outcomes_of, with_the_rest
from fxlower.saved import container

if TYPE_CHECKING:
    from fxlower.ir import TensorType

Request = tuple["Program", "Sequence[Any] | Mapping[str, Any]"]
"""A session, and the arguments for it: a tuple of positional ones, or a dict of named ones."""


class Function:
    """One of a program's functions, which runs on that program's state. `str()` prints its core graph."""

    def __init__(self, program: Program, name: str) -> None:
        self._program, self._name = program, name

    @property
    def _code(self) -> Code:
        return self._program._module.functions[self._name]

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        """Takes the inputs flattened, and returns a tuple."""
        names = self._code.inputs.names
        if len(args) != len(names):
            raise TypeError(f"the program takes {len(names)} input(s) ({', '.join(names)}), not {len(args)}")
        return tuple(self._call(list(args)))

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's own arguments, as tensors or numpy arrays, and returns its result as the same kind."""
        code = self._code
        return code.convention.unflatten(self._call(code.flatten(args, kwargs)))

    def _call(self, inputs: list[Any]) -> list[Any]:
        if not (code := self._code).state:
            return code.call(_with_plain_numbers(code, inputs), ())
        with self._program._lock:
            code = self._code  # Seeding may have replaced it meanwhile.
            return code.call(_with_plain_numbers(code, inputs), self._program._tensors_for(code))

    def run_together(self, requests: Iterable[Request]) -> list[Any]:
        """Runs a request on each session, with one pass over the weights. Their sizes may differ.

        Each place in the list holds what `run` would have returned, or else the exception that it would have raised.
        """
        requests = list(requests)
        sessions, family = [session for session, _ in requests], self._program._module.family
        if not all(isinstance(each, Program) and each._module.family is family for each in sessions):
            raise TypeError("each request must be a pair: a session of this program, and its arguments")
        stateful = sorted((each for each in sessions if each._module.functions[self._name].state), key=id)
        if len(set(stateful)) < len(stateful):
            raise ValueError("a session with state can have only one request in a batch")

        def finish(begun: list[tuple[Call, Convert]]) -> Iterable[Any]:
            for outcome, (_, convert) in zip(run_together([call for call, _ in begun]), begun, strict=True):
                yield outcome if isinstance(outcome, Exception) else self._code.convention.unflatten(convert(outcome))

        with contextlib.ExitStack() as locks:
            for each in stateful:
                locks.enter_context(each._lock)
            return with_the_rest(finish, outcomes_of(self._begin, requests))

    def compile_for_batches(self) -> None:
        """Does now what the first `run_together` would wait for."""
        self._code.compile_for_batches()

    def _begin(self, session: Program, arguments: Sequence[Any] | Mapping[str, Any]) -> tuple[Call, Convert]:
        if not isinstance(arguments, tuple | Mapping):
            raise TypeError(f"a request's arguments must be a tuple or a dict, not {type(arguments).__name__}")
        code = session._module.functions[self._name]
        inputs = code.flatten((), arguments) if isinstance(arguments, Mapping) else code.flatten(arguments, {})
        return code.begin(_with_plain_numbers(code, inputs), session._tensors_for(code))

    @property
    def output_types(self) -> tuple[TensorType, ...]:
        """The type of each tensor that a call returns. Each prints as it is written, such as `f32[batch,384]`."""
        graph, interface = self._code.source()
        return tuple(graph.outputs[each.payload].type for each in interface.results if each.kind == "tensor")

    def __str__(self) -> str:
        from fxlower.ir import format_graph

        return format_graph(self._code.source()[0])


def _with_plain_numbers(code: Code, inputs: list[Any]) -> list[Any]:
    for at, x in enumerate(inputs):
        if isinstance(x, np.generic) and at not in code.inputs.tensors:
            inputs[at] = x.item()
    return inputs


class Program:
    """A compiled model: named functions, with the weights and the state that they share.

    `program[name]` is one function. If there is only one, the program has that function's methods.
    """

    def __init__(
        self, module: Module, state: State, reset_in_place: Callable[[], None] | None = None, seed: int | None = None
    ) -> None:
        """`reset_in_place` comes with a state that belongs to the model. `seed` is the one to `reset` to."""
        self._module, self._state, self._reset_in_place, self._seed = module, state, reset_in_place, seed
        self._lock = threading.RLock()

    def _tensors_for(self, code: Code) -> list[Any]:
        return list(map(self._state.tensors.__getitem__, code.state))

    @property
    def functions(self) -> tuple[str, ...]:
        """The names of its functions."""
        return tuple(self._module.functions)

    @property
    def sizes(self) -> dict[str, int]:
        """This session's values of the sizes that `new_session` can choose."""
        return dict(self._state.sizes)

    @property
    def attachments(self) -> Mapping[str, bytes]:
        """What was saved with it."""
        return self._module.attachments

    def __getitem__(self, name: str) -> Function:
        if name not in self._module.functions:
            raise KeyError(f"the program has no function {name!r}: use one of {list(self.functions)}")
        return Function(self, name)

    def _only(self) -> Function:
        name, *others = self._module.functions
        if others:
            raise TypeError(f"the program has the functions {list(self.functions)}: use one, as in program[{name!r}]")
        return Function(self, name)

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        """Takes the inputs flattened, and returns a tuple."""
        return self._only()(*args)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's own arguments, as tensors or numpy arrays, and returns its result as the same kind."""
        return self._only().run(*args, **kwargs)

    def run_together(self, requests: Iterable[Request]) -> list[Any]:
        """Runs a request on each session, with one pass over the weights. One that fails gives its exception."""
        return self._only().run_together(requests)

    @property
    def output_types(self) -> tuple[TensorType, ...]:
        """The type of each tensor that a call returns. Each prints as it is written, such as `f32[batch,384]`."""
        return self._only().output_types

    def __str__(self) -> str:
        """The core graphs."""
        if len(self.functions) == 1:
            return str(self._only())
        return "\n\n".join(f"{name!r}:\n{self[name]}" for name in self.functions)

    def reset(self) -> None:
        """Give the state, such as a KV cache, the values that it had when the program was lowered.

        A seeded session then repeats its random numbers.
        """
        with self._lock:
            if self._reset_in_place:
                self._reset_in_place()
            else:
                self._state = self._module.fresh_state(self._state.sizes)
            self._state.seed(self._seed)

    def seed(self, seed: int) -> None:
        """From now on, random ops draw the numbers of this seed. The rest of the state stays as it is."""
        if not -(1 << 63) <= (seed := operator.index(seed)) < 1 << 64:
            raise ValueError(f"seed={seed} is not valid: use an integer of at most 64 bits")
        with self._lock:
            (self._module, self._state), self._seed = self._module.seedable(self._state), seed
            self._state.seed(seed)

    def new_session(self, *, seed: int | None = None, **sizes: int) -> Program:
        """A program with a fresh state of its own, which shares this one's weights and code, but not its seed.

        `sizes` are those of `resizable` state, such as a cache's capacity. The others are as in this session.
        """
        for name, size in sizes.items():
            if name not in self._module.sizes:
                raise TypeError(f"the program's state has no size {name!r}: it has {list(self._module.sizes)}")
            if type(size) is not int or size < 1:
                raise ValueError(f"{name}={size!r} is not valid: use a positive integer")
        session = Program(self._module, self._module.fresh_state(self.sizes | sizes))
        if seed is not None:
            session.seed(seed)
        return session

    def copy(self) -> Program:
        """A session that goes on from this one's state. It costs what has been written, not a cache's capacity."""
        with self._lock:
            return _resumed(self._module, self._state.written_parts(), self.sizes, self._seed)

    def __copy__(self) -> Program:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Program:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            return _resumed, (self._module, copy.deepcopy(self._state.written_parts()), self.sizes, self._seed)

    def save(self, path: str | os.PathLike[str], attachments: Mapping[str, bytes] | None = None) -> None:
        """Write the graphs, the weights and the initial state to one file, for `fxlower.load`.

        `attachments`, such as a tokenizer, are stored beside them.
        """
        if not (path := Path(path)).parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
        more = {
            container.ATTACHMENT + name: np.frombuffer(each, np.uint8) for name, each in (attachments or {}).items()
        }
        container.write(path, self._module.draft(more))


def _resumed(module: Module, parts: Mapping[str, Any], sizes: Mapping[str, int], seed: int | None) -> Program:
    (state := module.fresh_state(sizes)).restore(parts)
    return Program(module, state, seed=seed)
