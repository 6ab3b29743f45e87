"""Every use of torch's private API, so that a new release of torch breaks one file."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import flatten_graph_inputs, get_compilation_metrics, graph_break_reasons
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._functorch._aot_autograd.descriptors import DummyAOTOutput, PlainAOTInput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
    is_fake,
)
from torch._subclasses.functional_tensor import FunctionalTensor, dispatch_functionalize
from torch.autograd import forward_ad
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
    optimization_hint,
)
from torch.fx.traceback import _get_memory_budget_annotation
from torch.jit._trace import is_tracing
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._sympy import functions as torch_functions
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["FakeTensorMode", "OpOverload", "OpOverloadPacket", "pytree"]

aten = torch.ops.aten

with _disable_current_modes(), torch.inference_mode(False):
    _ORDINARY_KEYS = torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()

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
Partitioner = Callable[..., tuple[torch.fx.GraphModule, torch.fx.GraphModule]]


def functionalize_and_compile(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    inference: Compiler,
    forward: Compiler,
    backward: Compiler,
    partition: Partitioner,
    rewrites: dict[OpOverload, Callable[..., Any]],
) -> Callable[..., Any]:
    """AOTAutograd. Input mutations stay in the graph, or a cache update would return and copy back the whole cache."""

    def compile(graph: Any, examples: Any) -> Any:
        # Not through torch's `aot_autograd`, which spends a second on importing Inductor.
        return _untraced(
            aot_module_simplified(
                graph,
                examples,
                forward,  # type: ignore[arg-type]
                lambda *traced: _untraced(_untraced(backward)(*traced)),
                partition,
                rewrites,
                keep_inference_input_mutations=True,
                inference_compiler=inference,  # type: ignore[arg-type]
            )
        )

    # Eager's backward pass runs outside the caller's autocast, and so leaves a float32 block in float32.
    autocast = functorch_config.backward_pass_autocast
    with (
        functorch_config.patch(backward_pass_autocast="off" if autocast == "same_as_forward" else autocast),
        # torch would merge inputs that overlap, at offsets that nothing guards. Each call is checked for them instead.
        mock.patch.object(
            runtime_wrappers, "merge_view_inputs", lambda _, args, names, *__, **___: (args, names, None)
        ),
        # No input is overwritten, and torch forbids `retain_graph` where one might be.
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", return_value=[]),
    ):
        compiled: Callable[..., Any] = (
            compile(module, inputs) if is_flat(inputs) else flatten_graph_inputs(module, inputs, compile)
        )
    return compiled


def is_flat(inputs: Sequence[Any]) -> bool:
    """Compiled autograd passes its tensors in a list."""
    return not any(isinstance(each, list | tuple | dict) for each in inputs)


def _untraced(function: Callable[..., Any]) -> Any:
    return torch._dynamo.disable(function, reason="it is compiled, or compiles")


def partitioner_for(joint: torch.fx.GraphModule) -> Partitioner:
    """The one that saves what eager saves, unless the user has set a budget for that."""
    budgets = [functorch_config.activation_memory_budget, *map(_get_memory_budget_annotation, joint.graph.nodes)]
    if all(budget in (None, 1) for budget in budgets):
        return partitioners.default_partition
    for node in joint.graph.nodes:
        # The tag makes the backward pass repeat a draw from the generator's saved state, and not draw anew.
        if is_random(node.target) and partitioners._has_tag_is_forward(node):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    return partitioners.min_cut_rematerialization_partition


def splice_outputs(graph: torch.fx.Graph, start: int, stop: int, nodes: Sequence[torch.fx.Node]) -> list[Any]:
    """Replace some results of one of AOTAutograd's graphs, and return the old ones."""
    output = graph.output_node()
    results, descriptions = pytree.tree_leaves(output.args), pytree.tree_leaves(output.meta.get("desc", ()))
    output.args = ((*results[:start], *nodes, *results[stop:]),)
    output.meta["desc"] = [*descriptions[:start], *(DummyAOTOutput(0) for _ in nodes), *descriptions[stop:]]
    return results[start:stop]


class Aliasing(NamedTuple):
    """What AOTAutograd knows of the forward graph being compiled."""

    updates: dict[torch.fx.Node, torch.fx.Node]
    """The new value of each input whose elements the graph writes."""
    tracked: set[torch.fx.Node]
    """Those of them whose writes autograd must record."""
    views: dict[int, torch.fx.Node]
    """The input on which AOTAutograd rebuilds a result, by the result's position."""


def aliasing_of(graph: torch.fx.Graph) -> Aliasing:
    metadata = TracingContext.get().fw_metadata
    assert metadata is not None
    inputs = graph.find_nodes(op="placeholder")[len(metadata.tokens) :]
    results = pytree.tree_leaves(graph.output_node().args)[len(metadata.tokens) :]
    updates = {inputs[at]: result for at, result in zip(metadata.mutated_inp_runtime_indices, results, strict=False)}
    tracked = set(updates)
    updates |= {node.args[0]: node.args[1] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
    written = (inputs[at] for at, info in enumerate(metadata.input_info) if info.mutates_data)
    views = {
        at: inputs[info.base_idx]
        for at, info in enumerate(metadata.output_info, len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices)
        if info.output_type is OutputType.alias_of_input and info.base_idx is not None
    }
    return Aliasing({node: updates[node] for node in written if node in updates}, tracked, views)


def dynamo_example(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def written_operands(target: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Those that an op's schema declares it to write to."""
    if isinstance(target, OpOverloadPacket) and target.overloads() == ["default"]:
        target = target.default
    parameters = target._schema.arguments if isinstance(target, OpOverload) else []
    given = dict(zip((each.name for each in parameters), args, strict=False)) | dict(kwargs)
    return [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it is a wrapper of `vmap`, `grad` or their kin, which hides its storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_traced_plainly(tensor: torch.Tensor) -> bool:
    """During capture: whether every aten op is defined on it, as need not be so for a subclass."""
    return isinstance(tensor, FunctionalTensor) and tensor.layout is torch.strided


def keep_order_of_graphs() -> None:
    """Dynamo moves the graph that it last used to the front of a list, which other threads may be searching."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether something watches or transforms this thread's ops, such as `make_fx`, `vmap` or a FLOP counter."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active() or is_tracing()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements are just what its memory holds: it is no wrapper, lazy negation, batch or sparse tensor."""
    return torch._C._dispatch_keys(tensor).raw_repr() | _ORDINARY_KEYS == _ORDINARY_KEYS


def only_pretends(tensor: torch.Tensor) -> bool:
    """Whether it has no elements in memory, and no way for AOTAutograd to unwrap it."""
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) and not is_fake(tensor)
    return tensor._is_zerotensor() or (is_wrapper and not is_traceable_wrapper_subclass(tensor))


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    """With memory that holds its values, if it is lazily negated or one of autograd's zeros without storage."""
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def same_kind_as(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have the same classes, dtypes, devices, flags, sizes and strides."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def watch_for_writes(storage: torch.UntypedStorage) -> bool:
    """Mark memory as copy-on-write, if torch allocated it. With no second owner, a write just clears the mark."""
    try:
        torch._lazy_clone(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
    except RuntimeError:  # torch has no other way to ask whose memory it is.
        return False
    return True


address_of: Callable[[torch.Tensor], int] = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]
"""For reading. `data_ptr` counts as a write."""

is_unwritten: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether torch has given nobody a pointer to write through since `watch_for_writes`."""


def has_one_tensor(storage: torch.UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # The Python object counts too.


def exchange_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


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
    if not name.endswith("_") or is_random(target):
        return None
    return getattr(getattr(aten, name[:-1], None), target._overloadname, None)


def check(condition: bool | torch.SymBool, message: str) -> None:
    """An assertion that tracing turns into a guard, or into a run-time check."""
    torch._check(condition, lambda: message)


def is_view(target: object) -> bool:
    """Whether its results share memory with its first argument."""
    return isinstance(target, OpOverload) and bool(target.is_view or target is aten._unsafe_view.default)


def is_random(target: object) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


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


def takes_keyword(target: OpOverload, name: str) -> bool:
    return any(each.kwarg_only and each.name == name for each in target._schema.arguments)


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
