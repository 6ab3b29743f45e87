"""Fake tensors and symbolic sizes."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
    optimization_hint,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy import functions as torch_functions

from fxlower.frontend.torch_private.schemas import is_mutating
from fxlower.frontend.torch_private.tensors import autocast_disabled, versions

CANNOT_TRACE = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    UnsupportedOperatorException,
)
"""What tracing raises when it would need real data, or a size that it does not know."""

PYTHON_FUNCTIONS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    sympy.Abs: operator.abs,
    sympy.And: operator.and_,
    sympy.Or: operator.or_,
    sympy.Not: operator.not_,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    torch_functions.FloorDiv: operator.floordiv,
    torch_functions.CleanDiv: operator.floordiv,
    torch_functions.Mod: operator.mod,
    torch_functions.PythonMod: operator.mod,
    torch_functions.Min: torch.sym_min,
    torch_functions.Max: torch.sym_max,
    torch_functions.PowByNatural: operator.pow,
    torch_functions.FloatPow: operator.pow,
    torch_functions.FloatTrueDiv: operator.truediv,
    torch_functions.IntTrueDiv: operator.truediv,
    torch_functions.OpaqueUnaryFn_sqrt: math.sqrt,
    torch_functions.ToFloat: torch.sym_float,
    torch_functions.FloorToInt: math.floor,
    torch_functions.CeilToInt: math.ceil,
    torch_functions.TruncToInt: math.trunc,
    torch_functions.RoundToInt: round,
    torch_functions.Identity: operator.pos,
}
"""What the functions in torch's expressions of sizes stand for."""

sym_sqrt: Callable[[Any], Any] = torch._sym_sqrt  # type: ignore[attr-defined]


def check(condition: bool | torch.SymBool, message: str) -> None:
    """An assertion that tracing turns into a guard, or into a run-time check."""
    torch._check(condition, lambda: message)


def has_data_dependent_size(example: Any) -> bool:
    symbolic = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return any(free_unbacked_symbols(leaf) for leaf in pytree.tree_leaves(example) if isinstance(leaf, symbolic))


def memory_format(tensor: torch.Tensor) -> torch.memory_format:
    """The one that eager's kernels take it to have."""
    return suggest_memory_format(tensor)


def is_known_contiguous(tensor: torch.Tensor) -> bool:
    """False, and not an error, where that depends on a size that data decides."""
    return bool(is_contiguous_or_false(tensor))


def expression(number: torch.SymInt) -> sympy.Expr:
    return number.node.expr


def example_value(number: torch.SymInt) -> int | None:
    hint: int | None = number.node.hint
    return hint


def example_values(numbers: Sequence[int | torch.SymInt]) -> list[int]:
    """A value for each symbol. Where data decides a size, any that is not special will do."""
    return [optimization_hint(number, fallback=2) for number in numbers]


def guarded_range(number: torch.SymInt) -> tuple[float, float]:
    """The values that Dynamo's guards let through."""
    bounds = number.node.shape_env.bound_sympy(number.node.expr)
    low, high = bounds.lower, bounds.upper
    return int(low) if low.is_Integer and abs(low) < 2**62 else -torch.inf, (
        int(high) if high.is_Integer and abs(high) < 2**62 else torch.inf
    )


def guards_on(number: torch.SymInt) -> list[sympy.Basic]:
    """Every condition on sizes that the trace with this SymInt relied on."""
    environment = number.node.shape_env
    guards = (environment.replace(guard.expr) for guard in environment.guards)
    return [guard for guard in guards if guard is not sympy.true]


def fake_mode_of(examples: Sequence[Any]) -> FakeTensorMode:
    return next((each.fake_mode for each in examples if hasattr(each, "fake_mode")), None) or new_fake_mode()


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Run on fake tensors. Symbols made meanwhile are ours to bind, so torch need not account for them."""
    fresh_symbols = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    with mode, fresh_symbols, torch.no_grad(), autocast_disabled(), enable_python_dispatcher():
        yield


def real_tensors() -> contextlib.AbstractContextManager[Any]:
    """Step out of the fake mode that is on while Dynamo compiles."""
    return _disable_current_modes()


def unknown_integer(mode: FakeTensorMode, low: float, high: float) -> torch.SymInt:
    """A SymInt with no example value, on which nothing can specialise."""
    assert mode.shape_env is not None
    number: torch.SymInt = mode.shape_env.create_unbacked_symint()
    if low > -torch.inf:
        torch._check(number >= int(low))
    if high < torch.inf:
        torch._check(number <= int(high))
    return number


def trace_functional(function: Callable[..., Any], inputs: Sequence[Any]) -> torch.fx.GraphModule:
    """Trace to aten and prims ops that mutate nothing. Call it while `faking`."""
    tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
    before = versions(tensors)
    module: torch.fx.GraphModule = make_fx(function, _allow_fake_constant=True)(*inputs)
    if versions(tensors) != before:
        raise ValueError("it mutates its operand: trace torch.func.functionalize(fn), or use torch.export")
    if any(is_mutating(node.target) for node in module.graph.nodes):
        module = make_fx(dispatch_functionalize(function), _allow_fake_constant=True)(*inputs)
    module.graph.eliminate_dead_code()
    return module
