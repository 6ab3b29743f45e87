"""The one evaluator, behind both constant folding and the numpy executor."""

from collections.abc import Sequence

import numpy as np

from fxlower.ir import Array, Bindings, CompilerBug, Node, dims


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
