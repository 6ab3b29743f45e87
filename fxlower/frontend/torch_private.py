"""Every use of torch's private API, so that a new release of torch breaks one file."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import get_compilation_metrics, graph_break_reasons
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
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

__all__ = ["FakeTensorMode", "OpOverload", "OpOverloadPacket", "pytree"]

CANNOT_TRACE = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
    UnsupportedOperatorException,
)
"""What tracing raises when it would need real data, or a size that it does not know."""

SIZE_FUNCTIONS: dict[type, str] = {
    torch_functions.FloorDiv: "floordiv",
    torch_functions.CleanDiv: "floordiv",
    torch_functions.Mod: "mod",
    torch_functions.PythonMod: "mod",
    torch_functions.Min: "min",
    torch_functions.Max: "max",
    torch_functions.Identity: "add",
    sympy.Add: "add",
    sympy.Mul: "mul",
}

Compiler = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def functionalize_and_compile(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    inference: Compiler,
    training: Compiler,
    rewrites: dict[OpOverload, Callable[..., Any]],
) -> Callable[..., Any]:
    """AOTAutograd. Input mutations stay in the graph, or a cache update would return and copy back the whole cache."""
    backend = aot_autograd(
        inference_compiler=inference,
        fw_compiler=training,
        bw_compiler=training,
        decompositions=rewrites,
        keep_inference_input_mutations=True,
    )
    compiled: Callable[..., Any] = backend(module, inputs)
    return compiled


@contextlib.contextmanager
def python_kernels_replaced(kernels: Mapping[OpOverload, Callable[..., Any] | None]) -> Iterator[None]:
    """While it traces, torch defines some ops by Python code in place of eager's C++. None brings the C++ back."""
    keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd
    originals = {op: dict(op.py_kernels) for op in kernels}
    for op, kernel in kernels.items():
        op.py_kernels = {key: each for key, each in op.py_kernels.items() if key not in keys}
        op.py_kernels |= dict.fromkeys(keys, kernel) if kernel else {}
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, original in originals.items():
            op.py_kernels = original
            op._dispatch_cache.clear()


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, str, int]]]:
    """Afterwards, the list holds the reason, file and line of each graph break that Dynamo made meanwhile."""
    found: list[tuple[str, str, int]] = []
    earlier, start = len(graph_break_reasons), time.time_ns() // 1000
    yield found
    for each in graph_break_reasons[earlier:]:
        frames = [(frame.filename, frame.lineno or 0) for frame in each.user_stack] or [("", 0)]
        found.append((each.reason.strip().partition("\n")[0], *frames[-1]))
    for frame in get_compilation_metrics():
        if frame.fail_reason and (frame.start_time_us or 0) >= start:
            reason = f"all of {frame.co_name} runs in eager: {frame.fail_reason.strip().splitlines()[0]}"
            found.append(
                (
                    reason,
                    frame.fail_user_frame_filename or frame.co_filename or "",
                    frame.fail_user_frame_lineno or frame.co_firstlineno or 0,
                )
            )


def boxed(function: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """Tell AOTAutograd to pass the arguments as one list."""

    def call(args: list[Any]) -> Any:
        return function(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def source_text(placeholder: torch.fx.Node) -> str:
    """How Dynamo reaches an input of its graph, such as `L['self']._modules['fc']._parameters['weight']`."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source.name if source else placeholder.name


def position_in_dynamo_graph(placeholder: torch.fx.Node) -> int | None:
    """For an input of an aten graph. None for one that AOTAutograd added."""
    description = placeholder.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def static_input_positions() -> frozenset[int]:
    """The parameters, buffers and tensor attributes among the inputs of the forward graph being compiled."""
    context = TracingContext.try_get()
    return frozenset(context.fw_metadata.static_input_indices if context and context.fw_metadata else ())


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """These count most in-place updates. A tensor made in inference mode has no counter."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def clone_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps gaps and the storage offset too, which `clone` does not."""
    clone: torch.Tensor = torch._prims_common.clone_preserve_strides(tensor.detach())
    return clone


empty_strided: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
"""A CPU tensor from (shape, strides, dtype). It skips the dispatcher, which is most of a small allocation's cost."""


def autocast_disabled() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def profiler_is_on() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def without_effect_tokens(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Calls each op that has effects directly, where functionalization threaded a token through them."""
    return _remove_effect_tokens(program)


def is_mutating(target: object) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def out_of_place_twin(target: Any) -> OpOverload | None:
    """`aten.add.Tensor` for `aten.add_.Tensor`."""
    name = target.overloadpacket.__name__
    if not name.endswith("_") or torch.Tag.nondeterministic_seeded in target.tags:
        return None
    return getattr(getattr(torch.ops.aten, name[:-1], None), target._overloadname, None)


def check(condition: bool | torch.SymBool, message: str) -> None:
    """An assertion that tracing turns into a guard, or into a run-time check."""
    torch._check(condition, lambda: message)


def is_view(target: object) -> bool:
    """Whether its results share memory with its first argument."""
    return isinstance(target, OpOverload) and bool(target.is_view)


def is_composite(target: OpOverload) -> bool:
    """Whether torch defines it by other ops, through `target.decompose`."""
    return bool(target._can_decompose())


def positional_arguments(
    target: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """One spelling of a call: all that may be positional is, with the schema's defaults filled in."""
    positional, keywords = list(args), dict(kwargs)
    for parameter in target._schema.arguments[len(args) :]:
        if parameter.kwarg_only:
            break
        if parameter.name not in keywords and not parameter.has_default_value():
            raise ValueError(f"{target} is missing its argument {parameter.name!r}")
        positional.append(keywords.pop(parameter.name, parameter.default_value))
    return positional, keywords


def axis_argument(target: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A call's `dim`, which is the last axis unless given."""
    positional, keywords = positional_arguments(target, args, kwargs)
    names = (parameter.name for parameter in target._schema.arguments)
    return (dict(zip(names, positional, strict=False)) | keywords).get("dim", -1)


def decomposition_of(target: OpOverload) -> Callable[..., Any]:
    return decomposition_table[target]


def higher_order_name(target: object) -> str:
    return target.name() if isinstance(target, HigherOrderOperator) else ""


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
    """Where data decides a size, any that is not special will do."""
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


def supply_fake_kernel(target: OpOverload, kernel: Callable[..., torch.Tensor]) -> None:
    """For an op that only C++ can type, and so only for static sizes."""
    if torch._C.DispatchKey.Meta not in target.py_kernels:
        target.py_impl(torch._C.DispatchKey.Meta)(kernel)


def python_definition(target: OpOverload) -> Callable[..., Any]:
    """What torch traces in place of a composite op."""
    definition: Callable[..., Any] = target.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]
    return definition
