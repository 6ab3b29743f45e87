"""What a program offers, wherever it came from."""

from __future__ import annotations

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fxlower.runtime.convention import Convention
from fxlower.saved import container

if TYPE_CHECKING:
    from fxlower.ir import Graph, TensorType
    from fxlower.ir.interface import Interface


class Program(ABC):
    """A compiled model, with its weights and its state. `str()` prints its core graph."""

    _convention: Convention
    _names: Sequence[str]
    """Of its flat inputs."""
    _tensors: Sequence[int]
    """The positions of those that are tensors."""
    _held: list[Any]
    """The arguments that follow those in each call, among them the state."""

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        """Takes the inputs flattened, and returns a tuple."""
        if len(args) != len(self._names):
            raise TypeError(
                f"the program takes {len(self._names)} input(s) ({', '.join(self._names)}), not {len(args)}"
            )
        return tuple(self._call(args))

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's own arguments, as tensors or numpy arrays, and returns its result as the same kind."""
        return self._convention.unflatten(self._call(self._flatten(args, kwargs)))

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Where a Python number is wanted, one of numpy's will do."""
        leaves = enumerate(self._convention.flatten(args, kwargs))
        return [x.item() if isinstance(x, np.generic) and at not in self._tensors else x for at, x in leaves]

    @abstractmethod
    def reset(self) -> None:
        """Give the state, such as a KV cache, the values that it had when the program was lowered."""

    def new_session(self) -> Self:
        """A program with a fresh state of its own, which shares this one's weights and code."""
        session = copy.copy(self)
        session._held = self._fresh()
        return session

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, the weights and the initial state to one file, for `fxlower.load`."""
        if not (path := Path(path)).parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
        container.write(path, self._contents())

    @property
    def output_types(self) -> tuple[TensorType, ...]:
        """The type of each tensor that a call returns. Each prints as it is written, such as `f32[batch,384]`."""
        graph, interface = self._source()
        return tuple(graph.outputs[each.payload].type for each in interface.results if each.kind == "tensor")

    def __str__(self) -> str:
        from fxlower.ir import format_graph

        return format_graph(self._source()[0])

    @abstractmethod
    def _call(self, args: Sequence[Any]) -> list[Any]: ...

    @abstractmethod
    def _fresh(self) -> list[Any]:
        """`_held`, with new state."""

    @abstractmethod
    def _contents(self) -> container.Contents: ...

    @abstractmethod
    def _source(self) -> tuple[Graph, Interface]: ...
