"""A core graph, compiled to steps."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from fxlower import ops
from fxlower.executors import Dump, Executor
from fxlower.frontend import torch_private
from fxlower.ir import DType, Graph, Node, SizeCheck, Value, dims
from fxlower.runtime import bulk
from fxlower.runtime.schedule import Run, schedule
from fxlower.runtime.steps import CheckSizes, HostStep, RunStep, Step, SymbolValues


class Plan:
    """Called with the graph's inputs as torch tensors, and with the values of their symbols. It keeps no state."""

    def __init__(
        self,
        graph: Graph,
        executor: Executor,
        dump: Dump | None = None,
        borrowed: Collection[int] = (),
        destinations: Mapping[int, Value] | None = None,
        starts_step: Callable[[Node], bool] | None = None,
        dense: Collection[Value] = (),
    ) -> None:
        """Outputs get memory of their own unless `borrowed`; some will be copied to inputs, their `destinations`.

        The caller vouches that the `dense` inputs are contiguous.
        """
        graph = _with_owned_outputs(graph, borrowed)
        overwrites = _safe_overwrites(graph, destinations or {})
        scheduled = schedule(graph, executor, starts_step)
        values = [*graph.inputs, *(value for each in scheduled for value in _writes(each))]
        slot_of = {value: slot for slot, value in enumerate(values)}

        def step(number: int, each: Run | Node) -> Step:
            numbered = dump and (lambda name, content: dump(f"step{number}-{name}", content))
            if isinstance(each, Run):
                return RunStep(each, slot_of, overwrites, dense, numbered)
            return HostStep(each, slot_of, lambda body: Plan(body, executor, numbered))

        last_readers = {value: at for at, each in enumerate(scheduled[:-1]) for value in _reads(each)}
        for value in [*graph.outputs, *(_reads(scheduled[-1]) if scheduled else ())]:
            last_readers.pop(value, None)
        spent = collections.defaultdict(list)
        for value, at in last_readers.items():
            spent[at].append(slot_of[value])

        checks = _checks_by_time(graph.sizes.checks, scheduled)
        self.program: list[tuple[Step, Sequence[int]]] = [(CheckSizes(checks[-1]), ())] if checks[-1] else []
        for at, each in enumerate(scheduled):
            self.program.append((step(at, each), spent[at]))
            if checks[at]:
                self.program.append((CheckSizes(checks[at]), ()))
        self._blank = [None] * (len(values) - len(graph.inputs))
        self._outputs = bulk.picker([slot_of[value] for value in graph.outputs])

    def __call__(self, inputs: Sequence[Any], sizes: SymbolValues) -> list[Any]:
        slots = [*inputs, *self._blank]
        is_profiled = torch_private.profiler_is_on()
        for step, spent in self.program:
            if is_profiled:
                with torch.profiler.record_function(step.name):
                    step(slots, sizes)
            else:
                step(slots, sizes)
            for slot in spent:
                slots[slot] = None
        return self._outputs(slots)


def _reads(step: Run | Node) -> Sequence[Value]:
    return step.reads if isinstance(step, Run) else step.inputs


def _writes(step: Run | Node) -> Sequence[Value]:
    return step.writes if isinstance(step, Run) else step.outputs


def _with_owned_outputs(graph: Graph, borrowed: Collection[int]) -> Graph:
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for at, value in enumerate(outputs):
        if at not in borrowed and value.type.dtype is not DType.OPAQUE:
            shape, origin = value.type.shape, value.node.origin if value.node else graph.sizes.origin
            nodes.append(node := Node(ops.Materialize(shape, dims.dense_strides(shape)), (value,), (), origin))
            node.outputs = (Value(value.type, node),)
            outputs[at] = node.output
    return Graph(graph.inputs, nodes, outputs, graph.sizes)


def _safe_overwrites(graph: Graph, destinations: Mapping[int, Value]) -> dict[Value, Value]:
    """The outputs that scatter into their own destination, whose old value nothing else needs or returns."""
    users = graph.users() if destinations else {}
    overwrites = {}
    for at, destination in destinations.items():
        owned = graph.outputs[at].node
        scatter = owned.inputs[0].node if owned and isinstance(owned.op, ops.Materialize) else None
        is_update = scatter and isinstance(scatter.op, ops.Scatter) and scatter.inputs[0] is destination
        if is_update and users[destination] == [scatter] and destination not in graph.outputs:
            overwrites[graph.outputs[at]] = destination
    return overwrites


def _checks_by_time(checks: Sequence[SizeCheck], scheduled: Sequence[Run | Node]) -> Mapping[int, list[SizeCheck]]:
    """The checks to make after each step; those at -1 come first."""
    binders = {
        name: at
        for at, each in enumerate(scheduled)
        if isinstance(each, Node) and isinstance(each.op, ops.HostOp)
        for name in each.op.binds
    }
    by_time = collections.defaultdict(list)
    for check in checks:
        by_time[max((binders.get(name, -1) for name in dims.symbols(check.left, check.right)), default=-1)].append(
            check
        )
    return by_time
