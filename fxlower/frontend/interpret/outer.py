"""Interprets the outermost graph: brings its arguments in, and its results and mutations out."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxlower.frontend.interpret.complex_edges import pack
from fxlower.frontend.interpret.interpreter import GraphContext, Interpreter
from fxlower.frontend.interpret.layout import WRITE_BACKS
from fxlower.frontend.interpret.lowered import Lowered
from fxlower.frontend.interpret.origins import origin_of
from fxlower.frontend.lowering import Scalar
from fxlower.frontend.rules.calls import emit_call
from fxlower.frontend.rules.declarations import Declarations
from fxlower.frontend.rules.fakes import is_symbolic
from fxlower.frontend.torch_private import pytree
from fxlower.ir import DType, Value
from fxlower.ir.interface import Argument, Interface
from fxlower.ops import Complex, Tensor
from fxlower.runtime.artifact import Result, WriteBack

aten = torch.ops.aten


class OuterInterpreter(Interpreter):
    """Adds to the interpreter what only the outermost graph has: a caller."""

    def __init__(
        self, module: GraphModule, ctx: GraphContext, declarations: Declarations, interface: Interface
    ) -> None:
        super().__init__(module, ctx, declarations)
        self._interface = interface
        self.layout.knows_input_strides = interface.is_captured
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
            return self._declare(x, example) if x.dtype is DType.OPAQUE else x
        base = Tensor(
            builder, builder.input(argument.type.with_shape(argument.type.shape[a] for a in order), argument.name)
        )
        back = [order.index(axis) for axis in range(len(order))]
        (self.layout.real[node],) = emit_call(
            self.ctx, "permute", lambda dense: [dense.permute(back)], [base], {}, [argument.type], None, is_view=True
        )
        return base.transpose(back)

    def _lower(self, node: Node) -> Any:
        if node.op == "placeholder" and not self._interface.is_captured:
            # The types that were given replace the inputs' own.
            self.lowered[node] = next(self.args_iter)
            return self.lowered[node]
        return super()._lower(node)

    def _call(self, node: Node) -> Any:
        if node.target not in WRITE_BACKS or node.args[0] not in self._positions:
            return super()._call(node)
        destination, source = node.all_input_nodes[0], node.all_input_nodes[-1]
        is_copy = node.target is aten.copy_.default
        old, written = self.lowered[destination], self.lowered[source] if is_copy else self.layout.of(source)
        is_opaque = is_copy and any(isinstance(x, Tensor) and x.dtype is DType.OPAQUE for x in (written, old))
        if is_copy and not is_opaque:
            written = self.ctx.call(aten.copy.default, old, written)
        output = self._output(pack(self.ctx, written), borrowed=not is_copy)
        self._interface.write_backs.append(WriteBack(self._positions[destination], output, shares_memory=not is_copy))
        self.layout.real[node] = self.layout.real[destination]
        return old if is_opaque else written

    def _leave(self, returned: Any, sharers: collections.Counter[Node]) -> Result:
        lowered = self.lowered[returned] if isinstance(returned, Node) else returned
        if isinstance(lowered, Scalar):
            return Result("number", self._output(lowered))
        if not isinstance(lowered, Tensor | Complex):
            return Result("size" if is_symbolic(lowered) else "constant", lowered)
        if not self._interface.is_captured:
            lowered = pack(self.ctx, lowered)
            lowered.type.require_ranked()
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
