"""What has been compiled in this process, and how often it ran. It holds text and counts, and no model."""

import collections
import threading
from dataclasses import dataclass, field

MOST_RECORDS = 4096


@dataclass(eq=False)
class GraphRecord:
    """One of Dynamo's graphs, with its backward graph if it has one."""

    function: str
    recompile_reason: str | None
    """The guard that failed, if the function had been compiled before."""
    calls: int = 0
    calls_in_pytorch: int = 0
    """The calls that ran whole in PyTorch. They are not counted among the other calls."""
    fallbacks: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo ended a graph, or gave up a function."""

    reason: str
    file: str
    line: int


@dataclass(eq=False)
class ModelRecord:
    """A model that was given to `fxlower.compile`."""

    graphs: list[GraphRecord] = field(default_factory=list)
    graph_breaks: dict[GraphBreak, None] = field(default_factory=dict)
    calls: int = 0
    calls_in_eager: int = 0
    """The calls that ran no compiled graph."""


class _Thread(threading.local):
    graphs_run = 0


THREAD = _Thread()
RECORDS: collections.deque[GraphRecord] = collections.deque(maxlen=MOST_RECORDS)
