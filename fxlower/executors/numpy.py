"""The executor that defines every op: it evaluates the graph node by node."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from fxlower.executors.protocol import Dump, Executable
from fxlower.ir import Array, Bindings, Concrete, Graph, Node, Value
from fxlower.ops import Composite, evaluate


def array_at(address: int, type: Concrete) -> Array:
    """A view of dense memory that someone else keeps alive."""
    size = math.prod(type.shape) * type.dtype.itemsize
    if not size:
        return np.empty(type.shape, type.dtype)
    return np.ndarray(type.shape, type.dtype, memoryview((ctypes.c_char * size).from_address(address)))


class NumpyExecutor:
    name = "numpy"
    updates_in_place = False
    has_own_threads = False

    def supports(self, node: Node) -> bool:
        return not isinstance(node.op, Composite)

    def compile(self, graph: Graph, dump: Dump | None) -> Executable:
        last_readers = {value: node for node in graph.nodes for value in node.inputs}
        for value in graph.outputs:
            last_readers.pop(value, None)

        def run(sizes: Bindings, inputs: Sequence[int], outputs: Sequence[int], threads: int) -> None:
            arrays: dict[Value, Array] = {
                value: array_at(address, value.type.concrete(sizes))
                for value, address in zip(graph.inputs, inputs, strict=True)
            }
            for node in graph.nodes:
                results = evaluate(node, [arrays[value] for value in node.inputs], sizes)
                arrays.update(zip(node.outputs, results, strict=True))
                for value in node.inputs:
                    if last_readers.get(value) is node:
                        arrays.pop(value, None)
            for value, address in zip(graph.outputs, outputs, strict=True):
                array_at(address, value.type.concrete(sizes))[...] = arrays[value]

        return run
