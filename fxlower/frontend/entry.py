"""Lowers a whole graph: declares its inputs, interprets it, and describes its results."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxlower.frontend import torch_private
from fxlower.frontend.calls import emit_call
from fxlower.frontend.declarations import Declarations, example_of
from fxlower.frontend.fakes import Fakes, is_symbolic
from fxlower.frontend.interface import Argument, Interface, Lowered, Result, WriteBack
from fxlower.frontend.interpreter import GraphContext, Interpreter
from fxlower.frontend.lowering import Scalar
from fxlower.frontend.origins import input_name, origin_of
from fxlower.frontend.sources import Source
from fxlower.frontend.torch_private import pytree
from fxlower.ir import OPAQUE, Builder, DType, Sizes, TensorType, Value, dims, parse_type
from fxlower.ops import Tensor

aten = torch.ops.aten

_MUTATIONS: dict[Any, Any] = {aten.copy_.default: torch.Tensor.copy_, aten.set_.source_Tensor: torch.Tensor.set_}


def lower_captured(module: GraphModule, examples: Sequence[Any], weights: frozenset[int]) -> Lowered:
    """A graph from AOTAutograd. Dynamo guards its inputs, and its results must look just like eager's."""
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("val", example) for node, example in zip(placeholders, examples, strict=True)]
    builder = Builder()
    declarations = Declarations(builder.sizes, reads_devices=True)
    fakes = Fakes(builder.sizes, torch_private.fake_mode_of(examples))
    sizes = [n for each in examples for n in (each.shape if _is_plain(each) else [each]) if isinstance(n, torch.SymInt)]
    # Symbols first, so that a size such as 2*s is not taken for a symbol of its own.
    for size in sorted(sizes, key=lambda size: not torch_private.expression(size).is_Symbol):
        if dims.is_symbol(dim := declarations.guarded_input(size)):
            fakes.share(dim, size)
    arguments = [
        _guarded_argument(input_name(node), each, declarations)
        for node, each in zip(placeholders, examples, strict=True)
    ]
    interface = Interface(arguments, is_guarded=True, weights=weights)
    return _GraphInterpreter(module, GraphContext(builder, fakes), declarations, interface).lower(examples)


def _is_plain(example: object) -> bool:
    return isinstance(example, torch.Tensor) and not example.is_nested


def _guarded_argument(name: str, example: Any, declarations: Declarations) -> Argument:
    if isinstance(example, torch.SymInt) or type(example) is int:
        return Argument(name, dim=declarations.guarded_input(example))
    if isinstance(example, torch.SymFloat | torch.SymBool):
        dtype = DType.F64 if isinstance(example, torch.SymFloat) else DType.BOOL
        return Argument(name, TensorType(dtype, ()), is_number=True)
    if isinstance(example, float | bool | str | None):
        return Argument(name, constant=example)
    if not isinstance(example, torch.Tensor) or declarations.why_opaque(example):
        return Argument(name, OPAQUE)
    order = declarations.memory_order(example)
    is_permuted = order is not None and list(order) != sorted(order)
    declared = declarations.type_of(example, lambda axis: declarations.guarded_input(example.shape[axis]))
    return Argument(
        name, declared, memory_order=order if is_permuted else None, is_gradient=name.startswith("tangents")
    )


def lower_typed(source: Source, input_types: Sequence[str]) -> Lowered:
    """A graph from anywhere. Each call's inputs are checked, and its results are dense."""
    builder = Builder()
    declarations = Declarations(builder.sizes, reads_devices=False)
    ctx = GraphContext(builder, Fakes(builder.sizes, torch_private.new_fake_mode()))
    placeholders = source.module.graph.find_nodes(op="placeholder")
    inputs = placeholders[: len(placeholders) - len(source.weights)]
    tensors = [node for node in inputs if isinstance(example_of(node), torch.Tensor) or "val" not in node.meta]
    if input_types and len(input_types) != len(tensors):
        raise ValueError(f"the graph takes {len(tensors)} tensor(s), but {len(input_types)} type(s) were given")
    given = {node: parse_type(text, builder.sizes) for node, text in zip(tensors, input_types, strict=False)}
    examples = [*map(example_of, inputs), *source.weights]
    for node, declared in given.items():
        if isinstance(example := example_of(node), torch.Tensor) and declared.ranked and declared.rank == example.dim():
            declarations.type_of(example, declared.shape.__getitem__)
    arguments = [
        Argument(node.name, given[node]) if node in given else _declared_argument(node, example, source, declarations)
        for node, example in zip(placeholders, examples, strict=True)
    ]
    for argument, example in zip(arguments, examples, strict=True):
        _require_traced_ranges(builder.sizes, argument, example)
    weights = frozenset(range(len(inputs), len(placeholders)))
    interface = Interface(arguments, is_guarded=False, held=source.weights, weights=weights)
    return _GraphInterpreter(source.module, ctx, declarations, interface).lower(examples)


def _require_traced_ranges(sizes: Sizes, argument: Argument, example: Any) -> None:
    """A trace holds only for the sizes that it allowed. torch gives a lower bound of 2 where it knows none."""
    traced = example.shape if _is_plain(example) else ()
    for axis, (dim, size) in enumerate(zip(argument.type.shape if argument.type else (), traced, strict=False)):
        if isinstance(size, torch.SymInt):
            low, high = torch_private.guarded_range(size)
            message = f"axis {axis} of input {argument.name!r} is out of the traced range"
            if low > 2 and torch_private.expression(size).is_Symbol:
                sizes.require(dim, ">=", int(low), message)
            if math.isfinite(high):
                sizes.require(int(high), ">=", dim, message)


def _declared_argument(node: Node, example: Any, source: Source, declarations: Declarations) -> Argument:
    def named(size: Any) -> Any:
        expression = torch_private.expression(size)
        for each in expression.free_symbols:
            declarations.name(each, declarations.sizes.declare(source.size_names.get(each.name, each.name)))
        known = declarations.dim(size)
        return declarations.sizes.fresh(from_input=True) if known is None else known

    if isinstance(example, torch.Tensor):
        return Argument(node.name, declarations.type_of(example, lambda axis: named(example.shape[axis])))
    if isinstance(example, torch.SymInt) or type(example) is int:
        return Argument(node.name, dim=declarations.dim_or(example, lambda: named(example)))
    if example is None and "val" not in node.meta:
        raise ValueError(f"input {node.name!r} declares no type: give one, such as 'f32[batch,384]'")
    return Argument(node.name, constant=example)


class _GraphInterpreter(Interpreter):
    """Adds to the interpreter what only the outermost graph has: a caller."""

    def __init__(
        self, module: GraphModule, ctx: GraphContext, declarations: Declarations, interface: Interface
    ) -> None:
        super().__init__(module, ctx, declarations)
        self._interface = interface
        self._positions = {node: at for at, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._outputs: list[Value] = []

    def lower(self, examples: Sequence[Any]) -> Lowered:
        arguments = zip(self._positions, self._interface.arguments, examples, strict=True)
        self.run(*(self._enter(*each) for each in arguments), enable_io_processing=False)
        returned = pytree.tree_leaves(self.graph.output_node().args[0])
        sharers = collections.Counter(self.layout.root(each) for each in returned if isinstance(each, Node))
        self._interface.results = [self._leave(each, sharers) for each in returned]
        values = {node: each.value for node, each in self.lowered.items() if type(each) is Tensor}
        assert isinstance(self.module, GraphModule)
        return Lowered(self.ctx.builder.finish(self._outputs), self._interface, self.module, values)

    def _enter(self, node: Node, argument: Argument, example: Any) -> Any:
        if argument.type is None:
            return argument.constant if argument.dim is None else argument.dim
        builder, order = self.ctx.builder, argument.memory_order
        if order is None:
            x = (Scalar if argument.is_number else Tensor)(builder, builder.input(argument.type, argument.name))
            self.ctx.fakes.remember(x, example)
            self.layout.real[node] = x
            return x
        base = Tensor(
            builder, builder.input(argument.type.with_shape(argument.type.shape[a] for a in order), argument.name)
        )
        back = [order.index(axis) for axis in range(len(order))]
        (self.layout.real[node],) = emit_call(
            self.ctx, "permute", lambda dense: [dense.permute(back)], [base], {}, [argument.type], reason=None
        )
        return base.transpose(back)

    def _lower(self, node: Node) -> Any:
        if node.op == "placeholder" and not self._interface.is_guarded:
            # The types that were given replace the inputs' own.
            self.lowered[node] = next(self.args_iter)
            return self.lowered[node]
        return super()._lower(node)

    def _call(self, node: Node) -> Any:
        if node.target not in _MUTATIONS or node.args[0] not in self._positions:
            return super()._call(node)
        destination, source = node.all_input_nodes[0], node.all_input_nodes[-1]
        is_copy = node.target is aten.copy_.default
        written = self.lowered[source] if is_copy else self.layout.of(source)
        output = self._output(written, borrowed=not is_copy)
        self._interface.write_backs.append(WriteBack(self._positions[destination], output, _MUTATIONS[node.target]))
        self.layout.real[node] = self.layout.real[destination]
        if not is_copy or written.dtype is DType.OPAQUE or self.lowered[destination].dtype is DType.OPAQUE:
            return written if not is_copy else self.lowered[destination]
        return written.cast(self.lowered[destination].dtype).broadcast(self.lowered[destination].shape)

    def _leave(self, returned: Any, sharers: collections.Counter[Node]) -> Result:
        lowered = self.lowered[returned] if isinstance(returned, Node) else returned
        if isinstance(lowered, Scalar):
            return Result("number", self._output(lowered))
        if not isinstance(lowered, Tensor):
            return Result("size" if is_symbolic(lowered) else "constant", lowered)
        if not self._interface.is_guarded:
            lowered.type.ranked_shape  # noqa: B018  (an unranked result has no shape to return)
            return Result("tensor", self._output(lowered))
        self.ctx.builder.origin = origin_of(returned)
        root = self.layout.root(returned)
        is_alone = sharers[root] == 1 and root not in self.layout.real and self.layout.fills_its_memory(returned)
        real = self.layout.detached(returned) if is_alone else self.layout.of(returned)
        return Result("tensor", self._output(real, borrowed=True))

    def _output(self, x: Tensor, *, borrowed: bool = False) -> int:
        if borrowed:
            self._interface.borrowed.add(len(self._outputs))
        self._outputs.append(x.value)
        return len(self._outputs) - 1
