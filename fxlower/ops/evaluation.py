"""The one evaluator, behind both constant folding and the numpy executor."""

from collections.abc import Sequence

import numpy as np

from fxlower.ir import Array, Bindings, Builder, CompilerBug, DType, Graph, Node, Op, TensorType, dims
from fxlower.ops.composites import Composite
from fxlower.ops.host import Loop


def evaluate(node: Node, operands: Sequence[Array], bindings: Bindings) -> tuple[Array, ...]:
    """Compute a pure primitive, and hold the result to its inferred type."""
    op = node.op.map_dims(lambda dim: dims.evaluate(dim, bindings))
    if not node.outputs:
        op.compute(None, *operands)
        return ()
    out = node.output.type.concrete(bindings)
    with np.errstate(all="ignore"):
        result = np.asarray(op.compute(out, *operands))
    if (result.dtype, result.shape) != out:
        raise CompilerBug(
            f"{op.name}, from {node.origin}, computed {result.dtype}{result.shape} for {node.output.type}"
        )
    return (result,)


def run(op: Op, *operands: Array) -> tuple[Array, ...]:
    """A pure op or a counted loop, whose attributes hold no symbol. A composite is computed by its expansion."""
    if isinstance(op, Loop):
        assert isinstance(op.count, int)
        carried, others = operands[: len(op.results)], operands[len(op.results) :]
        for _ in range(op.count):
            carried = run_graph(op.body, *carried, *others)
        return carried
    builder = Builder()
    inputs = [builder.input(TensorType(DType.of(each), each.shape)) for each in operands]
    if isinstance(op, Composite):
        return run_graph(builder.finish(op.expansion(builder, inputs)), *operands)
    return evaluate(builder.add(op, *inputs), operands, {})


def run_graph(graph: Graph, *operands: Array) -> tuple[Array, ...]:
    """A graph of such ops."""
    arrays = dict(zip(graph.inputs, operands, strict=True))
    for node in graph.nodes:
        arrays.update(zip(node.outputs, run(node.op, *(arrays[value] for value in node.inputs)), strict=True))
    return tuple(arrays[value] for value in graph.outputs)
