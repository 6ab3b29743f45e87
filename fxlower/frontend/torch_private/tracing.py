"""Dynamo and AOTAutograd."""

import contextlib
import importlib
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import (
    counters,
    flatten_graph_inputs,
    get_compilation_metrics,
    get_metrics_context,
    graph_break_reasons,
)
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._functorch._aot_autograd.descriptors import (
    BackwardTokenAOTInput,
    DummyAOTOutput,
    ForwardTokenAOTInput,
    PlainAOTInput,
)
from torch._functorch._aot_autograd.schemas import OutputType
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext
from torch._higher_order_ops.scan import scan_op
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.traceback import _get_memory_budget_annotation
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointPolicy

from fxlower.frontend.torch_private.schemas import is_random

aten = torch.ops.aten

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
        counters["aot_autograd"]["total"] += 1  # So that DDP spends the first call, whose results are fakes.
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

    with (
        _as_eager_would(),
        _ahead_of_time().without_torchs_disk_cache() if is_compiling_ahead() else contextlib.nullcontext(),
    ):
        compiled: Callable[..., Any] = (
            compile(module, inputs) if is_flat(inputs) else flatten_graph_inputs(module, inputs, compile)
        )
    return compiled


def functionalize_part(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    compile: Compiler,
    partition: Partitioner,
    rewrites: dict[OpOverload, Callable[..., Any]],
) -> Callable[..., Any]:
    """AOTAutograd, for a function that it will meet again as it traces the whole. The function writes its inputs."""
    with _as_eager_would(), functorch_config.patch(force_non_lazy_backward_lowering=True, force_autograd_cache=False):
        return aot_module_simplified(module, inputs, compile, compile, partition, rewrites)  # type: ignore[arg-type]


@contextlib.contextmanager
def _as_eager_would() -> Iterator[None]:
    # Eager's backward pass runs outside the caller's autocast, and so leaves a float32 block in float32.
    autocast = functorch_config.backward_pass_autocast
    with (
        functorch_config.patch(backward_pass_autocast="off" if autocast == "same_as_forward" else autocast),
        functorch_config.patch(check_custom_op_aliasing=False),  # That check cannot run on a block's traced tensors.
        # torch would merge inputs that overlap, at offsets that nothing guards. Each call is checked for them instead.
        mock.patch.object(
            runtime_wrappers, "merge_view_inputs", lambda _, args, names, *__, **___: (args, names, None)
        ),
        # No input is overwritten, and torch forbids `retain_graph` where one might be.
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", return_value=[]),
    ):
        yield


def is_compiling_ahead() -> bool:
    """Whether this is `aot_compile`, whose result must pickle."""
    return bool(functorch_config.force_autograd_cache)


def _ahead_of_time() -> Any:
    return importlib.import_module("fxlower.frontend.torch_private.ahead_of_time")


def serializable_as(compiled: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`aot_compile` saves AOTAutograd's function, if the backend's result points to that."""
    vars(wrapper)["serialize"] = getattr(compiled, "serialize", None)
    return wrapper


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
    """The tensors whose writes autograd must record."""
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


def lazy_graph_module(root: torch.nn.Module, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """It generates its Python code only if it is called, which most are not."""
    return _LazyGraphModule(root, graph)


def dynamo_example(node: torch.fx.Node) -> Any:
    """The fake result that Dynamo, or `torch.export`, left on a node."""
    return node.meta.get("example_value", node.meta.get("val"))


def is_traced_plainly(tensor: torch.Tensor) -> bool:
    """During capture: whether every aten op is defined on it, as need not be so for a subclass."""
    return isinstance(tensor, FunctionalTensor) and tensor.layout is torch.strided


def compiled_module() -> torch.nn.Module | None:
    """The module, or the owner of the method, that was given to the `torch.compile` that this thread is inside."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(torch._dynamo.eval_frame):
            function = frame.f_locals["fn"]
            candidates = function, getattr(function, "__self__", None), getattr(function, "__wrapped__", None)
            return next((each for each in candidates if isinstance(each, torch.nn.Module)), None)
    return None


def keep_order_of_graphs() -> None:
    """Dynamo moves the graph that it last used to the front of a list, which other threads may be searching."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


@contextlib.contextmanager
def python_kernels_replaced(kernels: Mapping[OpOverload, Callable[..., Any] | None]) -> Iterator[None]:
    """While it traces, torch defines some ops by Python code in place of eager's C++. None brings the C++ back."""
    keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd
    with compile_lock:  # The table is global.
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


def graph_breaks_so_far(first: int = 0) -> Iterator[tuple[str, str, int]]:
    """The reason, file and line of each graph break since Dynamo was last reset, whatever the backend."""
    for each in graph_break_reasons[first:]:
        frames = [(frame.filename, frame.lineno or 0) for frame in each.user_stack] or [("", 0)]
        yield each.reason.strip().partition("\n")[0], *frames[-1]


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, str, int]]]:
    """Afterwards, the list holds the reason, file and line of each graph break that Dynamo made meanwhile."""
    found: list[tuple[str, str, int]] = []
    earlier, start = len(graph_break_reasons), time.time_ns() // 1000
    yield found
    found += graph_breaks_so_far(earlier)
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
    """What a compiler gives AOTAutograd for a function that takes its arguments as one list."""
    picklable: Callable[..., Any] | None = _ahead_of_time().Picklable(function) if is_compiling_ahead() else None
    return picklable or taking_a_list(function)


def taking_a_list(function: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    def call(args: list[Any]) -> Any:
        return function(args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def source_text(placeholder: torch.fx.Node) -> str:
    """How Dynamo reaches an input of its graph, such as `L['self']._modules['fc']._parameters['weight']`."""
    source = getattr(placeholder, "_dynamo_source", None)
    return source.name if source else placeholder.name


def position_in_dynamo_graph(placeholder: torch.fx.Node) -> int | None:
    """The position for an input of an aten graph. None for one that AOTAutograd added."""
    description = placeholder.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else None


def is_effect_token(placeholder: torch.fx.Node) -> bool:
    """Whether an input is a token that orders effects. That is traced as an empty tensor, but a call passes None."""
    return isinstance(placeholder.meta.get("desc"), ForwardTokenAOTInput | BackwardTokenAOTInput)


def static_input_positions() -> frozenset[int]:
    """The parameters, buffers and tensor attributes among the inputs of the forward graph being compiled."""
    context = TracingContext.try_get()
    return frozenset(context.fw_metadata.static_input_indices if context and context.fw_metadata else ())


def supply_fake_kernel(target: OpOverload, kernel: Callable[..., torch.Tensor]) -> None:
    """Supplies a fake kernel for an op that only C++ can type, and so only for static sizes."""
    if torch._C.DispatchKey.Meta not in target.py_kernels:
        target.py_impl(torch._C.DispatchKey.Meta)(kernel)


def scan(
    step: Callable[..., Sequence[torch.Tensor]],
    first: Sequence[torch.Tensor],
    sequences: Sequence[torch.Tensor],
    others: Sequence[torch.Tensor],
) -> Sequence[torch.Tensor]:
    """torch's higher-order op, without the Dynamo that its public form calls. `step` may close over no tensor."""
    results: Sequence[torch.Tensor] = scan_op(step, list(first), list(sequences), tuple(others))
    return results


def python_definition(target: OpOverload) -> Callable[..., Any]:
    """What torch traces in place of a composite op."""
    definition: Callable[..., Any] = target.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]
    return definition


def by_eagers_definition(target: OpOverload, *args: Any) -> Any:
    """Calls a composite op's C++, whatever Python stands in for it."""
    return target._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def frame_being_compiled() -> tuple[str, str | None]:
    """The function that Dynamo is tracing, and the guard that failed if it has traced that before."""
    context, metrics = TracingContext.try_get(), get_metrics_context()
    code = context.traced_code[0] if context and context.traced_code else None
    name = f"{code.co_qualname} at {code.co_filename}:{code.co_firstlineno}" if code else "a function"
    reason = metrics._metrics.get("recompile_reason") if metrics.in_progress() else None
    return name, reason and reason.partition("\n")[0]
