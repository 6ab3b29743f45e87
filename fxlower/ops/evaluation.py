"""The one evaluator, behind both constant folding and the numpy executor."""

from collections.abc import Sequence

import numpy as np

from fxlower.ir import Array, Bindings, Builder, CompilerBug, DType, Node, TensorType, dims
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


def evaluate_fully(node: Node, operands: Sequence[Array]) -> tuple[Array, ...]:
    """Any pure op whose attributes hold no symbol. A composite is computed by its expansion."""
    if not isinstance(node.op, Composite):
        return evaluate(node, operands, {})
    builder = Builder()
    results = node.op.expansion(builder, [builder.input(TensorType(DType.of(each), each.shape)) for each in operands])
    arrays = dict(zip(builder.inputs, operands, strict=True))
    for each in builder.nodes:
        arrays.update(zip(each.outputs, evaluate_fully(each, [arrays[value] for value in each.inputs]), strict=True))
    return tuple(arrays[value] for value in results)
