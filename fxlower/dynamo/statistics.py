"""`fxlower.stats`: what has run compiled so far."""

import dataclasses
from dataclasses import dataclass

from torch import nn

from fxlower.dynamo.ledger import RECORDS, GraphBreak, GraphRecord
from fxlower.dynamo.models import tracer_of
from fxlower.frontend import torch_private
from fxlower.runtime.text import printable


@dataclass(frozen=True, repr=False)
class Stats:
    graphs: list[GraphRecord]
    graph_breaks: list[GraphBreak]
    model_calls: int | None
    """The calls of the model and its parts, whether or not they ran compiled. None for the whole process."""
    eager_calls: int | None
    """The calls of the model and its parts that ran no compiled graph. None for the whole process."""

    @property
    def calls(self) -> int:
        """The calls of compiled graphs."""
        return sum(each.calls for each in self.graphs)

    @property
    def recompiles(self) -> list[str]:
        """The reason for each recompilation."""
        return [each.recompile_reason for each in self.graphs if each.recompile_reason]

    @property
    def fallbacks(self) -> list[str]:
        return list(dict.fromkeys(text for each in self.graphs for text in each.fallbacks))

    def __repr__(self) -> str:
        entered = "" if self.model_calls is None else f", in {self.model_calls} call(s) of the model"
        entered += f", of which {self.eager_calls} ran in eager" if self.eager_calls else ""
        counts = (
            self.calls,
            len(self.graphs),
            entered,
            len(self.recompiles),
            len(self.graph_breaks),
            len(self.fallbacks),
        )
        summary = "{} call(s) of {} graph(s){}; {} recompile(s), {} graph break(s), {} fallback(s)".format(*counts)
        lines = [summary if self.graphs else f"fxlower has compiled nothing{entered}"]
        for each in self.graphs:
            refused = f", and {each.calls_in_pytorch} in PyTorch" if each.calls_in_pytorch else ""
            lines.append(f"  {each.calls} call(s){refused}: {each.function}")
            lines += [f"    recompiled because {each.recompile_reason}"] * bool(each.recompile_reason)
            lines += (f"    left in PyTorch: {text}" for text in each.fallbacks)
        lines += (f"  graph break at {each.file}:{each.line}: {each.reason}" for each in self.graph_breaks)
        return "\n".join(map(printable, lines))


def stats(model: nn.Module | None = None) -> Stats:
    """What has been compiled and called: for a model that `fxlower.compile` has compiled, or else in this process."""
    if model is None:
        breaks = dict.fromkeys(GraphBreak(*each) for each in torch_private.graph_breaks_so_far())
        return Stats(list(map(_snapshot, RECORDS.copy())), list(breaks), None, None)
    if (tracer := tracer_of(model)) is None:
        raise ValueError("this model was not given to fxlower.compile: for torch.compile, call fxlower.stats() alone")
    record = tracer.record
    return Stats(list(map(_snapshot, record.graphs)), list(record.graph_breaks), record.calls, record.calls_in_eager)


def _snapshot(record: GraphRecord) -> GraphRecord:
    return dataclasses.replace(record, fallbacks=list(record.fallbacks))
