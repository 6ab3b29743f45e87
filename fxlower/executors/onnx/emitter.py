"""Builds one ONNX graph from core nodes. What each op becomes is in `rules`."""

import copy
import itertools
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import singledispatch
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from onnxscript import TapeBuilder

from fxlower.ir import Array, Builder, CompilerBug, Dim, DType, Graph, Node, Op, Shape, Sizes, TensorType, Value, dims
from fxlower.ops import Check, Tensor

OPSET = 23
"""The one opset at which ONNX Runtime has a kernel for Attention; later ones expand it, at a third of the speed."""
LATER_OPS = {"BitCast": 26, "CumProd": 26}
IR_VERSION, _OLDER_IR_VERSION = 11, 10
LARGEST_SMALL_CONSTANT = 1024
"""The size of the largest constant that counts as small, in bytes."""


def onnx_dtype(dtype: DType) -> ir.DataType:
    return ir.DataType.from_numpy(dtype.numpy)


@singledispatch
def translate(op: Op, e: "Emitter", node: Node) -> ir.Value | None:
    """Emit a node, and return its result. None if it has none, or if the rule has bound its results itself."""
    raise CompilerBug(f"{op.name} has no ONNX form")


class Emitter:
    """One scope of an ONNX model: the main graph, or the body of an If or a Loop. `e[value]` is a core value's."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self.types: dict[ir.Value, TensorType] = {}
        self._numbers = itertools.count()
        self._initializers: dict[Hashable, ir.Value] = {}
        self._readers: Counter[Value] = Counter()
        self._values: dict[Value, ir.Value] = {}
        self._shared: ChainMap[Hashable, ir.Value] = ChainMap()
        self._open()

    def _open(self) -> None:
        self._tape = TapeBuilder()
        self.checks: list[tuple[Check, ir.Value]] = []
        """Each check of this scope, and the number of its elements that are false, as i32[1]."""
        self.effects: list[ir.Value] = []
        """Results that nothing reads, of nodes that must run all the same."""

    def nested(self) -> Self:
        """The scope of a subgraph: it sees all that was emitted here, and adds nothing to it."""
        inner = copy.copy(self)
        inner._shared = self._shared.new_child()
        inner._open()
        return inner

    def __getitem__(self, value: Value) -> ir.Value:
        return self._values[value]

    def __setitem__(self, value: Value, emitted: ir.Value) -> None:
        self._values[value] = emitted if emitted.shape is not None else self.typed(emitted, value.type)

    # Translating core nodes

    def graph(self, graph: Graph, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        """Emit a whole graph on the given inputs, and return its outputs."""
        outer, self.sizes = self.sizes, graph.sizes
        self._readers.update(itertools.chain(graph.outputs, *(node.inputs for node in graph.nodes)))
        for value, emitted in zip(graph.inputs, inputs, strict=True):
            self[value] = emitted
        for node in graph.nodes:
            self.node(node)
        self.sizes = outer
        return [self[value] for value in graph.outputs]

    def node(self, node: Node) -> None:
        if node.op.is_pure and node.outputs and 0 in node.output.type.shape:
            self[node.output] = self.full(node.output.type, 0)
        elif (result := translate(node.op, self, node)) is not None:
            self[node.output] = result

    def inline(self, function: Callable[..., Tensor], *operands: Value) -> ir.Value:
        """Emit what `function` builds from core ops, for an op that ONNX lacks or defines otherwise."""
        builder = Builder(self.sizes)
        result = function(*(Tensor(builder, operand) for operand in operands))
        for node in builder.nodes:
            self.node(node)
        return self[result.value]

    def sole_use(self, value: Value, op_type: type[Op]) -> Node | None:
        """The node behind `value`, if it is of this type and has no other reader, so that a rule may absorb it."""
        node = value.node
        return node if node and isinstance(node.op, op_type) and self._readers[value] == 1 else None

    # Making ONNX nodes

    def name(self, hint: str) -> str:
        """ONNX wants names to be unique across nested scopes."""
        return f"{hint}:{next(self._numbers)}"

    def typed(self, value: ir.Value, type: TensorType) -> ir.Value:
        """ONNX Runtime reuses the buffers of values whose shapes are spelled alike, and cannot infer symbolic ones."""
        value.dtype = onnx_dtype(type.dtype)
        value.shape = ir.Shape([dim if isinstance(dim, int) else dims.show(dim) for dim in type.shape])
        self.types[value] = type
        return value

    def placeholder(self, type: TensorType, name: str = "") -> ir.Value:
        return self.typed(ir.Value(name=name or self.name("input")), type)

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.op_with_results(1, op_type, *inputs, **attributes)[0]

    def op_with_results(self, count: int, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> list[ir.Value]:
        names = [self.name(op_type) for _ in range(count)]
        attributes.setdefault("_name", names[0])
        while inputs and inputs[-1] is None:  # ONNX Runtime's fusions take an omitted last input for a present one.
            inputs = inputs[:-1]
        results = self._tape.op(op_type, *inputs, _outputs=names, **attributes)
        return [results] if isinstance(results, ir.Value) else list(results)

    def shared(self, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        """Emit `make()` once for each key, among this scope and those around it."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def constant(self, array: Array) -> ir.Value:
        # Large arrays are told apart by their memory, so that a tied weight is stored once.
        content = array.tobytes() if array.nbytes <= LARGEST_SMALL_CONSTANT else (array.ctypes.data, array.strides)
        key = array.dtype, array.shape, content
        if key not in self._initializers:
            value = self.placeholder(TensorType(DType.of(array), array.shape), self.name("constant"))
            value.const_value = ir.Tensor(array, name=value.name)
            self._initializers[key] = value
        return self._initializers[key]

    def scalar(self, number: float, dtype: DType) -> ir.Value:
        return self.constant(np.array(number, dtype.numpy))

    def cast(self, value: ir.Value, dtype: DType) -> ir.Value:
        return self.op("Cast", value, to=onnx_dtype(dtype))

    def widened(self, value: Value) -> ir.Value:
        """ONNX Runtime has next to no arithmetic on 16-bit floats."""
        return self.cast(self[value], DType.F32) if value.type.dtype.is_half else self[value]

    def full(self, type: TensorType, number: float) -> ir.Value:
        return self.op("ConstantOfShape", self.shape(type.shape), value=ir.Tensor(np.array([number], type.dtype.numpy)))

    def reshape(self, value: ir.Value, shape: Shape) -> ir.Value:
        known = [dim for dim in shape if isinstance(dim, int)]
        if len(known) == len(shape) - 1 and all(known):
            shape = tuple(dim if isinstance(dim, int) else -1 for dim in shape)
        return self.op("Reshape", unreshaped(value), self.shape(shape), allowzero=1)

    # Sizes

    def bind(self, symbol: str, value: ir.Value) -> None:
        """Give a size symbol its value, an i64[1]."""
        self._shared["dim", symbol] = value

    def is_bound(self, symbol: str) -> bool:
        return ("dim", symbol) in self._shared

    def shape(self, shape: Iterable[Dim]) -> ir.Value:
        """Sizes, axes or any other integers as an i64 vector."""
        shape = tuple(map(dims.normal, shape))
        if all(isinstance(dim, int) for dim in shape):
            return self.constant(np.array(shape, np.int64))
        if len(shape) == 1:
            return dims.fold(shape[0], self._dim_leaf, self._dim_step)
        return self.shared(shape, lambda: self.op("Concat", *(self.shape([dim]) for dim in shape), axis=0))

    def dim(self, dim: Dim) -> ir.Value:
        """A size as a rank-0 i64."""
        if isinstance(dim := dims.normal(dim), int):
            return self.scalar(dim, DType.I64)
        return self.shared(dim, lambda: self.reshape(self.shape([dim]), ()))

    def _dim_leaf(self, leaf: int | str) -> ir.Value:
        return self.shape([leaf]) if isinstance(leaf, int) else self._shared["dim", leaf]

    def _dim_step(self, kind: str, left: ir.Value, right: ir.Value) -> ir.Value:
        def make() -> ir.Value:
            if kind == "floordiv":  # Div truncates, while Mod follows the divisor's sign.
                return self.op("Div", self.op("Sub", left, self.op("Mod", left, right)), right)
            return self.op(kind.capitalize(), left, right)

        return self.shared((kind, left, right), make)

    def unless_empty(
        self,
        sizes: Iterable[Dim],
        type: TensorType,
        usual: Callable[["Emitter"], ir.Value],
        empty: Callable[["Emitter"], ir.Value] | None = None,
    ) -> ir.Value:
        """Keep a kernel from empty tensors, on which many raise: if one of `sizes` is 0, give `empty`, or zeros."""
        empty = empty or (lambda e: e.full(type, 0))
        count = dims.product({size for size in sizes if not self.sizes.is_at_least(size, 1)})
        if isinstance(count, int):
            return usual(self) if count else empty(self)
        branches = {}
        for attribute, branch in (("then_branch", usual), ("else_branch", empty)):
            inner = self.nested()
            branches[attribute] = inner.finish([], inner.outputs([branch(inner)], [type]))
        return self.op("If", self.cast(self.shape([count]), DType.BOOL), **branches)

    # Finishing

    def outputs(self, values: Iterable[ir.Value], types: Iterable[TensorType]) -> list[ir.Value]:
        """An output must be computed in its own scope, and have a name to itself."""
        available = {value for node in self._tape.nodes for value in node.outputs}
        outputs = []
        for value, type in zip(values, types, strict=True):
            outputs.append(self.typed(value if value in available else self.op("Identity", value), type))
            available.discard(value)
        return outputs

    def finish(self, inputs: list[ir.Value], outputs: list[ir.Value]) -> ir.Graph:
        """This scope as a graph, without the nodes that rules have absorbed."""
        needed, live = {*outputs, *self.effects}, []
        for node in reversed(self._tape.nodes):
            if any(value in needed or value.uses() for value in node.outputs):
                live.append(node)
            else:
                for index in range(len(node.inputs)):
                    node.replace_input_with(index, None)
        return ir.Graph(inputs, outputs, nodes=live[::-1], name=self.name("graph"))

    def model(self, graph: ir.Graph, opset: int = OPSET) -> ir.Model:
        for value in self._initializers.values():
            if value.uses():
                graph.register_initializer(value)
        graph.opset_imports[""] = max([opset, *(LATER_OPS.get(node.op_type, opset) for node in graph.all_nodes())])
        return ir.Model(graph, ir_version=IR_VERSION if opset >= OPSET else _OLDER_IR_VERSION, producer_name="fxlower")


def unreshaped(value: ir.Value) -> ir.Value:
    source = value.producer()
    return (source.inputs[0] if source and source.op_type == "Reshape" else None) or value
