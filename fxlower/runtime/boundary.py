"""A compiled graph as a function of the FX graph's own arguments and results."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxlower.executors import Dump, Executor
from fxlower.frontend.interface import Interface, Result, inputs_by_position
from fxlower.frontend.lowering import TORCH_DTYPES
from fxlower.ir import Graph, Node, Value, dims
from fxlower.runtime import bulk
from fxlower.runtime.binding import Binder
from fxlower.runtime.layouts import Window
from fxlower.runtime.plan import Plan


class Boundary:
    def __init__(
        self,
        graph: Graph,
        interface: Interface,
        executor: Executor,
        dump: Dump | None = None,
        starts_step: Callable[[Node], bool] | None = None,
        windows: Sequence[Window] = (),
    ) -> None:
        """The graph's last inputs are the `windows`."""
        inputs = inputs_by_position(graph, interface)
        dense = {value for at, value in inputs.items() if at in interface.weights and interface.arguments[at].is_dense}
        self._windows = windows
        self.plan = Plan(
            graph, executor, dump, interface.borrowed, _destinations(inputs, interface), starts_step, dense
        )
        self._bind = Binder(interface, graph.sizes)
        self._inputs = bulk.picker(list(inputs))
        entering = list(enumerate(self._inputs(interface.arguments)))
        self._permuted = [(slot, each.memory_order) for slot, each in entering if each.memory_order]
        self._numbers = [
            (slot, TORCH_DTYPES[each.type.dtype]) for slot, each in entering if each.type and each.is_number
        ]
        self._write_backs = interface.write_backs
        self._tensors = bulk.picker([each.payload for each in interface.results if each.kind == "tensor"])
        self._others = [(at, _reader(each)) for at, each in enumerate(interface.results) if each.kind != "tensor"]

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        """Call it with gradients off."""
        sizes = self._bind(args)
        inputs = self._inputs(args)
        inputs += [window.open(args, sizes) for window in self._windows]
        for slot, order in self._permuted:
            inputs[slot] = inputs[slot].permute(order)
        for slot, dtype in self._numbers:
            inputs[slot] = torch.tensor(inputs[slot], dtype=dtype, device="cpu")
        outputs = self.plan(inputs, sizes)
        for each in self._write_backs:
            if outputs[each.output] is not args[each.argument]:
                each.mutate(args[each.argument], outputs[each.output])
            else:
                torch.autograd.graph.increment_version(args[each.argument])
        results = self._tensors(outputs)
        for at, read in self._others:
            results.insert(at, read(outputs, sizes))
        return results


def _reader(result: Result) -> Callable[[list[Any], dict[str, int]], Any]:
    payload = result.payload
    match result.kind:
        case "number":
            return lambda outputs, sizes: outputs[payload].item()
        case "size":
            evaluate = dims.evaluator((payload,))
            return lambda outputs, sizes: evaluate(sizes)[0]
        case _:
            return lambda outputs, sizes: payload


def _destinations(inputs: dict[int, Value], interface: Interface) -> dict[int, Value]:
    """The input that each written-back output replaces, where the two have one layout."""
    return {
        each.output: inputs[each.argument]
        for each in interface.write_backs
        if each.mutate is torch.Tensor.copy_ and interface.arguments[each.argument].memory_order is None
    }
