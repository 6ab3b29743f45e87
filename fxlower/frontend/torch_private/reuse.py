"""What must be known to use a trace again: in another place of a graph, or in a later process."""

import io
import itertools
import operator
import sys
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle
import sympy
import torch
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.runtime_wrappers import (
    mark_dynamo_propagated_dynamic_indices as mark_dynamo_propagated_dynamic_indices,
)
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from fxlower.frontend.torch_private.symbolic import has_data_dependent_size
from fxlower.frontend.torch_private.tracing import dynamo_example

_WITHOUT_RESULT = {operator.setitem, torch._C._log_api_usage_once, torch.ops.aten._assert_scalar.default}


def is_plain_example(x: object) -> bool:
    """Whether it is a fake of a dense tensor of no special class, whose sizes no data decides."""
    if type(x) is not FakeTensor or x.layout is not torch.strided or x.is_nested or x.is_quantized:
        return False
    return not (torch._C._functorch.is_functorch_wrapped_tensor(x) or has_free_unbacked_symbols(x))


def depends_on_data(example: Any) -> bool:
    """Whether a fake result has a symbol that no size gives: for a tensor's elements, or for a float that varies."""
    symbolic = (each for each in pytree.tree_leaves(example) if isinstance(each, torch.SymFloat))
    has_floats = any(not symbol.is_integer for each in symbolic for symbol in each.node._expr.free_symbols)
    return has_floats or has_data_dependent_size(example)


def is_a_view(x: torch.Tensor) -> bool:
    return x._is_view()


def is_static_input(placeholder: torch.fx.Node) -> bool:
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_registered(function: types.FunctionType) -> bool:
    return getattr(sys.modules.get(function.__module__), function.__name__, None) is function


def current_fake_mode() -> FakeTensorMode:
    mode = detect_fake_mode()
    assert mode is not None
    return mode


def fake_like(x: Any) -> Any:
    """A new fake with a storage of its own, and all that tracing can see of the other. An integer stays itself."""
    if not isinstance(x, torch.Tensor):
        return x
    with current_fake_mode():
        if isinstance(x.storage_offset(), int) and not x.storage_offset():
            like = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        else:
            memory = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device=x.device)
            like = memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
    return like.requires_grad_(x.requires_grad)


class Modes:
    """Follows the nodes of Dynamo's graph, in order, for those that change how later ones run."""

    def __init__(self) -> None:
        self._has_gradients, self._autocasts, self._is_unknown = torch.is_grad_enabled(), 0, False

    def are_unchanged_around(self, node: torch.fx.Node) -> bool:
        if node.target is torch._C._set_grad_enabled:
            self._has_gradients = node.args[0] is True
        elif node.target in (_enter_autocast, _exit_autocast):
            self._autocasts += 1 if node.target is _enter_autocast else -1
        elif node.op == "call_function" and dynamo_example(node) is None and node.target not in _WITHOUT_RESULT:
            self._is_unknown = True
        else:
            return self._has_gradients == torch.is_grad_enabled() and not (self._autocasts or self._is_unknown)
        return False


def has_memory_budget(module: torch.fx.GraphModule) -> bool:
    return functorch_config.activation_memory_budget != 1 or any("custom" in node.meta for node in module.graph.nodes)


def describe_settings() -> str:
    """Describes all of PyTorch's settings that tracing may read."""
    settings = (
        (torch.__version__, torch.version.git_version, torch.backends.cpu.get_cpu_capability()),
        (torch._C._dynamo.guards.GlobalStateGuard().__getstate__(), torch.is_inference_mode_enabled()),
        (torch._C._get_mkldnn_enabled(), torch._C._get_nnpack_enabled()),
        (torch._C._get_flash_sdp_enabled(), torch._C._get_math_sdp_enabled(), torch._C._get_sdp_priority_order()),
        (torch._C._get_math_sdp_allow_fp16_bf16_reduction(), torch._C._get_deterministic_fill_uninitialized_memory()),
        (functorch_config.get_hash(), shape_config.get_hash()),  # type: ignore[attr-defined]
    )
    return repr(settings)


class Guards:
    """Dynamo's conditions on the sizes of the graph that is being compiled. Tracing it further adds more."""

    def __init__(self) -> None:
        self._environment = current_fake_mode().shape_env or ShapeEnv()
        self._count, self._symbols = len(self._environment.guards), dict(self._environment.backed_var_to_val)

    def describe(self) -> str:
        ranges = sorted((str(each), str(self._environment.var_to_range.get(each))) for each in self._symbols)
        return repr((ranges, sorted(str(each.expr) for each in self._environment.guards)))

    def describe_example(self) -> str:
        return repr(sorted(map(str, self._symbols.items())))

    def added(self) -> list[sympy.Basic] | None:
        """The guards that were added since this object was made. None if a later process could not add them."""
        added = [each.expr for each in self._environment.guards[self._count :]]
        is_closed = all(each.free_symbols <= self._symbols.keys() for each in added)
        return added if is_closed and all(each.is_integer for each in self._symbols) else None

    def add_if_true(self, conditions: Sequence[sympy.Basic]) -> bool:
        if holds := all(each.xreplace(self._symbols) for each in conditions):
            for each in conditions:
                self._environment.evaluate_expr(each)
        return holds


def dynamic_axes_of_plain_results(count: int) -> list[tuple[int, set[int]]] | None:
    """The results' dynamic axes, for the inference graph being compiled from `count` inputs.

    None unless marking those is all that is left to do.

    AOTAutograd otherwise wraps it: to rebuild views, unwrap subclasses, thread tokens or restore the mode of gradients.
    """
    context = TracingContext.get()
    metadata = context.fw_metadata
    assert metadata is not None
    is_plain = (
        len(metadata.input_info) == count
        and all(each.output_type is OutputType.non_alias for each in metadata.output_info)
        and not (metadata.tokens or metadata.num_mutated_inp_runtime_indices or metadata.num_intermediate_bases)
        and not (metadata.is_rng_op_functionalized or context.fakify_first_call)
        and metadata.grad_enabled_mutation is None
    )
    return (
        [(at, each.dynamic_dims) for at, each in enumerate(metadata.output_info) if each.dynamic_dims]
        if is_plain
        else None
    )


def pickled_with_closures(thing: object) -> bytes:
    """The ops that stay in PyTorch are closures."""
    _Pickler(file := io.BytesIO()).dump(thing)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, OpOverload | OpOverloadPacket):
            return _op_named, (str(thing),)
        if isinstance(thing, itertools.count):
            return itertools.count, (next(thing),)
        return super().reducer_override(thing)


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)
