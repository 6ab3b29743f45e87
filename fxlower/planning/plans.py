"""A core graph as the steps of an artifact."""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fxlower import ops
from fxlower.executors.protocol import Dump, Executor
from fxlower.ir import CompilerBug, DType, Graph, Node, Op, Shape, SizeCheck, Value, dims
from fxlower.ir.interface import Argument, Interface, Role
from fxlower.passes.bufferisation import Bufferised, Destination, bufferise, memories_of_inputs
from fxlower.planning.runs import Run, split_into_steps
from fxlower.planning.signatures import signature_of
from fxlower.runtime import artifact
from fxlower.runtime.errors import Failure
from fxlower.runtime.steps import Foreign


class Planned(NamedTuple):
    artifact: artifact.Artifact
    foreign: list[Foreign]
    """The functions that its `CallForeign` steps stand for."""


def plan_function(
    graph: Graph,
    interface: Interface,
    executor: Executor,
    dump: Dump | None = None,
    starts_step: Callable[[Node], bool] | None = None,
    spanned: Sequence[artifact.SpannedInput] = (),
    preparation: artifact.Preparation | None = None,
) -> Planned:
    """Plans a graph.

    After the interface's own, the graph's inputs are the `spanned` ones and then the preparation's results.
    """
    arguments, inputs = interface.arguments, dict(zip(interface.input_positions, graph.inputs, strict=False))
    steady = {value for at, value in inputs.items() if arguments[at].role is not Role.INPUT and arguments[at].is_dense}
    memories = dict(zip((each.argument for each in spanned), graph.inputs[len(inputs) :], strict=False))
    destinations = {
        output: found
        for at, output, shares_memory in interface.write_backs
        if not shares_memory and (found := _destination(graph, arguments[at], inputs[at], memories.get(at), output))
    }
    planner = Planner(executor, steady, set(graph.inputs[len(inputs) + len(spanned) :]))
    if interface.is_batched:
        planner.shared = {*planner.bound, *(value for at, value in inputs.items() if arguments[at].role is Role.WEIGHT)}
    graph, updated = planner.bufferise(graph, destinations)
    plan = planner.plan(graph, dump, {*interface.borrowed, *updated}, starts_step, is_bufferised=True)
    slots = {value: slot for slot, value in enumerate([*inputs.values(), *memories.values()])}
    signature = signature_of(interface, graph.sizes, spanned, {at: slots[destinations[at].memory] for at in updated})
    copied = tuple(arguments[at].name for at, output, _ in interface.write_backs if updated.get(output, True))
    return Planned(artifact.Artifact(signature, plan, preparation, copied), planner.foreign)


def _destination(
    graph: Graph, argument: Argument, value: Value, memory: Value | None, output: int
) -> Destination | None:
    """`memory` is the input for all that the argument spans, if it has gaps."""
    if DType.OPAQUE in (value.type.dtype, graph.outputs[output].type.dtype) or not value.type.ranked:
        return None
    view: Op | None = None
    if memory:
        if not (view := next((node.op for node in graph.nodes if memory in node.inputs), None)):
            return None
    elif order := argument.memory_order:
        view = ops.Transpose(tuple(map(order.index, range(len(order)))))
    whole = ops.Window.whole(graph.sizes.simplify_all((memory or value).type.shape))
    window = whole.after(view, graph.sizes) if view else whole
    return window and Destination(memory or value, window, value)


@dataclass
class Planner:
    executor: Executor
    steady: Collection[Value] = ()
    """Inputs that the caller vouches to be dense."""
    bound: Collection[Value] = ()
    shared: Collection[Value] | None = None
    """If the plan serves batches, the inputs that all requests have in common."""
    foreign: list[Foreign] = field(default_factory=list)

    def bufferise(self, graph: Graph, destinations: Mapping[int, Destination]) -> Bufferised:
        return bufferise(graph, destinations, self.executor.supports, has_updates=self.executor.has_updates)

    def plan(
        self,
        graph: Graph,
        dump: Dump | None = None,
        borrowed: Collection[int] = (),
        starts_step: Callable[[Node], bool] | None = None,
        *,
        is_bufferised: bool = False,
    ) -> artifact.Plan:
        """Outputs get memory of their own unless they are `borrowed`."""
        graph = _with_owned_outputs(graph if is_bufferised else self.bufferise(graph, {}).graph, borrowed)
        parts = split_into_steps(graph, self.executor, starts_step, is_batched=self.shared is not None)
        parts = [self._with_bound_last(each) if isinstance(each, Run) else each for each in parts]
        values = [*graph.inputs, *(value for each in parts for value in _writes(each))]
        slot_of = {value: slot for slot, value in enumerate(values)}

        last_readers = {value: at for at, each in enumerate(parts[:-1]) for value in _reads(each)}
        for value in [*graph.outputs, *(_reads(parts[-1]) if parts else ())]:
            last_readers.pop(value, None)
        spent = collections.defaultdict(list)
        for value, at in last_readers.items():
            spent[at].append(slot_of[value])

        checks = _checks_by_time(graph.sizes.checks, parts)
        steps = _check_sizes(checks[-1])
        for at, part in enumerate(parts):
            numbered = dump and _prefixed(dump, f"step{at}-")
            step = self._run(part, numbered) if isinstance(part, Run) else self._host(part, numbered)
            reads, writes = (tuple(slot_of[value] for value in each(part)) for each in (_reads, _writes))
            steps += [replace(step, reads=reads, writes=writes, spent=tuple(spent[at])), *_check_sizes(checks[at])]
        outputs = tuple(slot_of[value] for value in graph.outputs)
        bound = sum(value in self.bound for value in graph.inputs)
        return artifact.Plan(len(graph.inputs), len(values), tuple(steps), outputs, bound)

    def _with_bound_last(self, run: Run) -> Run:
        pairs = sorted(zip(run.reads, run.graph.inputs, strict=True), key=lambda pair: pair[0] in self.bound)
        graph = replace(run.graph, inputs=[inner for _, inner in pairs])
        return replace(run, graph=graph, reads=[outer for outer, _ in pairs])

    def _run(self, run: Run, dump: Dump | None) -> artifact.Step:
        nodes = run.graph.nodes
        main = next((node for node in nodes if node.op.is_heavy), nodes[-1] if nodes else None)
        shared = [at for at, value in enumerate(run.reads) if value in (self.shared or ())]
        return artifact.RunCode(
            run.executor.compile(run.graph, dump, shared or None),
            run.executor.has_own_threads,
            tuple(map(_allocation, run.writes)),
            tuple(map(run.reads.index, run.updated.values())),
            frozenset(at for at, value in enumerate(run.reads) if value in self.steady),
            tuple(
                artifact.Promise(at, value.type.dtype, dims.formulas(value.type.shape), str(value.node.origin))
                for at, value in enumerate(run.reads)
                if value.node and isinstance(value.node.op, ops.TorchCall)
            ),
            sum(value in self.bound for value in run.reads),
            name=f"fxlower::{run.executor.name}",
            module=main.origin.module if main else "",
            op=main.origin.op if main else "",
        )

    def _host(self, node: Node, dump: Dump | None) -> artifact.Step:
        op = node.op
        named: dict[str, Any] = {
            "name": f"fxlower::{op.target if isinstance(op, ops.TorchCall) else op.name}",
            "module": node.origin.module,
            "op": node.origin.op,
            "binds": tuple(_new_sizes(op)),
        }
        match op:
            case ops.TorchCall():
                self.foreign.append(op.function)
                tensors = tuple(at for at, value in enumerate(node.inputs) if value.type.dtype is not DType.OPAQUE)
                return artifact.CallForeign(len(self.foreign) - 1, dims.formulas(op.integers), tensors, **named)
            case ops.Item():
                return artifact.ReadItem(op.symbol, **named)
            case ops.Nonzero():
                return artifact.FindNonzero(**named)
            case ops.Cond():
                return artifact.Branch(self.plan(op.then, dump), self.plan(op.otherwise, dump), **named)
            case ops.Loop():
                condition = None if op.condition is None else self.plan(op.condition, dump)
                count = None if op.count is None else dims.formula(op.count)
                return artifact.Repeat(self._body(op.body, dump), condition, count, **named)
            case ops.OnFailure():
                undo = self.plan(op.undo, dump, range(len(op.undo.outputs)), is_bufferised=True)
                return artifact.OnFailure(undo, **named)
        raise CompilerBug(f"the runtime cannot perform {op.name}")

    def _body(self, body: Graph, dump: Dump | None) -> artifact.Plan:
        memories = memories_of_inputs(body)
        in_place = [at for at, value in enumerate(body.outputs) if memories.get(value) is body.inputs[at]]
        return self.plan(body, dump, in_place, is_bufferised=True)


def _prefixed(dump: Dump, prefix: str) -> Dump:
    return lambda name, content: dump(prefix + name, content)


def _new_sizes(op: Op) -> Iterator[tuple[str, int, int]]:
    if isinstance(op, ops.Nonzero):
        yield op.symbol, 0, 0
    elif isinstance(op, ops.Declared):
        for at, result in enumerate(op.results):
            yield from ((name, at, axis) for axis, name in enumerate(map(dims.show, result.shape)) if name in op.binds)


def _check_sizes(checks: Sequence[SizeCheck]) -> list[artifact.Step]:
    conditions = tuple(
        artifact.SizeCondition(
            dims.formula(each.left),
            each.relation,
            dims.formula(each.right),
            Failure.of(each.error, f"{each.origin}: {each.message}: needs {each}"),
        )
        for each in checks
    )
    return [artifact.CheckSizes(conditions, name="fxlower::check_sizes")] if conditions else []


def _allocation(value: Value) -> artifact.Allocation:
    return artifact.Allocation(value.type.dtype, dims.formulas(value.type.shape), dims.formulas(_strides(value)))


def _strides(value: Value) -> Shape:
    op, shape = value.node.op if value.node else None, value.type.shape
    if isinstance(op, ops.Materialize) and op.strides != dims.dense_strides(shape):
        return op.strides
    return dims.dense_strides(tuple(dims.maximum(dim, 1) for dim in shape))  # As torch has them for an empty axis.


def _reads(step: Run | Node) -> Sequence[Value]:
    return step.reads if isinstance(step, Run) else step.inputs


def _writes(step: Run | Node) -> Sequence[Value]:
    return [*step.writes, *step.updated] if isinstance(step, Run) else step.outputs


def _with_owned_outputs(graph: Graph, borrowed: Collection[int]) -> Graph:
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for at, value in enumerate(outputs):
        if at not in borrowed and value.type.dtype is not DType.OPAQUE:
            shape, origin = value.type.shape, value.node.origin if value.node else graph.sizes.origin
            nodes.append(node := Node(ops.Materialize(shape, dims.dense_strides(shape)), (value,), (), origin))
            node.outputs = (Value(value.type, node),)
            outputs[at] = node.output
    return Graph(graph.inputs, nodes, outputs, graph.sizes)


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
