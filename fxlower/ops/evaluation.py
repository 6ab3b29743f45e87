"""The one evaluator, behind both constant folding and the numpy executor."""

from collections.abc import Sequence

import numpy as np

from fxlower.ir import Array, Bindings, Builder, CompilerBug, DType, Node, Op, TensorType, dims
from fxlower.ops.composites import Composite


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
    """Any pure op whose attributes hold no symbol. A composite is computed by its expansion."""
    builder = Builder()
    inputs = [builder.input(TensorType(DType.of(each), each.shape)) for each in operands]
    if not isinstance(op, Composite):
        return evaluate(builder.add(op, *inputs), operands, {})
    results, arrays = op.expansion(builder, inputs), dict(zip(inputs, operands, strict=True))
    for node in builder.nodes:
        arrays.update(zip(node.outputs, run(node.op, *(arrays[value] for value in node.inputs)), strict=True))
    return tuple(arrays[value] for value in results)
