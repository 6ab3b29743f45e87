"""How dumps and diagnostics watch a compilation."""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fxlower.executors.protocol import Dump
from fxlower.ir import Graph, format_graph, verify
from fxlower.passes import Rewrite
from fxlower.pipeline.progress import showing

DUMP_VARIABLE = "FXLOWER_DUMP"

_logger = logging.getLogger("fxlower")
_graph_numbers = itertools.count()


def _dump_to_folder() -> Dump | None:
    if not (root := os.environ.get(DUMP_VARIABLE)):
        return None
    folder, numbers = Path(root) / f"{os.getpid()}-graph{next(_graph_numbers)}", itertools.count()
    folder.mkdir(parents=True, exist_ok=True)

    def dump(name: str, content: str | bytes) -> None:
        (folder / f"{next(numbers):02}-{name}").write_bytes(content.encode() if isinstance(content, str) else content)

    return dump


@dataclass
class Observer:
    """Records what happens to one graph, and writes each stage out if the dump is switched on."""

    seconds: dict[str, float] = field(default_factory=dict)
    rewrites: list[Rewrite] = field(default_factory=list)
    steps: list[str] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)
    dump: Dump | None = field(default_factory=_dump_to_folder)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with showing(name):
            yield
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start
        _logger.debug("%s took %.3f s", name, self.seconds[name])

    def graph_after(self, stage: str, graph: Graph) -> Graph:
        if self.dump:
            self.dump(f"{stage}.txt", format_graph(graph) + "\n")
            verify(graph)
        return graph
