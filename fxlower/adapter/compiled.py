"""From an aten graph to a function on tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import torch

from fxlower.adapter.fallbacks import Fallback, fallbacks_of, report_fallbacks
from fxlower.adapter.frozen import Frozen, FrozenFunctions
from fxlower.adapter.layers import all_but, has_outlier, is_trained, layer_names, require_matches
from fxlower.adapter.layouts import Layouts, by_layout, reading_strides
from fxlower.adapter.tensors import load_on_tensors
from fxlower.adapter.vetting import require_memory, vetted
from fxlower.executors.choice import executor_named
from fxlower.executors.protocol import Executor
from fxlower.frontend import Lowered, torch_private
from fxlower.frontend.interpret.arrays import borrowed_array
from fxlower.ir import Array, DType, Graph, Node
from fxlower.ir.fingerprint import fingerprint
from fxlower.ir.interface import Interface, Role
from fxlower.options import Options
from fxlower.pipeline.cpython import collector_paused, unhindered
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.progress import showing
from fxlower.pipeline.reuse import cached_plan
from fxlower.pipeline.stages import PORTABLE, SPECIFIC, Settings, generate, run_stages
from fxlower.planning.plans import Planned
from fxlower.runtime.artifact import Derivation
from fxlower.runtime.cache import key as cache_key
from fxlower.runtime.function import Function, LoadedFunction
from fxlower.runtime.preparation import Weights

FindRoot = Callable[[], torch.nn.Module | None]


@dataclass
class Compiled:
    """One aten graph, taken as far as it goes without the values of its weights."""

    lowered: Lowered
    refine: Callable[[], Graph]
    """Runs the portable stages, the first time that it is called."""
    executor: Executor
    options: Options
    observer: Observer
    find_root: FindRoot
    """The module that is being called, at which the paths of layers start."""
    fingerprint: str | None
    """A digest of the lowered graph. None if its artifacts are not to be cached."""

    @property
    def graph(self) -> Graph:
        return self.refine()

    @property
    def fallbacks(self) -> list[Fallback]:
        """Refining only removes some, so a graph that has none need not be refined for this."""
        return list(fallbacks_of(self.graph)) if any(fallbacks_of(self.lowered.graph)) else []

    @cached_property
    def frozen_positions(self) -> list[int]:
        """The arguments that `freeze` turns into constants."""
        interface = self.lowered.interface
        if self.options.is_exact and not self.options.freeze:
            return []
        types = {at: interface.arguments[at].type for at in interface.positions(Role.WEIGHT)}
        return [at for at, each in types.items() if each and each.is_static and each.dtype is not DType.OPAQUE]

    def with_graph(self, graph: Graph, interface: Interface) -> "Compiled":
        """The same compilation, for a graph that was rewritten from its refined one."""
        lowered, digest = replace(self.lowered, interface=interface), self.fingerprint and fingerprint(graph, interface)
        return replace(self, refine=lambda: graph, lowered=lowered, fingerprint=digest)

    def function(self) -> Function:
        """The graph as a function on tensors.

        If the graph is batched, the function's one result is a `Call` for `run_together`.
        """

        def for_layouts(layouts: Layouts) -> Function:
            def build(weights: Frozen) -> Function:
                loaded = self.build(weights, layouts)
                return (lambda args: [loaded.begin(args)]) if interface.is_batched else loaded

            return FrozenFunctions(self.frozen_positions, build) if self.frozen_positions else build(Frozen())

        interface = self.lowered.interface
        return vetted(interface, self.lowered.graph.sizes, by_layout(interface, self.frozen_positions, for_layouts))

    def build(self, weights: Frozen, layouts: Layouts = (), **how: Any) -> LoadedFunction:
        with showing("prepare"), collector_paused(), torch_private.real_tensors():
            settings = self.settings(weights)
            plan = partial(self.plan, settings, layouts=layouts, **how)
            if self.fingerprint and self.executor.target and not (how or self.options.keep_exact):
                frozen = [(at, each.flags.c_contiguous) for at, each in settings.weights.items()]
                key = cache_key(
                    self.fingerprint,
                    self.executor.target,
                    repr((settings.precision, frozen, settings.trained, settings.sensitive, layouts)),
                )
                plan = partial(cached_plan, key, self.lowered.graph, plan)
            planned = unhindered(plan)
            with self.observer.stage("load"):
                return load_on_tensors(*planned, settings.weights)

    def plan(
        self, settings: Settings, *, starts_step: Callable[[Node], bool] | None = None, layouts: Layouts = ()
    ) -> Planned:
        interface = self.lowered.interface
        graph, spanned = reading_strides(self.graph, interface, layouts)
        planned = generate(run_stages(graph, settings, SPECIFIC), interface, settings, spanned, starts_step)
        self.observer.steps = [step.name for step in planned.artifact.plan.steps]
        self.observer.copied = list(planned.artifact.copied)
        return planned

    def settings(self, weights: Frozen) -> Settings:
        arrays, arguments = _Arrays(weights, self.lowered.interface), self.lowered.interface.arguments
        settings = Settings(self.executor, self.observer, arrays, self.options.precision)
        settings.threads = torch.get_num_threads()
        if not self.options.is_exact:
            positions = self.lowered.interface.input_positions
            named = ((slot, weights[positions[slot]], arguments[positions[slot]].name) for slot in arrays)
            settings.narrows_tables = not self.lowered.interface.is_captured
            settings.trained = [slot for slot, x, name in named if is_trained(x, name)]
            if self.options.precision == "int4":
                settings.sensitive = [slot for slot in settings.trained if has_outlier(weights[positions[slot]])]
        if self.options.keep_exact:
            settings.choose = all_but(self.options.keep_exact, layer_names(self.lowered, weights, self.find_root()))
        return settings


class _Arrays(Weights):
    """Frozen tensors as a graph's inputs hold them."""

    def __init__(self, tensors: Frozen, interface: Interface) -> None:
        self._tensors, self._positions = tensors, interface.input_positions
        for slot, at in enumerate(self._positions):
            if (x := tensors.get(at)) is not None:
                self[slot] = borrowed_array(require_memory(x)).transpose(
                    interface.arguments[at].memory_order or range(x.dim())
                )

    def derived(self, derivation: Derivation, compute: Callable[[], list[Array]]) -> list[Array]:
        return self._tensors.derived(derivation, [self._positions[slot] for slot in derivation.inputs], compute)


def refining(graph: Graph, settings: Settings) -> Callable[[], Graph]:
    """What `Compiled.refine` holds."""
    return cache(collector_paused()(partial(run_stages, graph, settings, PORTABLE)))


def compile_graph(
    lower: Callable[[], Lowered],
    options: Options,
    *,
    uses_cache: bool = True,
    find_root: FindRoot = lambda: None,
    known_digest: str | None = None,
) -> Compiled:
    """`known_digest` is the lowered graph's fingerprint."""
    observer, executor = Observer(), executor_named(options.executor)
    with observer.stage("interpret"):
        lowered = lower()
    if not options.is_exact:
        require_matches(options.keep_exact, [lowered], find_root())
    if observer.dump:
        observer.dump("aten.py", lowered.module.print_readable(print_output=False))
    graph = observer.graph_after("interpret", lowered.graph)
    is_cached = uses_cache and executor.target and not observer.dump
    digest = (known_digest or fingerprint(graph, lowered.interface)) if is_cached else None
    refine = refining(graph, Settings(executor, observer))
    compiled = Compiled(lowered, refine, executor, options, observer, find_root, digest)
    if digest is None:
        refine()
    report_fallbacks(compiled.fallbacks, allowed=options.fallback)
    return compiled
