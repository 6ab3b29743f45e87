"""`fxlower.explain`: runs a function through the compiler once, and gathers what happened."""

import collections
import dataclasses
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from fxlower.adapter.compiled import Compiled
from fxlower.adapter.fallbacks import FallbackWarning, fallbacks_of
from fxlower.adapter.frozen import Frozen
from fxlower.diagnostics.cost import assess
from fxlower.diagnostics.dot import to_dot
from fxlower.diagnostics.report import FallbackReport, GraphReport, Report, StepTime
from fxlower.dynamo.compilation import compile_captured
from fxlower.dynamo.ledger import GraphBreak
from fxlower.dynamo.models import tracer_of
from fxlower.frontend import Unfaithful, torch_private
from fxlower.frontend.rules.calls import name_of
from fxlower.ir import dims, format_graph
from fxlower.ir.interface import Caller, Role
from fxlower.options import Options
from fxlower.pipeline.observer import Observer
from fxlower.runtime.formulas import SymbolValues
from fxlower.runtime.function import Function
from fxlower.runtime.steps import Perform
from fxlower.verification.reference import Call
from fxlower.verification.verify import verified

_TIMED_CALLS = 3


class _FirstCall(NamedTuple):
    call: Call
    root: torch.nn.Module | None


def explain(fn: Callable[..., Any], **options: object) -> Callable[..., Report]:
    """`explain(fn)(*args)` calls `fn` once, compiled with the options of the backend, and reports on that.

    For a model that was given to `fxlower.compile`, or a method of one, its own options are the defaults.
    """
    tracer = tracer_of(getattr(fn, "__self__", fn))
    chosen = Options.parse((dataclasses.asdict(tracer.options) if tracer else {}) | options)

    def run(*args: Any, **kwargs: Any) -> Report:
        graphs: list[Compiled] = []
        first_calls: dict[int, _FirstCall] = {}
        refusals: list[Unfaithful] = []

        def finish(compiled: Compiled) -> Function:
            number, function = len(graphs), verified(compiled) if chosen.verify else compiled.function()
            graphs.append(compiled)

            def remembering(inputs: Sequence[Any]) -> list[Any]:
                if number not in first_calls:
                    first_calls[number] = _FirstCall(Call(compiled.lowered, inputs), compiled.find_root())
                return function(inputs)

            return remembering

        def backend(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            return compile_captured(
                module, examples, chosen, finish, refusals.append, uses_cache=False, enter=lambda record: None
            )

        # Isolated, so that explaining does not use up the user's own limit of recompilations.
        with warnings.catch_warnings(action="ignore", category=FallbackWarning), torch_private.graph_breaks() as breaks:
            torch.compile(fn, backend=backend, isolate_recompiles=True)(*args, **kwargs)  # type: ignore[call-overload]
        # Dynamo keeps the compiled functions, which must not keep the user's tensors: hence `pop`.
        reports = [_describe(compiled, first_calls.pop(number, None)) for number, compiled in enumerate(graphs)]
        breaks += [(f"a whole graph runs in PyTorch: {each}", each.origin.file, each.origin.line) for each in refusals]
        return Report(reports, [GraphBreak(*each) for each in dict.fromkeys(breaks)])

    return run


def _describe(compiled: Compiled, first: _FirstCall | None) -> GraphReport:
    again = dataclasses.replace(compiled, observer=Observer(dump=None), find_root=lambda: first.root if first else None)
    lowered, observer, interface = compiled.lowered, compiled.observer, compiled.lowered.interface
    inputs = {
        each.name: each.type.simplified(compiled.graph.sizes).spelled() if each.type else dims.show(each.dim)
        for each in interface.arguments
        if (each.type or each.dim is not None) and each.role is Role.INPUT
    }
    returned = (each.payload for each in interface.results if each.kind in ("tensor", "number"))
    aten_nodes = (node for node in lowered.module.graph.nodes if node.op == "call_function")
    return GraphReport(
        is_backward=interface.caller is Caller.AUTOGRAD,
        inputs=inputs,
        weights=len(interface.arguments) - len(interface.positions(Role.INPUT)),
        outputs=[compiled.graph.outputs[at].type.spelled() for at in returned],
        aten_ops=_count(name_of(node.target) for node in aten_nodes),
        core_ops=_count(node.op.name for node in compiled.graph.nodes),
        steps=_count(name.removeprefix("fxlower::") for name in observer.steps),
        copied_whole=observer.copied,
        fallbacks=[
            FallbackReport(each.op, each.reason, each.origin.module, each.origin.file, each.origin.line)
            for each in fallbacks_of(compiled.graph)
        ],
        rewrites_applied=_count(each.rule for each in observer.rewrites if not each.declined),
        # A sweep asks again what the last one declined.
        rewrites_declined=_count(f"{each.rule}: {each.declined}" for each in set(observer.rewrites) if each.declined),
        compile_seconds=dict(observer.seconds),
        seconds=_fastest(again.function(), first.call) if first else None,
        eager_seconds=_fastest(lambda args: lowered.module(*args), first.call) if first else None,
        step_times=_time_steps(again, first.call) if first else [],
        precision=assess(again, first.call) if first and not compiled.options.is_exact else None,
        text=format_graph(compiled.graph),
        dot=to_dot(compiled.graph),
    )


def _count(names: Iterable[str]) -> dict[str, int]:
    return dict(collections.Counter(sorted(names)).most_common())


class _Timed:
    def __init__(self, perform: Perform) -> None:
        self._perform, self.seconds = perform, float("inf")

    def __call__(self, operands: list[Any], sizes: SymbolValues) -> Sequence[Any]:
        start = time.perf_counter()
        results = self._perform(operands, sizes)
        self.seconds = min(self.seconds, time.perf_counter() - start)
        return results


def _fastest(function: Function, call: Call) -> float:
    times = []
    for _ in range(1 + _TIMED_CALLS):  # The first may compile.
        with call.again() as args:
            start = time.perf_counter()
            function(args)
            times.append(time.perf_counter() - start)
    return min(times)


def _time_steps(compiled: Compiled, call: Call) -> list[StepTime]:
    """A model is often one step, so a second plan gives each heavy op, with what follows it, a step of its own."""
    with call.again() as args:
        weights = Frozen({at: args[at] for at in compiled.frozen_positions})
        function = compiled.build(weights, starts_step=lambda node: node.op.is_heavy)
    timed = [(step, read, _Timed(perform)) for step, read, perform in function.plan.steps]
    function.plan.steps[:] = timed
    for _ in range(_TIMED_CALLS):
        with call.again() as args:
            function(args)
    times = [
        StepTime(step.module, step.op, step.name.removeprefix("fxlower::"), each.seconds)
        for step, _, each in timed
        if step.op
    ]
    return sorted(times, key=lambda each: -each.seconds)
