"""What the pipeline asks of an executor."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol, TypeAlias

from fxlower.ir import Graph, Node
from fxlower.passes.once import Pass
from fxlower.runtime.artifact import Code

Dump: TypeAlias = Callable[[str, str | bytes], None]
"""Saves one stage of a compilation under a file name, such as `schedule.txt` or `model.onnx`."""


class Executor(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def has_updates(self) -> bool:
        """Whether it supports `Update`. It then makes no update of an input once a check of the run has failed."""

    @property
    def has_own_threads(self) -> bool:
        """Whether it computes on a thread pool other than PyTorch's."""

    @property
    def wants_constant_weights(self) -> bool:
        """Whether it gains from a copy of each frozen weight, even of one that is used as it is."""

    @property
    def target(self) -> str | None:
        """All that its code depends on besides the graph. None if that code cannot be cached."""

    def supports(self, node: Node) -> bool:
        """Whether it runs the node.

        Of the host ops, only `Loop` and `Nonzero` are asked about. A refused composite is expanded; a refused primitive
        runs on numpy.
        """

    def passes(self) -> Sequence[Pass]:
        """What `compile` expects to have been run, in order."""

    def compile(self, graph: Graph, dump: Dump | None, shared: Collection[int] | None = None) -> Code:
        """An output may be any value: an input, a constant, or one that is listed twice.

        With `shared`, the code will serve batches of requests, which have those inputs in common.
        """
