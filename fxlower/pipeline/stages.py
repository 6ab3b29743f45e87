"""The one list of stages between a lowered graph and its plan."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxlower import passes
from fxlower.executors.protocol import Executor
from fxlower.ir import Array, Graph, Node, verify
from fxlower.ir.fingerprint import structure_digest
from fxlower.ir.interface import Interface
from fxlower.passes.gathered import grouped_products
from fxlower.passes.precision import Choose, NoteExact, narrow
from fxlower.passes.preparation import hoist, independent_parts, with_constants
from fxlower.pipeline.observer import Observer
from fxlower.planning.plans import Planned, Planner, plan_function
from fxlower.runtime.artifact import Derivation, Plan, Preparation, SpannedInput
from fxlower.runtime.preparation import Weights, prepare


@dataclass
class Settings:
    """What the stages may depend on."""

    executor: Executor
    observer: Observer = field(default_factory=lambda: Observer(dump=None))
    weights: Weights = field(default_factory=Weights)
    precision: str = "exact"
    choose: Choose = lambda layer, exact, narrowed: narrowed()
    """Which layers get that precision."""
    trained: Collection[int] = ()
    """The frozen inputs that are a layer's weights, and no table or filter bank."""
    sensitive: Collection[int] = ()
    """The weights that keep 8 bits in int4."""
    narrows_tables: bool = False
    """Whether embeddings get that precision too."""
    note_exact: NoteExact = lambda weights, reason: None
    threads: int = 1
    """The threads for preparing weights."""
    is_standalone: bool = False
    """The graph will outlive the model, so it keeps its weights itself, and they are no longer among its inputs."""
    repacks: bool = True
    """Whether frozen weights may be copied into other layouts."""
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
    frozen = {at: {at} for at in settings.weights}
    how = settings.trained, settings.sensitive, settings.precision, settings.choose, settings.note_exact
    return _merged(narrow(graph, frozen, *how, with_tables=settings.narrows_tables))


def _merged(graph: Graph) -> Graph:
    """Merges equal nodes, so that an operand is quantised or packed once for all its readers."""
    return passes.Driver(fuel=0).run(graph) if any(node.op.is_preparation for node in graph.walk()) else graph


def _prepare(graph: Graph, settings: Settings) -> Graph:
    """For an executor that wants them, frozen weights and what follows from them become constants."""
    if not (settings.weights and settings.executor.wants_constant_weights):
        return graph
    return with_constants(*detach_weights(graph, settings))


def detach_weights(graph: Graph, settings: Settings) -> tuple[Graph, list[Array]]:
    """A graph that reads the arrays, as its last inputs, in place of the frozen weights."""
    graph, preparation = split_off_preparation(graph, settings, settings.weights.keys())
    return graph, prepare(preparation, settings.weights, settings.threads)


def split_off_preparation(graph: Graph, settings: Settings, replaced: Collection[int]) -> tuple[Graph, Preparation]:
    """What each call must do, and what is done once. Unless the graph is standalone, `replaced` weights are copied."""
    frozen = tuple(settings.weights)
    graph, once = hoist(graph, frozen, replaced, everywhere=settings.is_standalone)
    if settings.is_standalone:
        graph.inputs = [value for at, value in enumerate(graph.inputs) if at not in settings.weights]
    derivations, recipes = [], dict[str, Plan]()
    for part, inputs, outputs in independent_parts(once):
        recipe = structure_digest(part, settings.executor.name, settings.executor.target, settings.is_standalone)
        types = tuple((each.type.dtype, each.type.shape) for each in part.outputs)
        derivations.append(Derivation(recipe, tuple(frozen[at] for at in inputs), outputs, types))
        if recipe not in recipes:
            part = run_stages(part, Settings(settings.executor), SPECIFIC)
            borrowed = [at for at, value in enumerate(part.outputs) if value.node is None and settings.is_standalone]
            recipes[recipe] = Planner(settings.executor).plan(part, borrowed=borrowed)
    return graph, Preparation(tuple(derivations), recipes)


def _specialise(graph: Graph, settings: Settings) -> Graph:
    for run in settings.executor.passes():
        graph = run(graph, {at: {at} for at in settings.weights if settings.repacks})
    return _merged(graph)


STAGES = [
    Stage("refine", lambda graph, settings: settings.rewritten(graph, passes.REFINE)),
    Stage("simplify", lambda graph, settings: grouped_products(settings.rewritten(graph, passes.SIMPLIFY), {})),
    Stage("precision", _narrow),
    Stage("prepare", _prepare),
    Stage("legalise", lambda graph, settings: settings.rewritten(graph, passes.SIMPLIFY, expanding=True)),
    Stage("specialise", _specialise),
]
PORTABLE = slice(2)
"""The stages that depend on neither the executor nor the values of the weights."""
SPECIFIC = slice(PORTABLE.stop, None)
NARROWING = slice(PORTABLE.stop, 3)
"""The stage that narrows. A saved program holds its result."""
PREPARING = slice(PORTABLE.stop, 4)
"""The stages whose result any executor can still take."""


def run_stages(graph: Graph, settings: Settings, which: slice = slice(None)) -> Graph:
    for name, run in STAGES[which]:
        with settings.observer.stage(name):
            graph = run(graph, settings)
        settings.observer.graph_after(name, graph)
    if which.stop is None:
        verify(graph)
    return graph


def generate(
    graph: Graph,
    interface: Interface,
    settings: Settings,
    spanned: Sequence[SpannedInput] = (),
    starts_step: Callable[[Node], bool] | None = None,
) -> Planned:
    """The artifact of a graph that has passed all stages. Its preparation is run when it is loaded."""
    executor, preparation = settings.executor, None
    with settings.observer.stage("generate"):
        has_preparation = settings.weights or any(node.op.is_preparation for node in graph.walk())
        if has_preparation and not executor.wants_constant_weights:
            replaced = [at for at, x in settings.weights.items() if settings.is_standalone or not x.flags.c_contiguous]
            graph, preparation = split_off_preparation(graph, settings, replaced)
        return plan_function(graph, interface, executor, settings.observer.dump, starts_step, spanned, preparation)
