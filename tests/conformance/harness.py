"""Runs samples of PyTorch's OpInfo database against eager.

Dynamo and AOTAutograd cost far more than a small op's compilation, so by default a sample is traced once, straight to
the functional aten graph that they would give, and lowered once for all executors. `Mode.DYNAMO` takes the whole way.
"""

import contextlib
import enum
import functools
import random
import warnings
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
from torch._guards import TracingContext, tracing
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves

from fxlower.adapter.compiled import compile_graph
from fxlower.adapter.fallbacks import fallbacks_of
from fxlower.dynamo.compilation import compile_captured
from fxlower.executors.choice import executor_named
from fxlower.frontend import lower_captured, torch_private
from fxlower.frontend.capture.eager_kernels import EAGER_KERNELS
from fxlower.frontend.capture.eager_strides import BEFORE_CAPTURE
from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.options import Options
from tests.conformance.comparison import difference, doubled, is_inexact
from tests.conformance.excuses import CRASH_EAGER_ON_NAN, ILL_CONDITIONED_IF_COMPLEX, amended, excuse_for
from tests.support import clone_inputs

DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*CORE_DTYPES, torch.complex64)}
_MOST_UNTRACEABLE = 8
"""For each sample asked for."""
_SEED = 42
"""The one that OpInfo's random ops set for themselves, which a traced graph does not do."""


class Mode(enum.StrEnum):
    FORWARD = "forward"
    DYNAMIC = "dynamic"
    """Every size above 1 is a symbol."""
    BACKWARD = "backward"
    """The gradients of all float inputs."""
    ERRORS = "errors"
    """OpInfo's bad inputs, and dtypes that eager refuses."""
    PERMUTED = "permuted"
    """Inputs are channels-last: their second axis, or of two the first, is the innermost in memory."""
    NONFINITE = "nonfinite"
    """The first float input is sprinkled with NaN, infinities and zeros."""
    DYNAMO = "dynamo"


@dataclass
class Outcome:
    """Of one entry, in one dtype and mode."""

    samples: int = 0
    """Those that were compiled. One that cannot be traced never reaches a backend."""
    untraceable: int = 0
    excused: int = 0
    """Those that differ from eager for a reason that `excuses.py` gives."""
    fallbacks: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}


# OpInfo searches the stack for a unittest case to report to. There is none, and the search outlasts most samples.
@mock.patch("torch.testing._internal.common_utils.extract_test_fn", mock.Mock(return_value=None))
def _samples(name, dtype, mode):
    op = entries()[name]
    torch.manual_seed(0)
    if mode is Mode.NONFINITE and name in CRASH_EAGER_ON_NAN:
        return []
    if dtype.is_complex and name in ILL_CONDITIONED_IF_COMPLEX:
        return []
    if mode is not Mode.ERRORS:
        is_run = op.supports_dtype(dtype, "cpu") and (mode is not Mode.BACKWARD or op.supports_autograd)
        return list(op.sample_inputs("cpu", dtype)) if is_run else []
    if dtype is torch.float32:
        samples = [each.sample_input for each in op.error_inputs("cpu")] if op.error_inputs_func else []
        return [each for each in samples if "out" not in each.kwargs]  # No backend ever sees an `out`.
    # OpInfo need not be able to make samples in a dtype that the op refuses.
    with contextlib.suppress(Exception):
        return [] if op.supports_dtype(dtype, "cpu") else list(op.sample_inputs("cpu", dtype))
    return []


def _as_function(op, sample):
    """The sample as a function of its tensors."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs), lambda x: isinstance(x, torch.Size))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    constants, call = [None if at in places else leaf for at, leaf in enumerate(leaves)], op.op

    def function(*tensors):
        filled = list(constants)
        for at, tensor in zip(places, tensors, strict=True):
            filled[at] = tensor
        first, args, kwargs = torch.utils._pytree.tree_unflatten(filled, structure)
        return tree_leaves(call(first, *args, **kwargs))

    return function, [leaves[at].detach() for at in places]


def _gradients(function, differentiable):
    def gradients(*tensors):
        with torch.enable_grad():
            tensors = [t.detach().requires_grad_(wish) for t, wish in zip(tensors, differentiable, strict=True)]
            results = [each for each in function(*tensors) if getattr(each, "requires_grad", False)]
            weights = [(torch.arange(y.numel()) % 7 - 2.5).to(y.dtype).reshape(y.shape) for y in results]
            grads = torch.autograd.grad(results, [t for t in tensors if t.requires_grad], weights, allow_unused=True)
        return [grad for grad in grads if grad is not None]

    return gradients


def _permuted(x):
    axis = min(x.dim() - 2, 1)
    return x.movedim(axis, -1).contiguous().movedim(-1, axis) if axis >= 0 else x


def _sprinkled(x):
    if not x.is_floating_point():
        return x
    special = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, -0.0], dtype=x.dtype)
    return x.where(torch.rand(x.shape) > 0.25, special[torch.randint(len(special), x.shape)])


def _trace(function, tensors, mode, rewrites):
    fake_mode = torch_private.new_fake_mode()
    fakes = [fake_mode.from_tensor(tensor, static_shapes=mode is not Mode.DYNAMIC) for tensor in clone_inputs(tensors)]
    sizes = {str(n): n for fake in fakes for n in (*fake.shape, *fake.stride(), fake.storage_offset())}
    symbols = [n for n in sizes.values() if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol]
    trace = functools.partial(make_fx, decomposition_table=rewrites, _allow_fake_constant=True)
    with torch_private.faking(fake_mode):
        module = trace(lambda *inputs: function(*inputs[: len(fakes)]))(*fakes, *symbols)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module, [*fakes, *symbols], [torch_private.example_value(n) for n in symbols]


def _mutates(module):
    return any(torch_private.is_mutating(node.target) for node in module.graph.nodes)


def _observe(function, tensors):
    """The results and then the inputs, or the error."""
    tensors = clone_inputs(tensors)
    torch.manual_seed(_SEED)
    try:
        return [*function(*tensors), *tensors]
    except Exception as error:
        return error


def _reference(function, tensors, mode):
    """The graph that `aot_eager` would run, with nothing of fxlower's. None if torch cannot trace it."""
    try:
        module, _, integers = _trace(function, tensors, mode, rewrites={})
    except Exception:
        return None
    functional = torch.func.functionalize(module) if _mutates(module) else module
    return lambda *tensors: functional(*tensors, *integers)


def _traced_candidate(function, tensors, mode, finish):
    """Runs on any executor. It raises now if it cannot be traced."""
    with torch_private.python_kernels_replaced(EAGER_KERNELS):
        module, examples, integers = _trace(function, tensors, mode, BEFORE_CAPTURE)
    chosen = None

    def on_chosen_executor(compiled):
        return lambda args: finish(replace(compiled, executor=executor_named(chosen)))(args)

    @functools.cache
    def lowered():
        if _mutates(module):
            with tracing(TracingContext(torch_private.fake_mode_of(examples))):
                return compile_captured(module, examples, Options(), on_chosen_executor)
        with torch_private.python_kernels_replaced(EAGER_KERNELS):
            call = on_chosen_executor(compile_graph(lambda: lower_captured(module, examples, frozenset()), Options()))
        return lambda *args: call(args)

    def run(executor, *tensors):
        nonlocal chosen
        chosen = executor
        return lowered()(*tensors, *integers)

    return run


def _dynamo_candidate(function, tensors, mode, finish):
    graphs, tensors = [], clone_inputs(tensors)
    torch.compiler.reset()
    torch.compile(function, backend=lambda module, _: graphs.append(module) or module, fullgraph=True)(*tensors)
    (_,) = graphs

    def run(executor, *tensors):
        def backend(module, examples):
            return compile_captured(module, examples, Options(executor), finish)

        torch.compiler.reset()
        return torch.compile(function, backend=backend, fullgraph=True)(*tensors)

    return run


def run_entry(name, dtype, mode, executors, limit=None, seed=0, only=None):
    """Runs all of an entry's samples, or a seeded choice until `limit` have compiled, or `only` the one numbered so."""
    outcome, fallbacks = Outcome(), set()
    with warnings.catch_warnings(action="ignore"):
        samples = _samples(name, DTYPES[dtype], mode)
        numbers = list(range(len(samples))) if only is None else [only]
        if limit:
            random.Random(f"{seed} {name} {dtype}").shuffle(numbers)
        for number in numbers:
            torch.manual_seed(number)
            faults = _run_sample(name, number, samples[number], mode, executors, outcome, fallbacks)
            outcome.faults += [f"sample {number} on {fault}" for fault in faults]
            if limit and (outcome.samples == limit or outcome.untraceable == _MOST_UNTRACEABLE * limit):
                break
    outcome.fallbacks = sorted(fallbacks)
    return outcome


def _run_sample(name, number, sample, mode, executors, outcome, fallbacks):
    function, tensors = _as_function(entries()[name], sample)
    if name.startswith("resize_") or any(tensor.layout is not torch.strided for tensor in tensors):
        outcome.untraceable += 1  # Dynamo leaves these to eager.
        return []
    if mode is Mode.BACKWARD:
        function = _gradients(function, [is_inexact(t) and not _is_statistic(name, t, sample) for t in tensors])
    elif mode is Mode.PERMUTED:
        tensors = [_permuted(tensor) for tensor in tensors]
    elif mode is Mode.NONFINITE:
        tensors[:1] = map(_sprinkled, tensors[:1])
    want = _observe(function, tensors)
    if isinstance(want, Exception) != (mode is Mode.ERRORS):
        return []
    if mode is Mode.ERRORS and _reference(function, tensors, mode) is None:
        outcome.untraceable += 1  # Dynamo raises the error.
        return []

    def finish(compiled):
        fallbacks.update(f"{each.op}: {each.reason}" for each in fallbacks_of(compiled.graph))
        return compiled.function()

    @functools.cache
    def exact():
        return _observe(function, [doubled(t) if is_inexact(t) else t for t in tensors])

    def differs(got):
        return difference(name, sample, got, want, exact)

    try:
        run = (_dynamo_candidate if mode is Mode.DYNAMO else _traced_candidate)(function, tensors, mode, finish)
    except Exception as error:
        if mode is Mode.DYNAMO or _reference(function, tensors, mode) is None:
            outcome.untraceable += 1
            return []
        results = dict.fromkeys(executors, error)  # One of fxlower's rewrites raised it.
    else:
        results = {executor: _observe(functools.partial(run, executor), tensors) for executor in executors}
    outcome.samples += 1

    def is_excused(executor):
        excuse = excuse_for(name, mode, number, executor)
        if excuse is None or differs(amended(excuse, results[executor], want)):
            return False
        reference = excuse.is_shared and _reference(function, tensors, mode)
        return not excuse.is_shared or bool(reference and differs(_observe(reference, tensors)))

    differences = {executor: found for executor, got in results.items() if (found := differs(got))}
    faults = [f"{executor}: {found}" for executor, found in differences.items() if not is_excused(executor)]
    outcome.excused += len(faults) < len(differences)
    return faults


def _is_statistic(name, tensor, sample):
    """Autograd refuses running statistics that ask for a gradient."""
    if "batch_norm" not in name and "instance_norm" not in name:
        return False
    first = 0 if name.startswith("nn.") else 2
    statistics = [*sample.args[first : first + 2], sample.kwargs.get("running_mean"), sample.kwargs.get("running_var")]
    return any(isinstance(each, torch.Tensor) and each.data_ptr() == tensor.data_ptr() for each in statistics)
