"""The one list of stages between a lowered graph and its plan."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxlower import ops, passes
from fxlower.executors.protocol import Executor
from fxlower.ir import Array, Builder, DType, Graph, Op, TensorType, verify
from fxlower.ops import Tensor
from fxlower.passes.precision import Choose, narrow
from fxlower.passes.preparation import Evaluate, Keep, prepare
from fxlower.pipeline.observer import Observer
from fxlower.planning.plans import Planner
from fxlower.runtime.arrays import Arrays
from fxlower.runtime.steps import LoadedPlan, Surroundings


@dataclass
class Settings:
    """What the stages may depend on."""

    executor: Executor
    observer: Observer = field(default_factory=lambda: Observer(dump=None))
    weights: Mapping[int, Array] = field(default_factory=dict)
    """The frozen ones, by their position among the graph's inputs."""
    precision: str = "exact"
    choose: Choose = lambda layer, exact, narrowed: narrowed()
    """Which layers get that precision."""
    threads: int = 1
    """For preparing weights."""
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


def _narrow(graph: Graph, settings: Settings) -> Graph:
    if settings.precision == "exact":
        return graph
    return _merged(narrow(graph, settings.weights.keys(), settings.precision, settings.choose))


def _merged(graph: Graph) -> Graph:
    """So that an operand is quantised or packed once for all its readers."""
    return passes.Driver(fuel=0).run(graph) if any(node.op.is_preparation for node in graph.nodes) else graph


def _prepare(graph: Graph, settings: Settings) -> Graph:
    keep = Keep.COPY if settings.executor.wants_constant_weights else Keep.IN_PLACE
    return prepare(graph, settings.weights, Keep.BORROW if settings.is_standalone else keep, _evaluator(settings))


def _evaluator(settings: Settings) -> Evaluate:
    """Quantising weights takes numpy seconds, so the executor does it."""

    @functools.cache
    def compiled(op: Op, type: TensorType, is_transposed: bool) -> LoadedPlan:
        builder = Builder()
        x = Tensor(builder, builder.input(type))
        graph = builder.finish(each.value for each in (x.swap_axes(0, 1) if is_transposed else x).apply_for_all(op))
        graph = run_stages(graph, Settings(settings.executor), SPECIFIC)
        return LoadedPlan(Planner(settings.executor).plan(graph), Surroundings(Arrays(settings.threads), ()))

    def evaluate(op: Op, *operands: Array) -> Sequence[Array]:
        if not (op.is_preparation and isinstance(op, ops.Composite)):
            return ops.run(op, *operands)
        (x,) = operands
        is_transposed = x.ndim == 2 and x.flags.fnc
        x = x.T if is_transposed else x
        return compiled(op, TensorType(DType.of(x), x.shape), is_transposed)([x], {})

    return evaluate


def _lower(graph: Graph, settings: Settings) -> Graph:
    for lowering in settings.executor.lowering_passes():
        graph = lowering(graph, settings.weights.keys())
    return _merged(graph)


STAGES = [
    Stage("refine", lambda graph, settings: settings.rewritten(graph, passes.REFINE)),
    Stage("simplify", lambda graph, settings: settings.rewritten(graph, passes.SIMPLIFY)),
    Stage("precision", _narrow),
    Stage("prepare", _prepare),
    Stage("legalise", lambda graph, settings: settings.rewritten(graph, passes.SIMPLIFY, expanding=True)),
    Stage("lower", _lower),
    Stage("pack", _prepare),
]
PORTABLE = slice(2)
"""These depend on neither the executor nor the values of the weights."""
SPECIFIC = slice(PORTABLE.stop, None)
PREPARING = slice(PORTABLE.stop, 4)
"""The first of those, whose result any executor can still take."""


def run_stages(graph: Graph, settings: Settings, which: slice = slice(None)) -> Graph:
    for name, run in STAGES[which]:
        with settings.observer.stage(name):
            graph = run(graph, settings)
        settings.observer.graph_after(name, graph)
    if which.stop is None:
        verify(graph)
    return graph
