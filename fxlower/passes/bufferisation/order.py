"""Orders the updates of a graph's inputs, so that a call makes all of them or none.

An executor makes no such update once a check of its run has failed. So an update that nothing reads goes last, and
checks go ahead of the others where they can. Where anything can still fail after an update, the elements that it
overwrites are saved, and an `on_failure` puts them back.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence

from fxlower import ops
from fxlower.ir import OPAQUE, Builder, Graph, Node, Value
from fxlower.ops import Tensor


def all_or_nothing(graph: Graph, supports: Callable[[Node], bool]) -> Graph:
    memories = memories_of_inputs(graph)
    updates = {value.node for value in memories if value.node}
    if not updates:
        return graph

    def ends_a_run(node: Node) -> bool:
        if isinstance(node.op, ops.Materialize) or (isinstance(node.op, ops.TorchCall) and node.op.is_view):
            return False
        if isinstance(node.op, ops.Loop):
            return node.op.is_effect or not supports(node)
        return isinstance(node.op, ops.HostOp) or not supports(node)

    last = _unread(graph, updates)
    groups = [list(nodes) for _, nodes in itertools.groupby((n for n in graph.nodes if n not in last), ends_a_run)]
    builder = Builder(graph.sizes)
    for nodes in groups:
        if updates.isdisjoint(nodes):
            builder.nodes += nodes
            continue
        early = _early_checks(nodes, updates)
        late_checks = [node for node in nodes if node.op.is_effect and node not in early]
        work = [node for node in nodes if not (node.op.is_effect or node in early)]
        builder.nodes += (node for node in nodes if node in early)
        if late_checks or nodes is not groups[-1]:
            _add_undoably(builder, work, updates, memories)
        else:
            builder.nodes += work
        builder.nodes += late_checks
    return dataclasses.replace(graph, nodes=builder.nodes + [node for node in graph.nodes if node in last])


def memories_of_inputs(graph: Graph) -> dict[Value, Value]:
    """The inputs and their updates, each with the input whose memory it is."""
    memories = {value: value for value in graph.inputs}
    for node in graph.nodes:
        if isinstance(node.op, ops.Update) and node.inputs[0] in memories:
            memories[node.output] = memories[node.inputs[0]]
    return memories


def _unread(graph: Graph, updates: Collection[Node]) -> set[Node]:
    """The updates whose results nothing reads, except as the target of another such update."""
    read, unread = set[Value](), set[Node]()
    for node in reversed(graph.nodes):
        if node in updates and node.output not in read:
            unread.add(node)
        read.update(node.inputs[node in unread :])
    return unread


def _early_checks(nodes: Sequence[Node], updates: Collection[Node]) -> set[Node]:
    """The checks before the first that needs an update's result, with what they are computed from."""
    late, early = set[Value](), set[Node]()
    for node in nodes:
        if node in updates or not late.isdisjoint(node.inputs):
            if node.op.is_effect:
                break
            late.update(node.outputs)
        elif node.op.is_effect:
            early.add(node)
    for node in reversed(nodes):
        if node in early:
            early.update(value.node for value in node.inputs if value.node)
    return early


def _add_undoably(
    builder: Builder, nodes: Sequence[Node], updates: Collection[Node], memories: dict[Value, Value]
) -> None:
    journal, newest = list[tuple[Value, ops.Update, list[Value]]](), dict[Value, Value]()
    for node in nodes:
        if node in updates and isinstance(node.op, ops.Update):
            builder.origin = node.origin
            target, *indices, values = (Tensor(builder, value) for value in node.inputs)
            old = node.op.window.read(target)
            if node.op.axis is not None:
                old = old.gather(node.op.axis, indices[0].broadcast(values.shape))
            saved = [each.apply(ops.Snapshot()).value for each in (*indices, old)]
            journal.append((memories[node.output], dataclasses.replace(node.op, combine="replace"), saved))
            newest[memories[node.output]] = node.output
        builder.nodes.append(node)

    undo, operands = Builder(builder.sizes.child()), list(newest.values())
    restored = {memory: undo.input(memory.type) for memory in newest}
    for memory, op, saved in reversed(journal):
        restored[memory] = undo.add(op, restored[memory], *(undo.input(each.type) for each in saved)).output
        operands += saved
    builder.add(ops.OnFailure((OPAQUE,), undo.finish(restored.values())), *operands)
