"""`verify=True`: compares each call with eager, and finds the node and the stage at which they part."""

import bisect
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from fxlower import passes
from fxlower.diagnostics.reference import Call, Difference, Eager, difference
from fxlower.executors import Executor, NumpyExecutor
from fxlower.frontend import torch_private
from fxlower.frontend.interface import Result
from fxlower.frontend.layout import view_base
from fxlower.frontend.origins import origin_of
from fxlower.ir import DType, Graph, Origin
from fxlower.pipeline import Compiled
from fxlower.runtime import Boundary, Function


class VerificationError(RuntimeError):
    """A compiled graph gave another answer than eager."""

    def __init__(self, stage: str, origin: Origin, found: Difference) -> None:
        super().__init__(f"{origin} differs from eager {found}; the fault is in {stage}")
        self.stage, self.origin, self.error = stage, origin, found.error


def function_of(compiled: Compiled) -> Function:
    """The compiled graph as a function, which checks itself if the options say so."""
    function = compiled.function()
    return _Verified(compiled, function) if compiled.options.verify else function


class _Verified:
    def __init__(self, compiled: Compiled, function: Function) -> None:
        self._compiled, self._function = compiled, function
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
        got = {node: result for node, result in zip(self._returned, results, strict=True) if isinstance(node, Node)}
        # What shares memory with a mutated input is checked through that input.
        got = {node: result for node, result in got.items() if not self._is_overwritten(node)}
        got |= {node: args[at] for at, node in self._writers.items()}
        eager = Eager(self._compiled.lowered, call).env
        if any(difference(result, eager[node]) for node, result in got.items()):
            _Search(self._compiled, call, eager).blame(got)
        return results

    def _is_overwritten(self, node: Node) -> bool:
        while base := view_base(node):
            node = base
        return any(writer.args[0] is node for writer in self._writers.values())


class _Search:
    """Repeats a call with more and more of the compiler switched on, and with every node's value exposed."""

    def __init__(self, compiled: Compiled, call: Call, eager: Mapping[Node, Any]) -> None:
        self._compiled, self._call, self._eager = compiled, call, eager
        self._noisy = Eager(compiled.lowered, call, noisy=True).env
        types = {node: value.type for node, value in compiled.lowered.values.items()}
        self._nodes = [node for node, each in types.items() if each.ranked and each.dtype is not DType.OPAQUE]
        self._applied: list[passes.Rewrite] = []

    def blame(self, got: Mapping[Node, Any]) -> None:
        """Raises, unless rounding explains the difference."""
        if not (wrong := self._first_wrong(got)):
            return
        numpy, executor = NumpyExecutor(), self._compiled.executor
        if self._first_wrong(values := self._probe(numpy, fuel=0)):
            return self._report("the lowering", values)
        if self._first_wrong(self._probe(numpy)):
            applied = self._applied
            count = bisect.bisect(
                range(len(applied)), False, key=lambda n: bool(self._first_wrong(self._probe(numpy, n)))
            )
            return self._report(f"the rewrite {applied[count - 1].rule!r}", self._probe(numpy, count))
        stage = f"the {executor.name} executor"
        if self._first_wrong(values := self._probe(executor)):
            return self._report(stage, values)
        # Exposing every value kept the executor from fusing, and hid the fault: expose one at a time.
        earlier = [node for node in self._nodes if node < wrong[0]]
        first = bisect.bisect(
            earlier, False, key=lambda node: bool(self._first_wrong(self._probe(executor, only=node)))
        )
        for node in earlier[first : first + 1]:
            wrong = self._first_wrong(self._probe(executor, only=node)) or wrong
        raise VerificationError(stage, _origin(wrong[0]), wrong[1])

    def _first_wrong(self, values: Mapping[Node, Any]) -> tuple[Node, Difference] | None:
        found = ((node, difference(values[node], self._eager[node], self._noisy[node])) for node in sorted(values))
        return next(((node, each) for node, each in found if each), None)

    def _report(self, stage: str, values: Mapping[Node, Any]) -> None:
        wrong = self._first_wrong(values)
        assert wrong is not None
        if not self._follows_from_its_operands(wrong[0], values):
            raise VerificationError(stage, _origin(wrong[0]), wrong[1])

    def _follows_from_its_operands(self, node: Node, values: Mapping[Node, Any]) -> bool:
        """Whether eager, given our operands, agrees: then a rounding merely tipped a tie or a threshold."""

        def redo(each: Node) -> Any:
            if each.op != "call_function" or (each is not node and each in values):
                return values.get(each, self._eager[each])
            args: Any = map_arg(each.args, redo)
            assert callable(each.target)
            return each.target(*args, **map_arg(each.kwargs, redo))

        if torch_private.is_view(node.target) or torch_private.is_mutating(node.target):
            return False
        with self._call.again():
            return difference(values[node], redo(node)) is None

    def _probe(self, executor: Executor, fuel: float = float("inf"), only: Node | None = None) -> dict[Node, Any]:
        lowered, nodes = self._compiled.lowered, [only] if only else self._nodes
        graph = Graph(
            lowered.graph.inputs, lowered.graph.nodes, [lowered.values[n] for n in nodes], lowered.graph.sizes
        )
        rewrites: list[passes.Rewrite] = []
        driver = passes.Driver(listen=rewrites.append, fuel=fuel)
        for driver.rules in passes.PASSES.values():
            graph = driver.run(graph)
        driver.expands = lambda composite: not executor.supports(composite)
        graph = driver.run(graph)
        self._applied = [each for each in rewrites if not each.declined]
        results = [Result("tensor", at) for at in range(len(nodes))]
        interface = dataclasses.replace(lowered.interface, results=results, write_backs=[], borrowed=set())
        with self._call.again() as args:
            return dict(zip(nodes, Boundary(graph, interface, executor)(args), strict=True))


def _origin(node: Node) -> Origin:
    """One of several results is named by the op that gave them."""
    return origin_of(node.all_input_nodes[0] if node.target is operator.getitem else node)
