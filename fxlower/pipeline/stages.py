"""The way from a lowered graph to a function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import GraphModule

from fxlower import ops, passes
from fxlower.executors import Executor, executor_named
from fxlower.frontend import Caller, Lowered, Unfaithful, capture, lower_captured
from fxlower.frontend.arrays import to_array
from fxlower.ir import DType, Graph, Node, Value, verify
from fxlower.options import Options
from fxlower.pipeline.admission import admit_backward, admit_forward
from fxlower.pipeline.fallbacks import report_fallbacks, report_refusal
from fxlower.pipeline.observer import Observer
from fxlower.runtime import Boundary, FrozenFunctions, Function, inputs_by_position
from fxlower.runtime.layouts import Layouts, by_layout, with_windows
from fxlower.runtime.vetting import vetted


@dataclass
class Compiled:
    """One aten graph, taken as far as it goes without the values of its weights."""

    lowered: Lowered
    graph: Graph
    """After the passes that are the same for every executor."""
    executor: Executor
    options: Options
    observer: Observer

    @cached_property
    def frozen_positions(self) -> list[int]:
        """The arguments that `freeze` turns into constants."""
        interface = self.lowered.interface
        unwritten = interface.weights - {each.argument for each in interface.write_backs} if self.options.freeze else ()
        types = {at: interface.arguments[at].type for at in sorted(unwritten)}
        return [at for at, each in types.items() if each and each.is_static and each.dtype is not DType.OPAQUE]

    def function(self) -> Function:
        def for_layouts(layouts: Layouts) -> Function:
            build = partial(self.build, layouts=layouts)
            return FrozenFunctions(self.frozen_positions, build) if self.frozen_positions else build({})

        interface = self.lowered.interface
        return vetted(interface, self.graph.sizes, by_layout(interface, self.frozen_positions, for_layouts))

    def build(
        self,
        weights: Mapping[int, torch.Tensor],
        starts_step: Callable[[Node], bool] | None = None,
        layouts: Layouts = (),
    ) -> Boundary:
        graph, windows = with_windows(self.graph, self.lowered.interface, layouts)
        graph = legalise(graph, self.executor, self.observer, self._as_constants(weights))
        with self.observer.stage("generate"):
            boundary = Boundary(graph, self.lowered.interface, self.executor, self.observer.dump, starts_step, windows)
        self.observer.steps = [step.name for step, _ in boundary.plan.program]
        return boundary

    def _as_constants(self, weights: Mapping[int, torch.Tensor]) -> dict[Value, ops.Constant]:
        interface = self.lowered.interface
        inputs = inputs_by_position(self.graph, interface)
        orders = {at: interface.arguments[at].memory_order or tuple(range(each.dim())) for at, each in weights.items()}
        return {inputs[at]: ops.Constant(to_array(each.permute(orders[at]))) for at, each in weights.items()}


def compile_captured(
    module: GraphModule,
    examples: Sequence[Any],
    options: Options,
    finish: Callable[[Compiled], Function],
    listen: Callable[[Unfaithful], None] = lambda refusal: None,
) -> Callable[..., Any]:
    """Dynamo's graph gives one aten graph, or a forward and a backward one. `finish` makes a function of each."""

    def refuse(refusal: Unfaithful) -> None:
        listen(refusal)
        report_refusal(refusal, allowed=options.fallback)

    def compile(aten: GraphModule, inputs: Sequence[Any], weights: frozenset[int], caller: Caller) -> Function:
        function = finish(compile_graph(lambda: lower_captured(aten, inputs, weights, caller), options))
        return admit_backward(aten, function, refuse) if caller is Caller.AUTOGRAD else function

    return admit_forward(module, lambda: capture(module, examples, compile), refuse)


def compile_graph(lower: Callable[[], Lowered], options: Options) -> Compiled:
    observer = Observer()
    with observer.stage("interpret"):
        lowered = lower()
    if observer.dump:
        observer.dump("aten.py", lowered.module.print_readable(print_output=False))
    graph = optimise(observer.graph_after("interpret", lowered.graph), observer)
    report_fallbacks(graph, allowed=options.fallback)
    return Compiled(lowered, graph, executor_named(options.executor), options, observer)


def optimise(graph: Graph, observer: Observer) -> Graph:
    for name, rules in passes.PASSES.items():
        with observer.stage(name):
            graph = observer.graph_after(name, passes.Driver(rules, observer.rewrites.append).run(graph))
    return graph


def legalise(
    graph: Graph, executor: Executor, observer: Observer, constants: Mapping[Value, ops.Constant] | None = None
) -> Graph:
    """Expand the composites that the executor does not claim, and fold the inputs that are now constants."""
    with observer.stage("legalise"):
        driver = passes.Driver(passes.SIMPLIFY, expands=lambda composite: not executor.supports(composite))
        graph = driver.run(graph, constants)
        verify(graph)
    return observer.graph_after("legalise", graph)
