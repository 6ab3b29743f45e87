"""What the runtime asks of an executor."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from fxlower.ir import Bindings, Graph, Node

Dump: TypeAlias = Callable[[str, str | bytes], None]
"""Saves one stage of a compilation under a file name, such as `schedule.txt` or `model.onnx`."""


class Executable(Protocol):
    def __call__(self, sizes: Bindings, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        """Run on dense row-major memory, given by address; an empty tensor's address may be 0.

        Safe to call from several threads at once. Raises only what a `check` node says, or MemoryError.
        """


class Executor(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def updates_in_place(self) -> bool:
        """Whether an output that is a scatter's result may have the address of the input that is its data.

        The runtime does that only if nothing else reads that input. No check may then fail after the scatter wrote.
        """

    @property
    def has_own_threads(self) -> bool:
        """Whether it computes on a thread pool other than PyTorch's."""

    def supports(self, node: Node) -> bool:
        """Asked of pure ops only. A refused composite is expanded; a refused primitive runs on numpy."""

    def compile(self, graph: Graph, dump: Dump | None) -> Executable:
        """An output may be any value: an input, a constant, or one that is listed twice."""
