"""A schedule: the kernels of a run in order, each with its buffers and sizes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fxlower import ops
from fxlower.executors.native.dialect import Join
from fxlower.executors.native.expr.index import Size
from fxlower.executors.native.kernels.control import CloseLoop, OpenLoop
from fxlower.executors.native.kernels.counts import ListNonzero
from fxlower.executors.native.kernels.kernel import Kernel
from fxlower.ir import Dim, Node, Value, dims


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    written: tuple[Value, ...]
    read: tuple[Value, ...]
    sizes: dict[Size, Dim]
    """What the kernel's sizes stand for. It numbers them, like its buffers, so that other launches can share it."""
    nodes: tuple[Node, ...]
    """The nodes that it computes, in order."""

    @property
    def buffers(self) -> tuple[Value, ...]:
        return self.written + self.read

    @property
    def check(self) -> ops.Check | None:
        op = self.nodes[-1].op if self.nodes else None
        return op if isinstance(op, ops.Check) else None

    @property
    def count(self) -> str | None:
        """If it lists a mask's true elements, the symbol for their number."""
        return dims.show(self.sizes[self.kernel.count]) if isinstance(self.kernel, ListNonzero) else None

    @property
    def symbols(self) -> frozenset[str]:
        return dims.symbols(*self.sizes.values())

    @property
    def joins(self) -> bool:
        """Whether it lays a request's rows beside the others' of a batch."""
        return bool(self.nodes) and isinstance(self.nodes[-1].op, Join)

    @property
    def updates_input(self) -> bool:
        return bool(self.nodes) and isinstance(self.nodes[-1].op, ops.Update) and self.written[0].node is None


@dataclass(frozen=True)
class Schedule:
    launches: list[Launch]
    outputs: list[Value]
    """The value that is stored in each output of the graph."""

    @property
    def counts(self) -> list[str]:
        """The symbols that get their values during the run."""
        return [each.count for each in self.launches if each.count]

    def loops(self) -> Iterator[tuple[int, int]]:
        """The positions of each loop's two ends, inner loops first."""
        opened = []
        for at, launch in enumerate(self.launches):
            if isinstance(launch.kernel, OpenLoop):
                opened.append(at)
            elif isinstance(launch.kernel, CloseLoop):
                yield opened.pop(), at
