"""Compares a call with eager, and finds the node and the stage at which they part."""

import bisect
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fxlower import passes
from fxlower.adapter.compiled import Compiled
from fxlower.adapter.frozen import Frozen, FrozenFunctions
from fxlower.adapter.tensors import load_on_tensors
from fxlower.executors.numpy import NumpyExecutor
from fxlower.executors.protocol import Executor
from fxlower.frontend import torch_private
from fxlower.frontend.interpret.layout import view_base, view_root
from fxlower.frontend.interpret.origins import origin_of
from fxlower.ir import DType, Graph
from fxlower.pipeline.stages import Settings, run_stages
from fxlower.planning.plans import plan_function
from fxlower.runtime.artifact import Result
from fxlower.runtime.function import Function
from fxlower.verification.narrow_ops import checker
from fxlower.verification.reference import Call, Difference, Eager, VerificationError, difference

T = TypeVar("T")
aten = torch.ops.aten

_SELECTIONS = {aten.topk, aten.sort, aten.kthvalue, aten.median, aten.nanmedian, aten.mode}


def verified(compiled: Compiled) -> Function:
    """The graph as a function that checks itself, and says so once."""
    function, interface, has_told = _checking(compiled), compiled.lowered.interface, False
    summary = (
        f"{len(interface.results)} result(s) and {len(interface.write_backs)} updated input(s) of a graph match eager's"
    )
    if not compiled.options.is_exact:
        summary += f" when exact, and its {compiled.options.precision} ops match their definitions"

    def telling(args: Sequence[Any]) -> list[Any]:
        nonlocal has_told
        results = function(args)
        if not has_told:
            has_told = True
            print(f"fxlower verified that {summary}. It checks each later call too.", file=sys.stderr)
        return results

    return telling


def _checking(compiled: Compiled) -> Function:
    if compiled.options.is_exact:
        return _BesideEager(compiled)
    exact = _BesideEager(
        dataclasses.replace(compiled, options=dataclasses.replace(compiled.options, precision="exact"))
    )
    function = compiled.function()
    check_narrow_ops = FrozenFunctions(compiled.frozen_positions, functools.partial(checker, compiled))

    def checked(args: Sequence[Any]) -> list[Any]:
        call = Call(compiled.lowered, args)
        results = function(args)
        with call.again() as repeated:
            exact(repeated)
        with call.again() as repeated:
            check_narrow_ops(repeated)
        return results

    return checked


def _fault(stage: str, node: Node, found: Difference) -> VerificationError:
    """Describes a fault. One of several results is named by the op that gave them."""
    return VerificationError(
        stage, origin_of(node.all_input_nodes[0] if node.target is operator.getitem else node), found
    )


class _BesideEager:
    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self._function = compiled, compiled.function()
        graph = compiled.lowered.module.graph
        self._returned = torch_private.pytree.tree_leaves(graph.output_node().args[0])
        inputs = graph.find_nodes(op="placeholder")
        writers = {node.args[0]: node for node in graph.nodes if torch_private.is_mutating(node.target)}
        self._writers = {
            each.argument: writers[inputs[each.argument]] for each in compiled.lowered.interface.write_backs
        }

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        call = Call(self._compiled.lowered, args)
        results = self._function(args)
        got, eager = self._observed(args, results), Eager(self._compiled.lowered, call).env
        if any(difference(result, eager[node]) for node, result in got.items()):
            _Search(self._compiled, call, eager).blame(got, lambda: self._without_freezing(call))
        return results

    def _observed(self, args: Sequence[Any], results: Sequence[Any]) -> dict[Node, Any]:
        """What shares memory with a mutated input is checked through that input."""
        written = {writer.args[0] for writer in self._writers.values()}
        returned = zip(self._returned, results, strict=True)
        got = {node: result for node, result in returned if isinstance(node, Node) and view_root(node) not in written}
        return got | {node: args[at] for at, node in self._writers.items()}

    def _without_freezing(self, call: Call) -> dict[Node, Any]:
        with call.again() as args:
            return self._observed(args, self._compiled.build(Frozen())(args))


class _Search:
    """Repeats a call with more and more of the compiler switched on, and with every node's value exposed."""

    def __init__(self, compiled: Compiled, call: Call, eager: Mapping[Node, Any]) -> None:
        self._compiled, self._call, self._eager = compiled, call, eager
        self._noisy = Eager(compiled.lowered, call, noisy=True).env
        types = {node: value.type for node, value in compiled.lowered.values.items()}
        self._nodes = [node for node, each in types.items() if each.ranked and each.dtype is not DType.OPAQUE]
        self._applied: list[passes.Rewrite] = []
        self._excused: set[Node] = set()
        """Where a tie or a threshold went the other way, and all that follows from there."""

    def blame(self, got: Mapping[Node, Any], without_freezing: Callable[[], Mapping[Node, Any]]) -> None:
        """Raises, unless rounding explains the difference."""
        if not self._first_wrong(got):
            return
        numpy, executor = NumpyExecutor(), self._compiled.executor
        if wrong := self._first_wrong(self._probe(numpy, fuel=0)):
            raise _fault("the lowering", *wrong)
        if wrong := self._first_wrong(self._probe(numpy)):
            applied = self._applied
            count = _first(range(len(applied)), lambda fuel: self._first_wrong(self._probe(numpy, fuel)))
            raise _fault(f"the rewrite {applied[count - 1].rule!r}", *wrong)
        stage = f"the {executor.name} executor"
        if wrong := self._first_wrong(self._probe(executor)):
            raise _fault(stage, *wrong)
        if not (wrong := self._first_wrong(got)):
            return
        if self._compiled.frozen_positions and not self._first_wrong(without_freezing()):
            raise _fault("the frozen weights", *wrong)
        # Exposing every value kept the executor from fusing, and hid the fault: expose one at a time.
        earlier = [node for node in self._nodes if node < wrong[0] and node not in self._excused]
        first = _first(earlier, lambda node: self._first_wrong(self._probe(executor, only=node)))
        for node in earlier[first : first + 1]:
            wrong = self._first_wrong(self._probe(executor, only=node)) or wrong
        raise _fault(stage, *wrong)

    def _first_wrong(self, values: Mapping[Node, Any]) -> tuple[Node, Difference] | None:
        for node in self._compiled.lowered.module.graph.nodes:
            if node in self._excused or not self._excused.isdisjoint(node.all_input_nodes):
                self._excused.add(node)
            elif node in values and (found := difference(values[node], self._eager[node], self._noisy[node])):
                if not self._follows_from_its_operands(node, values):
                    return node, found
                self._excused.add(node)
        return None

    def _follows_from_its_operands(self, node: Node, values: Mapping[Node, Any]) -> bool:
        """Whether eager, given our operands, agrees, or picks an equal element."""

        def redo(each: Node) -> Any:
            if each.op != "call_function" or (
                each is not node and (each in values or each not in node.all_input_nodes)
            ):
                return values.get(each, self._eager[each])
            args: Any = map_arg(each.args, redo)
            assert callable(each.target)
            return each.target(*args, **map_arg(each.kwargs, redo))

        if view_base(node) or any(torch_private.is_mutating(each.target) for each in (node, *node.all_input_nodes)):
            return False
        with self._call.again():
            want, call = redo(node), node.all_input_nodes[0] if node.all_input_nodes else node
            if node.target is operator.getitem and node.args[1] == 1 and _leaves_ties_open(call):
                return _select_alike(call, redo(call.all_input_nodes[0]), values[node], want)
        return difference(values[node], want) is None

    def _probe(self, executor: Executor, fuel: float = float("inf"), only: Node | None = None) -> dict[Node, Any]:
        lowered, nodes = self._compiled.lowered, [only] if only else self._nodes
        graph = Graph(
            lowered.graph.inputs, lowered.graph.nodes, [lowered.values[n] for n in nodes], lowered.graph.sizes
        )
        settings = Settings(executor, fuel=fuel)
        graph = run_stages(graph, settings)
        self._applied = [each for each in settings.observer.rewrites if not each.declined]
        results = [Result("tensor", at) for at in range(len(nodes))]
        interface = dataclasses.replace(lowered.interface, results=results, write_backs=[], borrowed=set())
        with self._call.again() as args:
            return dict(zip(nodes, load_on_tensors(*plan_function(graph, interface, executor))(args), strict=True))


def _first(candidates: Sequence[T], is_wrong: Callable[[T], object]) -> int:
    """The position of the first wrong one, if all after it are wrong too."""
    return bisect.bisect(candidates, False, key=lambda each: bool(is_wrong(each)))


def _leaves_ties_open(call: Node) -> bool:
    is_selection = getattr(call.target, "overloadpacket", None) in _SELECTIONS
    return is_selection and not call.kwargs.get("stable")


def _select_alike(call: Node, x: torch.Tensor, ours: torch.Tensor, eagers: torch.Tensor) -> bool:
    assert isinstance(call.target, torch_private.OpOverload)
    axis = torch_private.axis_argument(call.target, call.args, dict(call.kwargs))
    if ours.shape != eagers.shape or ours.min() < 0 or ours.max() >= x.shape[axis]:
        return False
    picked = (x.gather(axis, index if index.dim() == x.dim() else index.unsqueeze(axis)) for index in (ours, eagers))
    return difference(*picked) is None
