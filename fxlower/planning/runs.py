"""Splits a graph into as few steps as it can: runs for executors, with host ops between them.

Time is counted in rounds. Each has three lanes, in order: host ops, a run of numpy, a run of the chosen executor.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from fxlower import ops
from fxlower.executors.numpy import NumpyExecutor
from fxlower.executors.protocol import Executor
from fxlower.ir import Builder, Graph, Node, Value, dims
from fxlower.planning.counts import countable, deciding_layout

_HOST, _NUMPY, _CHOSEN = range(_LANES := 3)
_VIEWS = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.AsStrided)
_FREE_TO_REPEAT = (ops.Constant, ops.Iota, ops.DimValue, *_VIEWS)
"""A later run redoes these itself, so that a transposed weight, say, is never written out for it."""


@dataclass
class Run:
    """Nodes that one executor computes in one call."""

    executor: Executor
    graph: Graph
    reads: list[Value]
    writes: list[Value]
    """The whole graph's values for the run's inputs and outputs. A `materialize` result stands for its operand."""
    updated: dict[Value, Value]
    """The results that it leaves in the memory of one of its `reads`, each with that value."""

    @property
    def counts(self) -> set[str]:
        return {node.op.symbol for node in self.graph.nodes if isinstance(node.op, ops.Nonzero)}


def split_into_steps(
    graph: Graph, executor: Executor, starts_step: Callable[[Node], bool] | None = None, *, is_batched: bool = False
) -> list[Run | Node]:
    """`starts_step` cuts the runs into more steps than are needed, so that each can be timed.

    A run finds a `nonzero`'s count itself, unless that is needed beforehand: for its outputs, or to lay out a batch.
    """
    counts = set() if is_batched else countable(graph, executor)
    while True:
        steps = _split(graph, executor, starts_step, counts)
        runs = [each for each in steps if isinstance(each, Run) and counts]
        if not (needed := {name for run in runs for name in deciding_layout(run.writes) & run.counts}):
            return steps
        counts -= needed


def _split(
    graph: Graph, executor: Executor, starts_step: Callable[[Node], bool] | None, counts: Collection[str]
) -> list[Run | Node]:
    times = _earliest_times(graph, executor, starts_step, counts)
    if starts_step is None:
        _postpone(graph, times)
    wanted = set(graph.outputs)
    positions = {node: at for at, node in enumerate(graph.nodes)}
    steps: list[Run | Node] = []
    for time, group in itertools.groupby(sorted(graph.nodes, key=times.__getitem__)[::-1], times.__getitem__):
        if time % _LANES == _HOST:
            for node in group:
                steps.append(node)
                wanted.update(node.inputs)
        elif roots := [node for node in group if _must_run(node) or not wanted.isdisjoint(node.outputs)]:
            runner = executor if time % _LANES == _CHOSEN else NumpyExecutor()
            nodes = sorted(_needed(roots, times, runner), key=positions.__getitem__)
            writing = (node for node in reversed(roots) if node.op.is_effect or not wanted.isdisjoint(node.outputs))
            writes = [value for node in writing for value in node.outputs]
            steps.append(run := _extract(graph, runner, nodes, writes))
            wanted.update(run.reads)
    return steps[::-1]


def _must_run(node: Node) -> bool:
    """A count may be all that is read of a `nonzero`."""
    return node.op.is_effect or isinstance(node.op, ops.Nonzero)


def _earliest_times(
    graph: Graph, executor: Executor, starts_step: Callable[[Node], bool] | None, counts: Collection[str]
) -> dict[Node, int]:
    times: dict[Node, int] = {}
    binders: dict[str, int] = {}
    last_effect = start = latest = 0
    for node in graph.nodes:
        ready = max((times[v.node] + isinstance(v.node.op, ops.Materialize) for v in node.inputs if v.node), default=0)
        if starts_step and not isinstance(node.op, ops.Materialize):
            ready = start = max(ready, start + _LANES * starts_step(node))
        if binders:
            uses = binders if isinstance(node.op, ops.Nested) else _symbols(node) & binders.keys()
            ready = max([ready, *(binders[name] for name in uses)])
        is_counted = isinstance(node.op, ops.Nonzero) and node.op.symbol in counts
        if node.op.is_effect or is_counted:  # A count may need more memory than there is, so it follows `on_failure`.
            ready = max(ready, last_effect)
        if isinstance(node.op, ops.Update):  # Any earlier node may read what it overwrites.
            ready = max(ready, latest)
        if isinstance(node.op, ops.Materialize):
            lane = ready % _LANES or _CHOSEN
        elif isinstance(node.op, ops.HostOp):
            lane = _CHOSEN if is_counted or (isinstance(node.op, ops.Loop) and executor.supports(node)) else _HOST
        else:
            lane = _CHOSEN if executor.supports(node) else _NUMPY
        time = times[node] = ready + (lane - ready) % _LANES
        latest = max(latest, time)
        if node.op.is_effect:
            last_effect = time
        if isinstance(node.op, ops.HostOp):
            binders.update(dict.fromkeys(node.op.binds, time))
    return times


def _symbols(node: Node) -> frozenset[str]:
    declared = node.op.results if isinstance(node.op, ops.Declared) else ()
    return node.symbols() | dims.symbols(*(dim for each in declared for dim in each.shape))


def _postpone(graph: Graph, times: dict[Node, int]) -> None:
    """Move work to the last run before its first use, where it can fuse with that use."""
    runs = sorted({time for time in times.values() if time % _LANES == _CHOSEN})
    first_uses: dict[Value, int] = {}
    next_update = math.inf
    for node in reversed(graph.nodes):
        uses = [first_uses[value] for value in node.outputs if value in first_uses]
        if isinstance(node.op, ops.Update):
            next_update = times[node]
        elif times[node] % _LANES == _CHOSEN and not isinstance(node.op, ops.HostOp) and uses:
            times[node] = runs[bisect.bisect_right(runs, min(next_update, *uses)) - 1]
        for value in node.inputs:
            first_uses[value] = min(times[node], first_uses.get(value, times[node]))


def _needed(roots: Sequence[Node], times: dict[Node, int], executor: Executor) -> set[Node]:
    needed, pending, now = set(roots), list(roots), times[roots[0]]
    while pending:
        for producer in _producers(pending.pop()):
            is_repeated = isinstance(producer.op, _FREE_TO_REPEAT) and executor.supports(producer)
            if producer not in needed and (times[producer] == now or is_repeated):
                needed.add(producer)
                pending.append(producer)
    return needed


def _producers(node: Node) -> Iterator[Node]:
    return (value.node for value in node.inputs if value.node)


def _extract(graph: Graph, executor: Executor, nodes: Sequence[Node], writes: list[Value]) -> Run:
    builder, inner, reads = Builder(graph.sizes), dict[Value, Value](), []
    memories: dict[Value, Value] = {}
    for node in nodes:
        for value in node.inputs:
            if value not in inner:
                reads.append(value)
                inner[value] = builder.input(value.type, value.name)
        if isinstance(node.op, ops.Materialize):
            inner[node.output] = inner[node.inputs[0]]
        else:
            builder.copy_all([node], inner)
        if isinstance(node.op, ops.Update | ops.Loop):
            memories.update((new, memories.get(old, old)) for new, old in zip(node.outputs, node.inputs, strict=False))
    updated = {value: memories[value] for value in writes if value in memories and inner[memories[value]].node is None}
    writes = [value for value in writes if value not in updated]
    return Run(executor, builder.finish(inner[value] for value in writes), reads, writes, updated)
