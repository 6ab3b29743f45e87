"""What has been compiled in this process, and how often it ran. It holds text and counts, and no model."""

import collections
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
    """Those that ran whole in PyTorch. They are not among the others."""
    fallbacks: list[str] = field(default_factory=list)


RECORDS: collections.deque[GraphRecord] = collections.deque(maxlen=MOST_RECORDS)
