"""A whole core graph as an ONNX file that runs without fxlower.

What the runtime does around an executor happens inside the model here: reading sizes, control flow, and failing.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fxlower.executors.onnx import support
from fxlower.executors.onnx.emitter import OPSET, Emitter, translate
from fxlower.ir import Builder, Dim, DType, Graph, Node, SizeCheck, TensorType, dims
from fxlower.ops import Cond, Item, Loop, Nonzero, scalar

OPSETS = range(20, 27)
LARGEST_SINGLE_FILE = 2**30
"""Bytes of weights. Protobuf ends at 2 GiB, and loading one file takes twice its size."""

_TRUTH = TensorType(DType.BOOL, ())


def unexportable(graph: Graph) -> Iterator[Node]:
    return (node for node in graph.walk() if not support.supports(node))


def save(model: ir.Model, path: Path) -> None:
    """Write `path`, and `path`.data if the weights are large. On an error, what was there before stays."""
    weights = (value.const_value for value in model.graph.initializers.values())
    is_large = sum(weight.nbytes for weight in weights if weight is not None) > LARGEST_SINGLE_FILE
    data = path.with_name(f"{path.name}.data")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        ir.save(model, Path(folder, path.name), format="protobuf", external_data=data.name if is_large else None)
        for written in (data, path) if is_large else (path,):
            os.replace(Path(folder, written.name), written)


def model_of(graph: Graph, output_names: Sequence[str], opset: int | None) -> ir.Model:
    """The graph as an ONNX model. Its opset is later than the one asked for if an op needs that."""
    e = Emitter()
    inputs = [e.placeholder(value.type, value.name) for value in graph.inputs]
    _read_sizes(e, {emitted: value.type for value, emitted in zip(graph.inputs, inputs, strict=True)})
    outputs = e.outputs(_body(e, graph, inputs), [value.type for value in graph.outputs])
    taken = {value.name for value in inputs}
    for value, name in zip(outputs, output_names, strict=True):
        while name in taken:
            name += "_out"
        value.name = name
        taken.add(name)
    return e.model(e.finish(inputs, outputs), opset or OPSET)


def _read_sizes(e: Emitter, tensors: Mapping[ir.Value, TensorType]) -> None:
    """Bind each new symbol from a size that is the symbol itself or, failing that, such as 2*n + 1."""
    places = ((dim, (value, axis)) for value, type in tensors.items() for axis, dim in enumerate(type.shape))
    for symbol, ((value, axis), offset, scale) in dims.solve_for_symbols(places).items():
        if not e.is_bound(symbol):
            size = e.op("Shape", value, start=axis, end=axis + 1)
            if (offset, scale) != (0, 1):
                size = e.op("Div", e.op("Sub", size, e.shape([offset])), e.shape([scale]))
            e.bind(symbol, size)


def _body(e: Emitter, graph: Graph, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """The graph's outputs. ONNX has no assertion, so a failed check reads out of range, in a node named for it."""
    outputs = e.graph(graph, inputs)
    for check in graph.sizes.checks:
        _check_size(e, check)
    for failed, count in e.checks:
        e.effects.append(e.op("Gather", e.constant(np.zeros(1, np.int32)), count, _name=e.name(failed.message)))
    e.checks.clear()
    return outputs


def _check_size(e: Emitter, check: SizeCheck) -> None:
    builder = Builder()  # It knows no facts, so that it cannot take this one for granted.
    gap: Dim = check.left - check.right
    value = scalar(builder, gap, DType.I64)
    holds = value >= 0 if check.relation == ">=" else value.eq(0) if check.relation == "==" else value.ne(0)
    holds.check(check.error, f"{check.message} ({check})")
    for node in builder.nodes:
        e.node(node)


@translate.register
def _item(op: Item, e: Emitter, node: Node) -> None:
    e.bind(op.symbol, e.reshape(e.cast(e[node.inputs[0]], DType.I64), (1,)))


@translate.register
def _nonzero(op: Nonzero, e: Emitter, node: Node) -> ir.Value:
    (x,) = node.inputs
    places = e.op("Transpose", e.op("NonZero", e[x] if x.type.rank else e.reshape(e[x], (1,))), perm=(1, 0))
    e.bind(op.symbol, e.op("Shape", places, end=1))
    return places if x.type.rank else e.full(node.output.type, 0)


@translate.register
def _cond(op: Cond, e: Emitter, node: Node) -> None:
    predicate, *operands = (e[value] for value in node.inputs)

    def branch(graph: Graph) -> ir.Graph:
        inner = e.nested()
        return inner.finish([], inner.outputs(_body(inner, graph, operands), [value.type for value in graph.outputs]))

    branches = {"then_branch": branch(op.then), "else_branch": branch(op.otherwise)}
    _bind_results(e, node, e.op_with_results(len(node.outputs), "If", predicate, **branches))


@translate.register
def _loop(op: Loop, e: Emitter, node: Node) -> None:
    operands = [e[value] for value in node.inputs]
    first, others = operands[: len(op.results)], operands[len(op.results) :]

    def continues(scope: Emitter, carried: Sequence[ir.Value]) -> ir.Value:
        if op.condition is None:
            return scope.constant(np.array(True))
        (truth,) = _body(scope, op.condition, [*carried, *others])
        return scope.reshape(truth, ())

    inner = e.nested()
    counter, running, *carried = map(inner.placeholder, (TensorType(DType.I64, ()), _TRUTH, *op.results))
    following = _body(inner, op.body, [*carried, *others])
    outputs = inner.outputs([continues(inner, following), *following], [_TRUTH, *op.results])
    body = inner.finish([counter, running, *carried], outputs)
    count = None if op.count is None else e.reshape(e.shape([op.count]), ())
    _bind_results(e, node, e.op_with_results(len(first), "Loop", count, continues(e, first), *first, body=body))


def _bind_results(e: Emitter, node: Node, results: Sequence[ir.Value]) -> None:
    for value, result in zip(node.outputs, results, strict=True):
        e[value] = result
    _read_sizes(e, {result: value.type for value, result in zip(node.outputs, results, strict=True)})
    if node.op.is_effect:
        e.effects.extend(results)
