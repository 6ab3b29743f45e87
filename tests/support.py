"""What the tests share: compiling with proof that fxlower ran, and comparing all that a caller can see with eager."""

import copy
import resource

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from fxlower.adapter.fallbacks import fallbacks_of
from fxlower.adapter.tensors import TENSORS
from fxlower.dynamo.compilation import compile_captured
from fxlower.executors.choice import executor_named
from fxlower.executors.native import executor as native
from fxlower.ir import Builder, parse_type
from fxlower.ops import Tensor
from fxlower.options import Options
from fxlower.pipeline.stages import PORTABLE, Settings, run_stages
from fxlower.planning.plans import Planner
from fxlower.runtime.steps import LoadedPlan, Surroundings
from fxlower.verification import function_of

EXECUTORS = ["numpy", "onnx", *(["native"] if native.available() else [])]


class Compiled:
    """`torch.compile` with fxlower. A call fails unless it ran a compiled graph. Fallbacks are errors by default."""

    def __init__(
        self,
        fn,
        executor="numpy",
        *,
        dynamic=None,
        fullgraph=True,
        fallback=False,
        may_refuse=False,
        uses_cache=True,
        **options,
    ):
        self.graphs = []
        """The pipeline's record of each aten graph, forward or backward."""
        self.runs = 0
        self.refusals, self._may_refuse = [], may_refuse
        chosen = Options.parse({"executor": executor, "fallback": fallback, **options})

        def count(compiled):
            self.graphs.append(compiled)
            function = function_of(compiled)

            def run(args):
                self.runs += 1
                return function(args)

            return run

        def backend(module, examples):
            return compile_captured(module, examples, chosen, count, self.refusals.append, uses_cache=uses_cache)

        self._fn = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=fullgraph)

    def __call__(self, *args, **kwargs):
        before = self.runs
        result = self._fn(*args, **kwargs)
        assert self.runs > before or self._may_refuse, "fxlower did not run"
        return result

    @property
    def op_names(self):
        return [node.op.name for compiled in self.graphs for node in compiled.graph.nodes]

    @property
    def fallbacks(self):
        return [each.op for compiled in self.graphs for each in fallbacks_of(compiled.graph)]


def _observe(fn, args):
    torch.manual_seed(0)
    results = tree_leaves(fn(*args))
    tensors = [leaf for leaf in results + tree_leaves(args) if isinstance(leaf, torch.Tensor)]
    plain = [t for t in tensors if t.layout is torch.strided and t.numel()]
    storages = [t.untyped_storage().data_ptr() for t in plain]
    layout = {
        "strides": [[stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1] for t in plain],
        "aliasing": [storages.index(each) for each in storages],
        "kinds": [type(leaf) for leaf in results],
    }
    return [leaf for leaf in results + tensors if leaf is not None], layout


def clone_inputs(args):
    """Keeps strides, offsets and the sharing of memory."""
    detached = tree_map(
        lambda x: x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x, args
    )
    return copy.deepcopy(detached)


def assert_like_eager(fn, *args, executor="numpy", rtol=None, atol=None, compiled=None, **how):
    """Compares values, dtypes, strides, aliasing and mutated inputs. Returns the `Compiled`, to pass in again."""
    compiled = compiled or Compiled(fn, executor, **how)
    want, want_layout = _observe(fn, clone_inputs(args))
    got, got_layout = _observe(compiled, clone_inputs(args))
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
    assert got_layout == want_layout
    return compiled


def pages_touched(run, *args):
    """Of those that had never been: the system maps each when it is first read or written."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    run(*args)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def aten_graph(fn, *examples, metadata=False):
    """An aten-level graph for `fxlower.lower`. Python-level sizes are baked in, as the examples have them."""
    module = make_fx(fn)(*examples)
    if not metadata:
        for node in module.graph.nodes:
            node.meta.clear()
    return module


def fx_graph(build):
    """A graph without metadata, of the aten ops that `build` calls on its arguments."""
    return torch.fx.symbolic_trace(build)


def core_graph(build, *types):
    """The core graph that `build` makes of one `ops.Tensor` for each type."""
    builder = Builder()
    inputs = [Tensor(builder, builder.input(parse_type(text, builder.sizes), f"x{n}")) for n, text in enumerate(types)]
    return builder.finish(each.value for each in tree_leaves(build(*inputs)))


def run_core(graph, *tensors, executor="numpy", **sizes):
    """Runs a core graph with no rewrites: composites are expanded where they must be, and that is all."""
    chosen = executor_named(executor)
    plan = Planner(chosen).plan(run_stages(graph, Settings(chosen, fuel=0)))
    return LoadedPlan(plan, Surroundings(TENSORS, ()))(tensors, sizes)


def op_names(graph):
    return [node.op.name for node in graph.nodes if node.op.name != "constant"]


def optimise(graph, observer):
    return run_stages(graph, Settings(executor_named("numpy"), observer), PORTABLE)
