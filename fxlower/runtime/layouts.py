"""Reads inputs that are not dense where they lie, with a function for each kind of layout that calls have."""

import dataclasses
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from fxlower import ops
from fxlower.frontend.interface import Caller, Function, Interface, inputs_by_position
from fxlower.frontend.strides import extent
from fxlower.ir import Builder, DType, Graph, Node, Value
from fxlower.runtime import bulk
from fxlower.runtime.vetting import require_memory

Layouts = tuple[tuple[int, tuple[int | None, ...]], ...]
"""The position and the strides of each argument that is not dense. A stride that is None is read in each call."""

_LONGEST_FIXED_STRIDE = 4
"""Kernels gain from knowing a short stride. Longer ones vary with the sizes."""
_MOST_LAYOUTS = 8
_MOST_COPIED_BYTES = 1 << 16
"""A program copies an input this small, since that is quicker than compiling again for its layout."""


class Window(NamedTuple):
    """All the memory that an argument spans, as one more input of the graph."""

    position: int
    length: str
    strides: dict[int, str]
    """The symbols that it binds."""

    def open(self, args: Sequence[Any], sizes: dict[str, int]) -> torch.Tensor:
        x: torch.Tensor = require_memory(args[self.position])
        sizes[self.length] = extent(x.shape, x.stride())
        sizes.update({name: x.stride(axis) for axis, name in self.strides.items()})
        return x.as_strided((sizes[self.length],), (1,))


def with_windows(graph: Graph, interface: Interface, layouts: Layouts) -> tuple[Graph, list[Window]]:
    """Executors read each argument through its window. PyTorch still gets the argument itself."""
    builder, inputs, windows = Builder(graph.sizes), inputs_by_position(graph, interface), []
    views: dict[Value, Value] = {}
    for at, known in layouts:
        value = inputs[at]
        window = Window(at, f"{at}.length", {axis: f"{at}.stride{axis}" for axis, n in enumerate(known) if n is None})
        strides = tuple(graph.sizes.declare(window.strides[axis]) if n is None else n for axis, n in enumerate(known))
        memory = builder.input(value.type.with_shape([graph.sizes.declare(window.length)]), value.name)
        views[value] = builder.add(ops.AsStrided(value.type.shape, strides), memory).output
        windows.append(window)

    def reading_views(node: Node) -> Node:
        if views.keys().isdisjoint(node.inputs) or not (node.op.is_pure or isinstance(node.op, ops.Materialize)):
            return node
        return dataclasses.replace(node, inputs=tuple(views.get(value, value) for value in node.inputs))

    nodes = [*builder.nodes, *map(reading_views, graph.nodes)]
    return Graph(graph.inputs + builder.inputs, nodes, graph.outputs, graph.sizes), windows


def by_layout(interface: Interface, ignored: Collection[int], compile: Callable[[Layouts], Function]) -> Function:
    positions = [
        at
        for at, each in enumerate(interface.arguments)
        if each.type and each.type.ranked and each.type.rank and each.type.dtype is not DType.OPAQUE
        if not (each.is_dense or at in ignored)
    ]
    if not positions:
        return compile(())
    pick, functions, lock = bulk.picker(positions), dict[Layouts, Function](), threading.Lock()
    copied_bytes = _MOST_COPIED_BYTES if interface.caller is Caller.USER else 0

    def layouts_of(args: Sequence[Any]) -> Layouts:
        if all(map(torch.Tensor.is_contiguous, pick(args))):
            return ()
        strided = (at for at in positions if not args[at].is_contiguous() and args[at].nbytes > copied_bytes)
        return tuple(
            (at, tuple(n if n <= _LONGEST_FIXED_STRIDE else None for n in args[at].stride())) for at in strided
        )

    def function_for(layouts: Layouts) -> Function:
        with lock:
            if layouts not in functions and len(functions) >= _MOST_LAYOUTS:
                layouts = ()
            if layouts not in functions:
                functions[layouts] = compile(layouts)
            return functions[layouts]

    def run(args: Sequence[Any]) -> list[Any]:
        layouts = layouts_of(args)
        return (functions.get(layouts) or function_for(layouts))(args)

    if interface.caller is Caller.USER:
        function_for(())
    return run
