"""What a trace took for granted of its inputs' sizes. Without Dynamo's guards, these must become checks."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch

from fxlower.frontend import torch_private
from fxlower.frontend.aten.scalars import lower_python
from fxlower.frontend.lowering import Context
from fxlower.frontend.rules.declarations import Declarations, Integer
from fxlower.frontend.rules.promotion import convert
from fxlower.ir import Dim, DType, Origin, ShapeError, Sizes, dims
from fxlower.ir.interface import Argument
from fxlower.ir.sizes import Relation, comparison


def require_assumptions(
    ctx: Context,
    declarations: Declarations,
    arguments: Sequence[Argument],
    examples: Sequence[Any],
    *,
    pins_sizes: bool,
) -> None:
    """Requires what tracing assumed of the sizes.

    If `pins_sizes`, an input's static sizes are assumptions too, as they are for an ExportedProgram.
    """
    sizes, symbolic = declarations.sizes, []
    sizes.origin = Origin()
    for argument, example in zip(arguments, examples, strict=True):
        for place, dim, traced in _traced_sizes(argument, example):
            if (known := declarations.dim(traced)) is not None and (pins_sizes or isinstance(traced, torch.SymInt)):
                sizes.require_equal(dim, known, f"{place} must be as it was traced")
            if isinstance(traced, torch.SymInt):
                _require_range(sizes, place, dim, traced)
                symbolic.append(traced)
    for guard in torch_private.guards_on(symbolic[0]) if symbolic else ():
        # A guard on other symbols is about strides, which a core graph does not have.
        if all(declarations.convert(each) is not None for each in guard.free_symbols):
            for part in sympy.And.make_args(guard):
                _require_guard(ctx, declarations, part)


def _traced_sizes(argument: Argument, example: Any) -> Iterator[tuple[str, Dim, Integer]]:
    if argument.dim is not None:
        yield f"input {argument.name!r}", argument.dim, example
    elif argument.type and argument.type.ranked and isinstance(example, torch.Tensor):
        for axis, pair in enumerate(zip(argument.type.shape, example.shape, strict=False)):
            yield f"axis {axis} of input {argument.name!r}", *pair


def _require_range(sizes: Sizes, place: str, dim: Dim, traced: torch.SymInt) -> None:
    low, high = torch_private.guarded_range(traced)
    # torch gives a lower bound of 2 where it knows none.
    if low > 2 and torch_private.expression(traced).is_Symbol:
        sizes.require(dim, ">=", int(low), f"{place} is out of the traced range")
    if math.isfinite(high):
        sizes.require(int(high), ">=", dim, f"{place} is out of the traced range")


def _require_guard(ctx: Context, declarations: Declarations, guard: sympy.Basic) -> None:
    message = "the graph was traced for other sizes"
    if relation := _as_relation(guard, declarations):
        ctx.sizes.require(*relation, message)
    else:
        convert(ctx, _evaluated(ctx, declarations, guard), DType.BOOL).check(ShapeError, f"{message}: needs {guard}")


def _as_relation(guard: sympy.Basic, declarations: Declarations) -> tuple[Dim, Relation, Dim] | None:
    """The condition as a relation of sizes, or None unless it compares integers."""
    if isinstance(guard, sympy.And | sympy.Or):
        parts = [each for each in (_as_relation(part, declarations) for part in guard.args) if each]
        combine = dims.maximum if isinstance(guard, sympy.Or) else dims.minimum
        if len(parts) == len(guard.args):
            return functools.reduce(combine, (_truth(*each) for each in parts)), "==", 1
    elif guard.is_Relational:
        left, right = declarations.convert(guard.lhs), declarations.convert(guard.rhs)
        if left is not None and right is not None:
            return comparison(left, guard.rel_op, right)
    return None


def _evaluated(ctx: Context, declarations: Declarations, expression: sympy.Basic) -> Any:
    """The expression, lowered as the Python arithmetic that it stands for would be."""
    if (dim := declarations.convert(expression)) is not None:
        return dim
    if expression.is_Number:
        return float(expression)
    if (function := torch_private.PYTHON_FUNCTIONS.get(type(expression))) is None:
        raise ValueError(f"the graph was traced assuming something of {expression}, which fxlower cannot check")
    first, *others = (_evaluated(ctx, declarations, each) for each in expression.args)
    if not others:
        return lower_python(ctx, function, (first,), None)
    return functools.reduce(lambda a, b: lower_python(ctx, function, (a, b), None), others, first)


def _truth(left: Dim, relation: Relation, right: Dim) -> Dim:
    """1 if it holds, else 0."""
    if relation == ">=":
        return dims.minimum(dims.maximum(left - right + 1, 0), 1)
    differs = dims.minimum(dims.maximum(left - right, right - left), 1)
    return differs if relation == "!=" else 1 - differs
