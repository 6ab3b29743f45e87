"""The one list of stages between a lowered graph and its plan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fxlower import passes
from fxlower.executors.protocol import Executor
from fxlower.ir import Array, Graph, verify
from fxlower.passes.preparation import Keep, prepare
from fxlower.pipeline.observer import Observer


@dataclass
class Settings:
    """What the stages may depend on."""

    executor: Executor
    observer: Observer = field(default_factory=lambda: Observer(dump=None))
    weights: Mapping[int, Array] = field(default_factory=dict)
    """The frozen ones, by their position among the graph's inputs."""
    is_standalone: bool = False
    """The graph will outlive the model, so all its weights become constants."""
    fuel: float = float("inf")
    """How many more rewrites may be applied."""

    def rewritten(self, graph: Graph, rules: list[passes.Rule], *, expanding: bool = False) -> Graph:
        driver = passes.Driver(
            rules, self.observer.rewrites.append, lambda node: expanding and not self.executor.supports(node), self.fuel
        )
        graph, self.fuel = driver.run(graph), driver.fuel
        return graph


class Stage(NamedTuple):
    name: str
    run: Callable[[Graph, Settings], Graph]


def _prepare(graph: Graph, settings: Settings) -> Graph:
    keep = Keep.COPY if settings.executor.wants_constant_weights else Keep.IN_PLACE
    return prepare(graph, settings.weights, Keep.BORROW if settings.is_standalone else keep)


def _lower(graph: Graph, settings: Settings) -> Graph:
    for lowering in settings.executor.lowering_passes():
        graph = lowering(graph, settings.weights.keys())
    return graph


STAGES = [
    Stage("refine", lambda graph, settings: settings.rewritten(graph, passes.REFINE)),
    Stage("simplify", lambda graph, settings: settings.rewritten(graph, passes.SIMPLIFY)),
    Stage("prepare", _prepare),
    Stage("legalise", lambda graph, settings: settings.rewritten(graph, passes.SIMPLIFY, expanding=True)),
    Stage("lower", _lower),
    Stage("pack", _prepare),
]
PORTABLE = slice(2)
"""These depend on neither the executor nor the values of the weights."""
SPECIFIC = slice(PORTABLE.stop, None)


def run_stages(graph: Graph, settings: Settings, which: slice = slice(None)) -> Graph:
    for name, run in STAGES[which]:
        with settings.observer.stage(name):
            graph = run(graph, settings)
        settings.observer.graph_after(name, graph)
    if which.stop is None:
        verify(graph)
    return graph
