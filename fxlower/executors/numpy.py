"""The executor that defines every op: it evaluates the graph node by node."""

from collections.abc import Collection, Sequence
from typing import ClassVar

from fxlower.executors.protocol import Dump
from fxlower.ir import Array, Bindings, Graph, Node, Value
from fxlower.ops import Composite, HostOp, evaluate
from fxlower.passes.once import Pass
from fxlower.runtime.arrays import array_at
from fxlower.runtime.artifact import Code, Executable


class NumpyExecutor:
    name = "numpy"
    has_updates = True
    has_own_threads = False
    wants_constant_weights = True
    target = None

    def supports(self, node: Node) -> bool:
        return not isinstance(node.op, Composite | HostOp)

    def passes(self) -> Sequence[Pass]:
        return ()

    def compile(self, graph: Graph, dump: Dump | None, shared: Collection[int] | None = None) -> Code:
        return _Interpreted(graph)


class _Interpreted:
    is_plain_data: ClassVar[bool] = False

    def __init__(self, graph: Graph) -> None:
        self._graph, self._last_readers = graph, {value: node for node in graph.nodes for value in node.inputs}
        for value in graph.outputs:
            self._last_readers.pop(value, None)

    def load(self) -> Executable:
        return self

    def __call__(self, sizes: Bindings, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
        arrays: dict[Value, Array] = {
            value: array_at(address, *value.type.concrete(sizes))
            for value, address in zip(self._graph.inputs, inputs, strict=True)
        }
        for node in self._graph.nodes:
            results = evaluate(node, [arrays[value] for value in node.inputs], sizes)
            arrays.update(zip(node.outputs, results, strict=True))
            for value in node.inputs:
                if self._last_readers.get(value) is node:
                    arrays.pop(value, None)
        for value, address in zip(self._graph.outputs, outputs, strict=True):
            array_at(address, *value.type.concrete(sizes))[...] = arrays[value]
