"""Takes a snapshot of each value that comes from some memory and is still needed after that is overwritten.

Executors defer pure ops: a view copies nothing, and a fused op is computed where its result is read. So any value may
still be reading the memory that it comes from, until a snapshot cuts that tie.
"""

import math
from collections.abc import Mapping, Sequence

from fxlower import ops
from fxlower.ir import Builder, Graph, Node, Value
from fxlower.ops import Window


def with_snapshots(graph: Graph) -> Graph:
    endangered = _Deadlines(graph).endangered
    builder = Builder(graph.sizes)
    new, kept = builder.share_inputs(graph), dict[Value, Value]()

    def keep(values: Sequence[Value]) -> None:
        kept.update((each, builder.add(ops.Snapshot(), new[each]).output) for each in values if each in endangered)

    def operand(value: Value, *, is_for_host: bool) -> Value:
        """What PyTorch made, or the caller gave, reaches PyTorch with its own strides."""
        return new[value] if is_for_host and _is_the_hosts(value) else kept.get(value, new[value])

    keep(graph.inputs)
    for node in graph.nodes:
        builder.origin = node.origin
        operands = [operand(value, is_for_host=_is_host(node)) for value in node.inputs]
        if isinstance(node.op, ops.Update):
            operands[0] = new[node.inputs[0]]
        elif isinstance(node.op, ops.OnFailure):
            operands = [new[value] for value in node.inputs]
        new.update(zip(node.outputs, builder.copy(node, operands).outputs, strict=True))
        keep(node.outputs)
    return builder.finish(operand(value, is_for_host=value.node is not None) for value in graph.outputs)


def _is_host(node: Node) -> bool:
    return isinstance(node.op, ops.HostOp) and not isinstance(node.op, ops.Materialize)


def _is_the_hosts(value: Value) -> bool:
    return value.node is None or isinstance(value.node.op, ops.HostOp)


class _Deadlines:
    """A value's deadline is the position of the first update that overwrites memory which it may be reading."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._last_reads = graph, _last_reads(graph)
        self._overwritten = {n.inputs[0]: at for at, n in enumerate(graph.nodes) if isinstance(n.op, ops.Update)}
        self._deadlines: dict[Value, int] = {}
        self._windows: dict[Value, Window] = {}
        """For a value whose every element comes from just one element of that memory: which."""
        self.endangered: set[Value] = set()
        for value in graph.inputs:
            self._define(value, None)
        for node in graph.nodes:
            for value in node.outputs:
                self._define(value, node)

    def _define(self, value: Value, node: Node | None) -> None:
        sources = [each for each in node.inputs if each in self._deadlines] if node else []
        window: Window | None
        if value in self._overwritten:
            deadline, window = self._overwritten[value], Window.whole(self._graph.sizes.simplify_all(value.type.shape))
        elif node and node.op.is_pure and sources:
            deadline = min(self._deadlines[each] for each in sources)
            window = self._window_after(node, [each for each in sources if self._deadlines[each] == deadline])
        elif node and isinstance(node.op, ops.TorchCall) and any(map(_is_the_hosts, sources)):
            deadline, window = min(self._deadlines[each] for each in sources), None  # It may be a view.
        else:
            return
        update, last_read = self._graph.nodes[deadline].op, self._last_reads.get(value, -1)
        is_in_step = isinstance(update, ops.Update) and update.axis is None and update.window == window
        if last_read > deadline or (last_read == deadline and not is_in_step):
            self.endangered.add(value)
            if not _is_the_hosts(value):
                return
        self._deadlines[value] = deadline
        if window:
            self._windows[value] = window

    def _window_after(self, node: Node, sources: list[Value]) -> Window | None:
        window, *others = {self._windows.get(each) for each in sources}
        if window is None or others:
            return None
        if isinstance(node.op, ops.Pointwise):
            return window if self._graph.sizes.is_same_shape(window.shape, node.output.type.shape) else None
        return window.after(node.op, self._graph.sizes)


def _last_reads(graph: Graph) -> Mapping[Value, float]:
    """The position of each value's last read.

    An executor may write out what it returns, or hands to the host, at the very end of its run.
    """
    reads: dict[Value, float] = {}
    for at, node in enumerate(graph.nodes):
        for value in node.inputs[isinstance(node.op, ops.Update) :]:
            if not (_is_host(node) and _is_the_hosts(value)):
                is_handed = isinstance(node.op, ops.Materialize | ops.TorchCall)
                reads[value] = max(reads.get(value, -1), math.inf if is_handed else at)
    return reads | {value: math.inf for value in graph.outputs if value.node is None or not _is_the_hosts(value)}
