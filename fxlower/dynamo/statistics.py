"""`fxlower.stats`: what has run compiled so far."""

import dataclasses
import inspect
from dataclasses import dataclass

from torch import nn

from fxlower.dynamo.ledger import RECORDS, GraphRecord
from fxlower.dynamo.models import CompiledForward
from fxlower.runtime.text import printable


@dataclass(frozen=True, repr=False)
class Stats:
    graphs: list[GraphRecord]
    model_calls: int | None
    """Of the model and its parts, whether or not they ran compiled. None for the whole process."""

    @property
    def calls(self) -> int:
        """Of compiled graphs."""
        return sum(each.calls for each in self.graphs)

    @property
    def recompiles(self) -> list[str]:
        """The reason for each."""
        return [each.recompile_reason for each in self.graphs if each.recompile_reason]

    @property
    def fallbacks(self) -> list[str]:
        return list(dict.fromkeys(text for each in self.graphs for text in each.fallbacks))

    def __repr__(self) -> str:
        entered = "" if self.model_calls is None else f", in {self.model_calls} call(s) of the model"
        if not self.graphs:
            return f"fxlower has compiled nothing{entered}"
        counts = self.calls, len(self.graphs), entered, len(self.recompiles), len(self.fallbacks)
        lines = ["{} call(s) of {} graph(s){}; {} recompile(s), {} fallback(s)".format(*counts)]
        for each in self.graphs:
            refused = f", and {each.calls_in_pytorch} in PyTorch" if each.calls_in_pytorch else ""
            lines.append(f"  {each.calls} call(s){refused}: {each.function}")
            lines += [f"    recompiled because {each.recompile_reason}"] * bool(each.recompile_reason)
            lines += (f"    left in PyTorch: {text}" for text in each.fallbacks)
        return "\n".join(map(printable, lines))


def stats(model: nn.Module | None = None) -> Stats:
    """For a model that `fxlower.compile` has compiled, or else for all that this process has."""
    if model is None:
        return Stats(list(map(_snapshot, RECORDS.copy())), None)
    forward = inspect.unwrap(model.forward, stop=lambda each: isinstance(each, CompiledForward))
    if not isinstance(forward, CompiledForward):
        raise ValueError("this model was not given to fxlower.compile: for torch.compile, call fxlower.stats() alone")
    return Stats(list(map(_snapshot, forward.records)), forward.calls)


def _snapshot(record: GraphRecord) -> GraphRecord:
    return dataclasses.replace(record, fallbacks=list(record.fallbacks))
