"""The executor protocol, on generated code."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from fxlower.executors.native import isa
from fxlower.executors.native.codegen.isa import Isa
from fxlower.executors.native.loader.artifact import NativeArtifact
from fxlower.executors.native.loader.linker import LLVM_VERSION
from fxlower.executors.protocol import Dump
from fxlower.host import HOST
from fxlower.ir import Graph, Node
from fxlower.passes.once import Pass

if TYPE_CHECKING:
    from fxlower.executors.native.generator import Generator


def available() -> bool:
    """Whether there is code for this processor, and this process may run it."""
    return HOST.may_run_generated_code() and isa.of_host() is not None


class NativeExecutor:
    name = "native"
    has_updates = True
    has_own_threads = False
    wants_constant_weights = False

    def __init__(self, instruction_set: Isa | None = None) -> None:
        chosen = instruction_set or isa.of_host()
        assert chosen is not None
        self.isa, self.target = chosen, f"{LLVM_VERSION} {HOST.triple} {chosen!r}"

    @functools.cached_property
    def _generator(self) -> Generator:
        """It is slow to import, and a graph from the disk cache needs none."""
        from fxlower.executors.native.generator import Generator

        return Generator(self.isa)

    def supports(self, node: Node) -> bool:
        return self._generator.supports(node)

    def passes(self) -> Sequence[Pass]:
        return self._generator.passes()

    def compile(self, graph: Graph, dump: Dump | None, shared: Collection[int] | None = None) -> NativeArtifact:
        return self._generator.compile(graph, dump, shared)
