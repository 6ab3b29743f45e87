"""Reads inputs that are not dense where they lie, with a function for each kind of layout that calls have."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fxlower import ops
from fxlower.ir import Builder, DType, Graph, Value
from fxlower.ir.interface import Caller, Interface
from fxlower.runtime import bulk
from fxlower.runtime.artifact import SpannedInput
from fxlower.runtime.function import Function

Layouts = tuple[tuple[int, tuple[int | None, ...]], ...]
"""The position and the strides of each argument that is not dense. A stride that is None is read in each call."""

_LONGEST_FIXED_STRIDE = 4
"""Kernels gain from knowing a short stride. Longer ones vary with the sizes."""
_MOST_LAYOUTS = 8
_MOST_COPIED_BYTES = 1 << 16
"""A program copies an input this small, since that is quicker than compiling again for its layout."""


def reading_strides(graph: Graph, interface: Interface, layouts: Layouts) -> tuple[Graph, list[SpannedInput]]:
    """Executors read each argument from the memory that it spans. PyTorch still gets the argument itself."""
    if not layouts:
        return graph, []
    builder, spanned = Builder(graph.sizes), []
    inputs = dict(zip(interface.input_positions, graph.inputs, strict=True))
    new, views = builder.share_inputs(graph), dict[Value, Value]()
    for at, known in layouts:
        value, length = inputs[at], f"{at}.length"
        names = {axis: f"{at}.stride{axis}" for axis, stride in enumerate(known) if stride is None}
        strides = tuple(graph.sizes.declare(names[axis]) if n is None else n for axis, n in enumerate(known))
        memory = builder.input(value.type.with_shape([graph.sizes.declare(length)]), value.name)
        views[value] = builder.add(ops.AsStrided(value.type.shape, strides), memory).output
        spanned.append(SpannedInput(at, length, tuple(names.items())))

    def operand(value: Value, *, is_read: bool) -> Value:
        return views[value] if is_read and value in views else new[value]

    for node in graph.nodes:
        is_read = node.op.is_pure or isinstance(node.op, ops.Materialize)
        copy = builder.copy(node, [operand(each, is_read=is_read) for each in node.inputs])
        new.update(zip(node.outputs, copy.outputs, strict=True))
    outputs = (operand(each, is_read=at not in interface.borrowed) for at, each in enumerate(graph.outputs))
    return builder.finish(outputs), spanned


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
