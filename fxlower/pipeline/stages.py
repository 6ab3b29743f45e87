"""The way from a lowered graph to a function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from fxlower import ops, passes
from fxlower.executors import Executor, executor_named
from fxlower.frontend import Lowered, capture, lower_captured
from fxlower.frontend.arrays import to_array
from fxlower.ir import DType, Graph, Value, verify
from fxlower.options import Options
from fxlower.pipeline.fallbacks import report_fallbacks
from fxlower.pipeline.observer import Observer
from fxlower.runtime import Boundary, FrozenFunctions, Function, input_positions


@dataclass
class Compiled:
    lowered: Lowered
    graph: Graph
    """After the passes that are the same for every executor."""
    executor: Executor
    function: Function
    observer: Observer
    options: Options


def compile_captured(
    module: GraphModule, examples: Sequence[Any], options: Options, finish: Callable[[Compiled], Function]
) -> Callable[..., Any]:
    """Dynamo's graph gives one aten graph, or a forward and a backward one. `finish` may watch or wrap each."""

    def compile(aten: GraphModule, inputs: Sequence[Any], weights: frozenset[int]) -> Function:
        return finish(compile_graph(lambda: lower_captured(aten, inputs, weights), options))

    return capture(module, examples, compile)


def compile_graph(lower: Callable[[], Lowered], options: Options) -> Compiled:
    observer = Observer()
    with observer.stage("interpret"):
        lowered = lower()
    if observer.dump:
        observer.dump("aten.py", lowered.module.print_readable(print_output=False))
    graph = optimise(observer.graph_after("interpret", lowered.graph), observer)
    report_fallbacks(graph, allowed=options.fallback)
    executor, interface = executor_named(options.executor), lowered.interface

    def build(weights: Mapping[int, torch.Tensor]) -> Function:
        legal = legalise(graph, executor, observer, _as_constants(graph, lowered, weights))
        with observer.stage("generate"):
            return Boundary(legal, interface, executor, observer.dump)

    frozen = _freezable(lowered) if options.freeze else []
    return Compiled(
        lowered, graph, executor, FrozenFunctions(frozen, build) if frozen else build({}), observer, options
    )


def optimise(graph: Graph, observer: Observer) -> Graph:
    for name, rules in (("refine", passes.REFINE), ("simplify", passes.SIMPLIFY)):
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


def _freezable(lowered: Lowered) -> list[int]:
    interface = lowered.interface
    unwritten = interface.weights - {each.argument for each in interface.write_backs}
    types = {at: interface.arguments[at].type for at in sorted(unwritten)}
    return [at for at, each in types.items() if each and each.is_static and each.dtype is not DType.OPAQUE]


def _as_constants(graph: Graph, lowered: Lowered, weights: Mapping[int, torch.Tensor]) -> dict[Value, ops.Constant]:
    inputs = dict(zip(input_positions(lowered.interface), graph.inputs, strict=True))
    orders = {at: lowered.interface.arguments[at].memory_order or range(each.dim()) for at, each in weights.items()}
    return {inputs[at]: ops.Constant(to_array(each.permute(tuple(orders[at])))) for at, each in weights.items()}
