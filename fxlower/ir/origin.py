"""Where a node comes from in the user's program."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    node: str = ""
    """The FX node's name."""
    op: str = ""
    """The FX node's target, such as `aten.addmm.default`."""
    module: str = ""
    """The path of the `nn.Module` that was running."""
    file: str = ""
    line: int = 0

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    def __str__(self) -> str:
        parts = [f"node {self.node!r} ({self.op})" if self.node else "the graph"]
        if self.module:
            parts.append(f"in {self.module}")
        if self.file:
            parts.append(f"at {self.source}")
        return " ".join(parts)
