"""What `explain` returns: plain data that also reads well in a terminal and a notebook."""

import dataclasses
import html
import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from fxlower.dynamo.ledger import GraphBreak
from fxlower.runtime.text import printable

_WIDTH = 110
_MOST_SHOWN = 10


@dataclass(frozen=True)
class FallbackReport:
    op: str
    reason: str
    module: str
    file: str
    line: int


@dataclass(frozen=True)
class StepTime:
    module: str
    op: str
    ran_on: str
    seconds: float


@dataclass(frozen=True)
class LayerError:
    module: str
    """A path that `keep_exact` takes."""
    error: float
    """The output's, with only this layer narrowed."""


@dataclass(frozen=True)
class ExactWeight:
    name: str
    nbytes: int
    reason: str


@dataclass(frozen=True)
class PrecisionReport:
    name: str
    error: float
    """Root mean square, relative to that of the exact output. Of several outputs, the largest counts."""
    exact_weight_bytes: int
    weight_bytes: int
    layers: list[LayerError]
    """All the layers that are narrowed, the worst first."""
    exact_weights: list[ExactWeight]
    """The large weights that are not narrowed, the largest first."""


@dataclass(frozen=True)
class GraphReport:
    is_backward: bool
    inputs: dict[str, str]
    weights: int
    outputs: list[str]
    aten_ops: dict[str, int]
    core_ops: dict[str, int]
    steps: dict[str, int]
    copied_whole: list[str]
    """The inputs and pieces of state that each call writes all of, and not just a part in place."""
    fallbacks: list[FallbackReport]
    rewrites_applied: dict[str, int]
    rewrites_declined: dict[str, int]
    compile_seconds: dict[str, float]
    seconds: float | None
    eager_seconds: float | None
    """The seconds of a call, and of its aten ops in PyTorch. None if the graph was never called."""
    step_times: list[StepTime]
    """Slowest first, with each heavy op run as a step of its own."""
    precision: PrecisionReport | None
    text: str
    dot: str


@dataclass(frozen=True, repr=False)
class Report:
    graphs: list[GraphReport]
    graph_breaks: list[GraphBreak]

    @property
    def fallbacks(self) -> list[FallbackReport]:
        return [each for graph in self.graphs for each in graph.fallbacks]

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return dataclasses.asdict(self)

    def to_dot(self, graph: int = 0) -> str:
        """One of the core graphs, as text for Graphviz."""
        return self.graphs[graph].dot

    def __rich__(self) -> RenderableType:
        return Group(*_sections(self))

    def __repr__(self) -> str:
        page = io.StringIO()
        Console(file=page, width=_WIDTH, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in page.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _sections(report: Report) -> Iterator[RenderableType]:
    counts = len(report.graphs), len(report.graph_breaks), len(report.fallbacks)
    yield Text("{} graph(s), {} graph break(s), {} fallback(s)".format(*counts), style="bold")
    if not report.graphs:
        yield Text("Nothing was compiled: Dynamo found no tensor work that it could trace, so all of it ran in eager.")
    breaks = [(f"{each.file}:{each.line}", each.reason) for each in report.graph_breaks]
    yield from _table("Graph breaks", breaks)
    for number, graph in enumerate(report.graphs):
        yield from _table(f"Graph {number}{' (backward)' if graph.is_backward else ''}", _summary(graph))
        places = [(each.op, each.module, f"{each.file}:{each.line}", each.reason) for each in graph.fallbacks]
        yield from _table("Left in PyTorch", places)
        if graph.precision:
            yield from _precision(graph.precision)
        total = sum(each.seconds for each in graph.step_times)
        slowest = [
            (f"{each.seconds * 1e3:.3f} ms", f"{each.seconds / total:.0%}", each.module, each.op, each.ran_on)
            for each in graph.step_times[:_MOST_SHOWN]
        ]
        yield from _table(
            f"Slowest of {len(graph.step_times)} step(s), timed apart: {total * 1e3:.3f} ms in all", slowest
        )


def _precision(report: PrecisionReport) -> Iterator[RenderableType]:
    sizes = (f"{each / 2**20:.1f} MiB" for each in (report.weight_bytes, report.exact_weight_bytes))
    rows = [("error", f"{report.error:.3g}"), ("weights", "{}, against {} when exact".format(*sizes))]
    yield from _table(f"Precision {report.name}, with {len(report.layers)} layer(s) narrowed", rows)
    worst = [(f"{each.error:.3g}", each.module) for each in report.layers[:_MOST_SHOWN]]
    yield from _table("Error with one layer narrowed (keep_exact takes these paths)", worst)
    left = [(f"{each.nbytes / 2**20:.1f} MiB", each.name, each.reason) for each in report.exact_weights]
    yield from _table("Large weights that stay exact", left)


def _summary(graph: GraphReport) -> list[tuple[str, str]]:
    inputs = [f"{name}: {each}" for name, each in graph.inputs.items()]
    return [
        ("inputs", _listed(inputs) + (f" and {graph.weights} weight(s)" if graph.weights else "")),
        ("outputs", _listed(graph.outputs)),
        (f"{sum(graph.aten_ops.values())} aten ops", _counted(graph.aten_ops)),
        (f"{sum(graph.core_ops.values())} core ops", _counted(graph.core_ops)),
        ("steps", _counted(graph.steps)),
        ("written whole", _listed(graph.copied_whole)),
        ("rewrites", _counted(graph.rewrites_applied)),
        ("declined", _counted(graph.rewrites_declined)),
        ("a call", _beside_eager(graph)),
        ("compile time", ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in graph.compile_seconds.items())),
    ]


def _beside_eager(graph: GraphReport) -> str:
    if graph.seconds is None or graph.eager_seconds is None:
        return "never made"
    ratio = graph.eager_seconds / graph.seconds
    return (
        f"{graph.seconds * 1e3:.3f} ms, against {graph.eager_seconds * 1e3:.3f} ms in eager: {ratio:.2f} times as fast"
    )


def _counted(counts: Mapping[str, int]) -> str:
    return _listed([f"{count} {name}" for name, count in counts.items()])


def _listed(items: list[str]) -> str:
    more = [f"{len(items) - _MOST_SHOWN} more"] if len(items) > _MOST_SHOWN else []
    return ", ".join(items[:_MOST_SHOWN] + more) or "none"


def _table(title: str, rows: Iterable[tuple[str, ...]]) -> Iterator[RenderableType]:
    table = Table(box=None, show_header=False)
    for row in rows:
        table.add_row(*(Text(printable(cell), overflow="fold") for cell in row))
    if table.rows:
        yield Text(f"\n{title}", style="bold")
        yield table
