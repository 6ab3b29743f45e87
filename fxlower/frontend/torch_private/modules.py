"""Dynamo, as `fxlower.compile` drives it."""

import collections
import contextlib
import functools
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar
from unittest import mock

import sympy
import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, get_eval_frame_callback
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import BackendCompilerFailed as BackendCompilerFailed
from torch._dynamo.exc import InternalTorchDynamoError, TorchRuntimeError
from torch._dynamo.source import TensorPropertySource, is_from_local_source
from torch._dynamo.types import ConvertFrameReturn as ConvertFrameReturn
from torch._dynamo.utils import get_fake_value
from torch._dynamo.variables import builder
from torch._dynamo.variables.builder import VariableBuilder
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from fxlower.frontend.torch_private.releases import is_newer_than_tested
from fxlower.frontend.torch_private.tensors import is_intercepted

F = TypeVar("F", bound=Callable[..., Any])
Convert = Callable[[], ConvertFrameReturn]
"""Has Dynamo trace and compile one frame, or decide to skip it."""

_NUMBERED = re.compile(r"\['?\d+'?\]")
_TANGLED = 4
"""A size that mentions each of two symbols so often is tangled."""

TRACING_ERRORS = TorchRuntimeError, InternalTorchDynamoError
SKIP_ONCE = ConvertFrameReturn(_FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP), apply_to_code=False)
"""Runs a frame in eager this time, with all that it calls."""
SKIP_FOR_GOOD = ConvertFrameReturn()
"""Runs a frame in eager from now on, and compiles what it calls."""

_IGNORES_OTHER_TRACERS = torch._dynamo.config._config["force_compile_during_fx_trace"].user_override  # type: ignore[attr-defined]
_SETTINGS_FOR_DYNAMIC: dict[bool | None, dict[str, Any]] = {
    None: {},
    True: {"assume_static_by_default": False},
    False: {"assume_static_by_default": True, "automatic_dynamic_shapes": False},
}


def never_a_frame(function: F) -> F:
    """Marks a function so that after a graph break, Dynamo compiles what it calls, but not the function itself."""
    skip_code(function.__code__)
    return function


@never_a_frame
def is_traced_by_another(args: Any) -> bool:
    """Whether this thread is inside another `torch.compile`, an export, a transform or a symbolic trace."""
    if get_eval_frame_callback() is not None or is_intercepted():
        return True
    return is_fx_symbolic_tracing() and any(isinstance(each, torch.fx.Proxy) for each in pytree.tree_leaves(args))


@never_a_frame
def despite_other_tracers(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Some releases take a trace in any thread for one in this. `config.patch` would slow every call."""
    token = _IGNORES_OTHER_TRACERS.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _IGNORES_OTHER_TRACERS.reset(token)


def call_interceptor(module: torch.nn.Module) -> Callable[..., Any] | None:
    return module._compiled_call_impl


def intercept_calls(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Takes over a module's calls, as `Module.compile` does.

    Dynamo ignores this when it traces a caller, and copies of the module drop it.
    """
    module._compiled_call_impl = call


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Runs a module's hooks and its `forward`.

    Dynamo traces PyTorch's own modules only from inside another function.
    """
    is_builtin = str(type(module).forward.__module__).startswith("torch.")
    return functools.partial(module._call_impl) if is_builtin else module._call_impl


def dynamo(
    backend: Callable[..., Any],
    around_each_frame: Callable[[types.CodeType, Convert], ConvertFrameReturn],
    *,
    dynamic: bool | None,
    recompile_limit: int,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`torch.compile` as a decorator, with graphs of its own, and with a say whenever a frame has none that fits."""
    context: Any = torch._dynamo.optimize(backend, recompile_limit=recompile_limit, isolate_recompiles=True)
    if convert := getattr(context, "callback", None):  # There is none under TORCHDYNAMO_DISABLE.

        @functools.wraps(convert)
        def callback(frame: Any, *rest: Any) -> ConvertFrameReturn:
            # Given `dynamic`, Dynamo would change these settings in every call.
            with compile_lock, torch._dynamo.config.patch(_SETTINGS_FOR_DYNAMIC[dynamic]):
                return around_each_frame(frame.f_code, functools.partial(convert, frame, *rest))

        context.callback = callback
    return context  # type: ignore[no-any-return]


@contextlib.contextmanager
def tracing_a_model(*, may_pass_the_process_limit: bool) -> Iterator[None]:
    """Sizes that happen to be equal stay apart, except siblings'.

    Dynamo also limits a function's graphs in the whole process, although many models may share that function.
    """
    limit = sys.maxsize if may_pass_the_process_limit else torch._dynamo.config.accumulated_recompile_limit
    policy = torch._dynamo.config.side_effect_replay_policy  # "info" describes each store, even with logging off.
    with (
        torch._dynamo.config.patch(
            side_effect_replay_policy="silent" if policy == "info" else policy,
            record_runtime_overhead=False,  # A label for profilers, at three calls each time.
            accumulated_recompile_limit=limit,
            allow_rnn=True,
        ),
        mock.patch.object(ShapeEnv, "create_symbol", _shared_among_siblings(ShapeEnv.create_symbol)),
        mock.patch.object(builder, "get_fake_value", _with_tangled_sizes_fixed(get_fake_value)),
        mock.patch.object(VariableBuilder, "wrap_symfloat", _constant_until_it_changes(VariableBuilder.wrap_symfloat)),
    ):
        yield


def is_at_a_count(code: types.CodeType, reason: str, file: str, line: int) -> bool:
    """Whether a graph break is in the function itself, at an op such as `nonzero`."""
    is_own = file == code.co_filename and any(line == each for *_, each in code.co_lines())
    return is_own and "Dynamic shape operator" in reason


def capturing_counts() -> Any:
    return torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)


def repeating_blocks(disturbs: Callable[[torch.fx.Node], bool]) -> contextlib.AbstractContextManager[None]:
    """Replays the traces of equal blocks. That relies on how Dynamo works, so an untested release traces them all."""
    if is_newer_than_tested():
        return contextlib.nullcontext()
    from fxlower.frontend.torch_private import replay

    return replay.repeating_blocks(disturbs)


def _shared_among_siblings(create: Callable[..., Any]) -> Callable[..., Any]:
    """Equal sizes of `layers[0].keys` and `layers[1].keys` get one symbol, so the layers' graphs are equal too."""
    symbols_by_value: dict[object, dict[int, Any]] = {}

    def create_symbol(
        environment: Any,
        value: Any,
        source: Any,
        dynamic_dim: Any = DimDynamic.DUCK,
        constraint_dim: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_of_tensor = isinstance(source, TensorPropertySource)
        role = _NUMBERED.sub("[]", source.base.name) if is_of_tensor else source.name
        # Dynamo keeps a size apart once it has seen it vary, as a cache's does. The user did not ask for that.
        if "[]." in role and dynamic_dim is DimDynamic.DYNAMIC and getattr(constraint_dim, "warn_only", True):
            dynamic_dim, constraint_dim = DimDynamic.DUCK, None
        key = environment, role, (source.prop, source.idx) if is_of_tensor else None
        with mock.patch.object(environment, "val_to_var", symbols_by_value.setdefault(key, {})):
            return create(environment, value, source, dynamic_dim, constraint_dim, *args, **kwargs)

    return create_symbol


def _with_tangled_sizes_fixed(compute_example: Callable[..., Any]) -> Callable[..., Any]:
    """Fixes the symbols of a tangled size, as of an image that is padded to whole windows again and again.

    torch would take minutes to reason about such sizes.
    """

    def compute_and_fix(*args: Any, **kwargs: Any) -> Any:
        example = compute_example(*args, **kwargs)
        sizes: Any = example.shape if type(example) is FakeTensor else ()
        for size in (each.node for each in sizes if isinstance(each, torch.SymInt)):
            for symbol in _tangled_symbols(size.expr) & size.shape_env.backed_var_to_val.keys():
                size.shape_env.evaluate_expr(sympy.Eq(symbol, size.shape_env.backed_var_to_val[symbol]))
        return example

    return compute_and_fix


@functools.lru_cache(1024)
def _tangled_symbols(size: sympy.Expr) -> set[sympy.Symbol]:
    mentions = collections.Counter(each for each in sympy.preorder_traversal(size) if each.is_Symbol)
    frequent = {symbol for symbol, count in mentions.items() if count >= _TANGLED}
    return frequent if len(frequent) > 1 else set()


def _constant_until_it_changes(wrap: Callable[[Any, float], Any]) -> Callable[[Any, float], Any]:
    """Has Dynamo take a float that is no argument for a constant.

    As symbols, a model's epsilons and rates would have it traced twice.
    """

    def wrap_symfloat(maker: Any, value: float) -> Any:
        if is_from_local_source(maker.source, only_allow_input=True) and not _is_from_a_module(maker.source):
            return wrap(maker, value)
        with torch._dynamo.config.patch(assume_static_by_default=True):
            return wrap(maker, value)

    return wrap_symfloat


def _is_from_a_module(source: Any) -> bool:
    return bool(source.guard_source.is_unspecialized_nn_module() or source.guard_source.is_specialized_nn_module())
