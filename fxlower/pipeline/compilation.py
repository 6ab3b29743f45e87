"""The way from an FX graph to a function."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import GraphModule

from fxlower.adapter.frozen import FrozenFunctions
from fxlower.adapter.layouts import Layouts, by_layout, reading_strides
from fxlower.adapter.tensors import load_on_tensors
from fxlower.adapter.vetting import vetted
from fxlower.executors.choice import executor_named
from fxlower.executors.protocol import Executor
from fxlower.frontend import Lowered, Unfaithful, lower_captured, torch_private
from fxlower.frontend.capture.aot import capture
from fxlower.frontend.interpret.arrays import borrowed_array
from fxlower.ir import DType, Graph, Node
from fxlower.ir.interface import Caller
from fxlower.options import Options
from fxlower.pipeline.admission import admit_backward, admit_forward
from fxlower.pipeline.fallbacks import report_fallbacks, report_refusal
from fxlower.pipeline.layers import all_but, layer_names, require_matches
from fxlower.pipeline.observer import Observer
from fxlower.pipeline.stages import PORTABLE, SPECIFIC, Settings, generate, run_stages
from fxlower.planning.plans import Planned
from fxlower.runtime.function import Function, LoadedFunction


@dataclass
class Compiled:
    """One aten graph, taken as far as it goes without the values of its weights."""

    lowered: Lowered
    graph: Graph
    """After the portable stages."""
    executor: Executor
    options: Options
    observer: Observer
    find_root: Callable[[], torch.nn.Module | None]
    """The module that is being called, at which the paths of layers start."""

    @cached_property
    def frozen_positions(self) -> list[int]:
        """The arguments that `freeze` turns into constants."""
        interface = self.lowered.interface
        if self.options.is_exact and not self.options.freeze:
            return []
        unwritten = interface.weights - {each.argument for each in interface.write_backs}
        types = {at: interface.arguments[at].type for at in sorted(unwritten)}
        return [at for at, each in types.items() if each and each.is_static and each.dtype is not DType.OPAQUE]

    def function(self) -> Function:
        def for_layouts(layouts: Layouts) -> Function:
            build = partial(self.build, layouts=layouts)
            return FrozenFunctions(self.frozen_positions, build) if self.frozen_positions else build({})

        interface = self.lowered.interface
        return vetted(interface, self.graph.sizes, by_layout(interface, self.frozen_positions, for_layouts))

    def build(self, weights: Mapping[int, torch.Tensor], **how: Any) -> LoadedFunction:
        """`weights` are the frozen ones, by their position among the arguments."""
        settings = self.settings(weights)
        planned = self.plan(settings, **how)
        with self.observer.stage("load"):
            return load_on_tensors(*planned, settings.weights)

    def plan(
        self, settings: Settings, *, starts_step: Callable[[Node], bool] | None = None, layouts: Layouts = ()
    ) -> Planned:
        interface = self.lowered.interface
        graph, spanned = reading_strides(self.graph, interface, layouts)
        planned = generate(run_stages(graph, settings, SPECIFIC), interface, settings, spanned, starts_step)
        self.observer.steps = [step.name for step in planned.artifact.plan.steps]
        return planned

    def settings(self, weights: Mapping[int, torch.Tensor]) -> Settings:
        settings = Settings(self.executor, self.observer, self._as_inputs(weights), self.options.precision)
        settings.threads = torch.get_num_threads()
        if self.options.keep_exact:
            settings.choose = all_but(self.options.keep_exact, layer_names(self.lowered, weights, self.find_root()))
        return settings

    def _as_inputs(self, weights: Mapping[int, torch.Tensor]) -> dict[int, Any]:
        """The weights as the graph's inputs hold them."""
        arguments = self.lowered.interface.arguments
        inputs = {at: slot for slot, at in enumerate(self.lowered.interface.input_positions)}
        return {
            inputs[at]: borrowed_array(x).transpose(arguments[at].memory_order or range(x.dim()))
            for at, x in weights.items()
        }


def compile_captured(
    module: GraphModule,
    examples: Sequence[Any],
    options: Options,
    finish: Callable[[Compiled], Function] = Compiled.function,
    listen: Callable[[Unfaithful], None] = lambda refusal: None,
) -> Callable[..., Any]:
    """Dynamo's graph gives one aten graph, or a forward and a backward one. `finish` makes a function of each."""

    def refuse(refusal: Unfaithful) -> None:
        listen(refusal)
        report_refusal(refusal, allowed=options.fallback)

    def compile(aten: GraphModule, inputs: Sequence[Any], weights: frozenset[int] | None, caller: Caller) -> Function:
        if weights is None and caller is Caller.DYNAMO and not options.is_exact:
            warnings.warn(
                f"precision={options.precision!r} is not applied to a graph that needs gradients, which stays exact. "
                "For inference, call the model under torch.no_grad() or torch.inference_mode().",
                stacklevel=1,
            )
        chosen = replace(options, precision="exact") if weights is None else options
        function = finish(compile_graph(lambda: lower_captured(aten, inputs, weights or frozenset(), caller), chosen))
        return admit_backward(aten, function, refuse) if caller is Caller.AUTOGRAD else function

    return admit_forward(module, lambda: capture(module, examples, compile), refuse)


def compile_graph(lower: Callable[[], Lowered], options: Options) -> Compiled:
    observer, executor = Observer(), executor_named(options.executor)
    with observer.stage("interpret"):
        lowered = lower()
    find_root = torch_private.compiled_module if lowered.interface.is_captured else lambda: None
    if not options.is_exact:
        require_matches(options.keep_exact, lowered, find_root())
    if observer.dump:
        observer.dump("aten.py", lowered.module.print_readable(print_output=False))
    graph = run_stages(observer.graph_after("interpret", lowered.graph), Settings(executor, observer), PORTABLE)
    report_fallbacks(graph, allowed=options.fallback)
    return Compiled(lowered, graph, executor, options, observer, find_root)
