"""`fxlower.compile`, and what `fxlower.stats` says of it."""

import contextvars
import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxlower
from fxlower.dynamo.models import tracer_of
from tests.entries import Calls
from tests.models import zoo

pytestmark = pytest.mark.filterwarnings("error::fxlower.FallbackWarning")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.GELU())

    def forward(self, x, scale=2):
        return self.body(x).sum(1) * scale

    @torch.no_grad()
    def encode(self, x):
        return self.forward(x)


@pytest.fixture
def models():
    eager = Encoder().requires_grad_(False)
    return eager, fxlower.compile(copy.deepcopy(eager))


def graphs_of_torch_compile(model, calls):
    graphs = []
    compiled = torch.compile(model, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for args in calls:
        compiled(*args)
    return len(graphs)


@pytest.mark.parametrize("first", [(3, 3), (1, 1)])
def test_its_methods_gain_and_it_compiles_no_more_often_than_torch_compile(models, first):
    eager, model = models
    calls = [(torch.randn(*shape, 64),) for shape in (first, (1, 5), (4, 1), (0, 2), (2, 9), (5, 3))]
    assert_close([model.encode(*args) for args in calls], [eager(*args) for args in calls])
    stats = fxlower.stats(model)
    assert (stats.calls, stats.model_calls, stats.eager_calls) == (6, 6, 0)
    assert len(stats.graphs) <= graphs_of_torch_compile(eager, calls)
    assert type(model) is Encoder
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)


SIZES_OF_0_AND_1 = {
    "a squeeze": (lambda x: x.squeeze(0) * 2, [(3, 4)], [(1, 4)]),
    "a broadcast": (torch.add, [(3, 4), (3, 4)], [(3, 4), (1, 4)]),
    "a branch": (lambda x: x.mean(0) if x.numel() > 0 else torch.zeros(4), [(3, 4)], [(0, 4)]),
    "one mask for all heads": (
        lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask),
        [(2, 3, 5, 8), (2, 1, 5, 5)],
    ),
    "an empty sequence": (F.relu, [(1, 0, 16)]),
}


@pytest.mark.parametrize("name", SIZES_OF_0_AND_1)
def test_sizes_of_0_and_1_mean_what_they_do_in_eager(name):
    function, *calls = SIZES_OF_0_AND_1[name]
    model = fxlower.compile(Calls(function))
    for shapes in calls:
        args = list(map(torch.randn, shapes))
        assert_close(model(*args), function(*args))
    assert fxlower.stats(model).calls == len(calls)


def test_a_float_argument_is_a_symbol_and_an_attribute_becomes_one():
    model, x = Calls(None), torch.ones(4)
    model.forward = lambda x, temperature: x / temperature + model.shift
    model.shift = 0.5
    fxlower.compile(model)
    assert_close([model(x, step * 0.3) for step in range(1, 5)], [x / (step * 0.3) + 0.5 for step in range(1, 5)])
    assert len(fxlower.stats(model).graphs) == 1
    for model.shift in (1.5, 2.5, 3.5):
        assert_close(model(x, 2.0), x / 2 + model.shift)
    assert len(fxlower.stats(model).graphs) == 2


def sequential():
    return nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 8))


def with_a_parametrized_part():
    model = sequential()
    nn.utils.parametrizations.weight_norm(model[1])
    return model


KINDS = {
    "plain": sequential,
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "with a parametrized part": with_a_parametrized_part,
    "GraphModule": lambda: torch.fx.symbolic_trace(sequential()),
    "with a GraphModule part": lambda: nn.Sequential(torch.fx.symbolic_trace(sequential())),
}


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    ("kind", "duplicate"),
    [(kind, copy.deepcopy) for kind in KINDS] + [(kind, unpickled) for kind in KINDS if "parametrized" not in kind],
)
@torch.no_grad()
def test_a_copy_runs_its_own_weights_compiled(kind, duplicate):
    eager, x = KINDS[kind](), torch.randn(2, 8)
    model = fxlower.compile(copy.deepcopy(eager))
    expected, twin = model(x), duplicate(model)
    for each in (*twin.parameters(), *eager.parameters()):
        each.mul_(2)
    assert_close([twin(x), model(x), duplicate(twin)(x)], [eager(x), expected, eager(x)])
    assert [fxlower.stats(each).calls for each in (twin, model)] == [1, 2]
    assert twin.state_dict().keys() == eager.state_dict().keys()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
def test_the_parts_of_a_copy_are_compiled(models, duplicate):
    (eager, model), x = models, torch.randn(2, 3, 64)
    assert_close((twin := duplicate(model)).body(x), eager.body(x))
    assert [fxlower.stats(each).calls for each in (twin, model)] == [1, 0]


def test_a_shallow_copy_runs_itself():
    model, x = fxlower.compile(Calls(torch.sin)), torch.zeros(3)
    twin = copy.copy(model)
    twin.function = torch.cos
    assert_close([model(x), twin(x)], [x.sin(), x.cos()])
    assert fxlower.stats(twin).calls == 1


@pytest.mark.parametrize("release", [2, 3])
@torch.no_grad()
def test_a_model_that_a_release_pickled_opens_compiled(release):
    """The files are never written again. Each has a model in int8, an input, and eager's answer."""
    model, x, answer = torch.load(Path(__file__).parent / "fixtures" / f"compiled{release}.pt", weights_only=False)
    assert 0 < (model(x) - answer).norm() < 0.05 * answer.norm()
    assert fxlower.stats(model).calls == 1


@torch.no_grad()
def test_lazy_modules_get_their_sizes_in_eager():
    model, x = fxlower.compile(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).eval()), torch.randn(3, 8)
    assert_close(model(x), model(x))
    assert (fxlower.stats(model).calls, fxlower.stats(model).eager_calls) == (1, 1)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release of torch has no TorchScript")
@pytest.mark.parametrize("wrap", [nn.Sequential, lambda scripted: scripted], ids=["a part", "the model"])
@torch.no_grad()
def test_scripted_modules_run_and_are_reported(wrap):
    eager, x = sequential(), torch.randn(3, 8)
    model = fxlower.compile(wrap(torch.jit.script(eager)))
    assert_close([model(x), copy.deepcopy(model)(x)], [eager(x)] * 2)
    assert fxlower.stats(model).eager_calls == 1


@torch.no_grad()
def test_other_tracers_see_the_model_itself():
    eager, x = sequential(), torch.randn(3, 8)
    model = fxlower.compile(copy.deepcopy(eager))
    traced = [torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(model), torch.vmap(model)]
    traced += [make_fx(model)(x), torch.compile(model, backend="eager", fullgraph=True)]
    assert_close([each(x) for each in traced], [eager(x)] * len(traced))
    assert fxlower.stats(model).model_calls == 0


@torch.no_grad()
def test_explain_takes_the_models_options(models):
    model, x = fxlower.compile(models[1], precision="int8"), torch.randn(2, 3, 64)
    for each in (model, model.encode):
        assert fxlower.explain(each)(x).graphs[0].precision.name == "int8"
    assert fxlower.explain(model, precision="exact")(x).graphs[0].precision is None


def test_a_hook_that_is_added_later_runs(models):
    (eager, model), x = models, torch.randn(2, 3, 64)
    model(x)
    with model.body[0].register_forward_hook(lambda module, args, y: y * 0):
        assert not model(x).any()
    assert_close(model(x), eager(x))
    assert len(fxlower.stats(model).graphs) == fxlower.stats(model).calls - 1 == 2


HOOKS = {
    "register_forward_hook": {},
    "register_forward_pre_hook": {"with_kwargs": True},
    "register_full_backward_hook": {},
    "register_full_backward_pre_hook": {},
}


@pytest.mark.parametrize("register", HOOKS)
@pytest.mark.parametrize("is_on_a_twin", [False, True])
def test_a_later_hook_of_any_kind_is_seen_on_a_part_or_on_its_replacement(register, is_on_a_twin):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(3, 4, requires_grad=True)
    fxlower.compile(model, executor="numpy")
    expected, seen = model(x), []
    assert [each.calls for each in fxlower.stats(model).graphs] == [1]
    if is_on_a_twin:
        model[1] = nn.Tanh()
    with getattr(model[1], register)(lambda *_: seen.append(register), **HOOKS[register]), torch.enable_grad():
        model(x).sum().backward()
    assert_close(model(x), expected)
    assert seen == [register]


def test_calls_leak_nothing(models):
    (_, model), x = models, torch.ones(2, 3, 64)
    model(x)
    before = len(contextvars.copy_context())
    for _ in range(20):
        model(x)
    assert len(contextvars.copy_context()) == before


@pytest.mark.parametrize("route", [fxlower.compile, fxlower.lower])
def test_it_runs_compiled_while_another_thread_compiles(models, route):
    (_, model), x = models, torch.ones(2, 3, 64)
    model(x)
    source = nn.Sequential(nn.Linear(8, 8), nn.Softplus(), nn.GLU())
    source = torch.export.export(source, (torch.ones(3, 8),)) if route is fxlower.lower else source
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: route(source)(torch.ones(3, 8)))
        while not wait([other], 0.002).done:
            model(x)
    assert other.result() is not None
    assert fxlower.stats(model).calls == fxlower.stats(model).model_calls > 2
    assert len(fxlower.stats(model).graphs) == 1


def test_compiled_calls_leave_no_mark_on_what_another_thread_lowers(monkeypatch):
    @torch.compiler.disable  # As Dynamo does to each compiled graph.
    def serve():
        return str(torch.fx.traceback.get_current_meta().get("custom"))

    marks = []
    program, create = torch.export.export(nn.Softplus(), (torch.ones(3),)), torch.fx.Graph.create_node

    def create_beside_a_call(*args, **kwargs):
        if torch.compiler.is_exporting():
            marks.append(pool.submit(serve).result())
        return create(*args, **kwargs)

    monkeypatch.setattr(torch.fx.Graph, "create_node", create_beside_a_call)
    with ThreadPoolExecutor(1) as pool:
        fxlower.lower(program)
    assert marks
    assert not any("serve" in each for each in marks)


def test_a_bad_input_raises_eagers_error_and_changes_nothing(models):
    eager, model = models
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        model(torch.ones(2, 3, 5))
    assert_close(model(x := torch.ones(2, 3, 64)), eager(x))
    assert fxlower.stats(model).calls == 1


@torch.library.custom_op("fxlower_tests::untraceable", mutates_args=())
def untraceable(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@untraceable.register_fake
def _(x):
    raise RuntimeError("a faulty fake")


def test_what_dynamo_fails_on_runs_in_eager_with_a_warning():
    model = fxlower.compile(Calls(untraceable))
    with pytest.warns(fxlower.FallbackWarning, match="Dynamo cannot trace Calls.forward"):
        assert model(torch.zeros(2)).tolist() == [1, 1]
    assert "cannot trace" in fxlower.stats(model).graph_breaks[0].reason


def test_stats_show_graph_breaks():
    def function(x):
        return x.sin() if (x + 1).sum() > 0 else x

    model = fxlower.compile(Calls(function))
    model(torch.ones(2))
    assert (found := fxlower.stats(model).graph_breaks[0]).line == function.__code__.co_firstlineno + 1
    assert found in fxlower.stats().graph_breaks
    assert f"graph break at {__file__}" in str(fxlower.stats(model))


def test_generate_takes_few_graphs():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = fxlower.compile(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=99)).eval())
    for length in (7, 23, 9):
        model.generate(torch.arange(3, 3 + length)[None], min_new_tokens=4, max_new_tokens=4)
    stats = fxlower.stats(model)
    assert (len(stats.graphs), stats.graph_breaks, stats.calls) == (2, [], 12)


def test_hooks_run_once_and_a_second_compile_replaces_the_first(models):
    (eager, model), x, seen = models, torch.randn(2, 3, 64), []
    model.register_forward_hook(lambda *_: seen.append("model"))
    exact = model(x)
    fxlower.compile(model, precision="int8")
    assert 0 < (model(x) - exact).norm() < 0.05 * exact.norm()
    fxlower.compile(model, precision="int8", keep_exact=["body.0"])
    assert_close([model(x), model.body(x)], [exact, eager.body(x)])
    assert seen == ["model"] * 3


def test_each_model_has_its_own_limits():
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=2):
        for width in range(2, 6):
            model = fxlower.compile(nn.Sequential(nn.Linear(width, 2)).requires_grad_(False), executor="numpy")
            model(torch.ones(2, width))
            assert fxlower.stats(model).calls == 1


def test_a_dropped_model_is_freed_with_its_code_and_so_is_a_replaced_part():
    model = fxlower.compile(Encoder())
    model.encode(torch.ones(2, 3, 64))
    part, code = weakref.ref(model.body), weakref.ref(tracer_of(model)._functions[0])
    model.body = nn.Identity()
    gc.collect()
    assert (part() is None, code() is None) == (True, False)
    del model
    gc.collect()
    assert code() is None


def test_an_encoder_decoder_runs_wholly_compiled_and_can_be_saved(tmp_path):
    eager = zoo.build(transformers.AutoModelForSeq2SeqLM, "t5", **zoo.T5, decoder_start_token_id=0)
    model, graphs = fxlower.compile(copy.deepcopy(eager)), set()
    for batch, length in (2, 7), (3, 9):
        ids, mask = zoo.padded_tokens(batch, length)
        how = {"attention_mask": mask, "min_new_tokens": 4, "max_new_tokens": 4}
        assert torch.equal(model.generate(ids, **how), eager.generate(ids, **how))
        graphs.add(len(fxlower.stats(model).graphs))
    assert len(graphs) == 1
    assert fxlower.stats(model).calls == fxlower.stats(model).model_calls == 2 * (1 + 4)
    model.save_pretrained(tmp_path)
    assert_close(type(eager).from_pretrained(tmp_path).state_dict(), eager.state_dict())


def test_stats_name_recompiles_and_fallbacks(models):
    _, model = models
    assert "compiled nothing" in str(fxlower.stats(model))
    for dtype in (torch.float32, torch.float64):
        model.to(dtype)(torch.ones(2, 3, 64, dtype=dtype))
    (reason,) = fxlower.stats(model).recompiles
    assert "dtype mismatch" in reason
    assert reason in str(fxlower.stats(model))
    with pytest.warns(fxlower.FallbackWarning):
        torch.compile(lambda x: torch.linalg.eigvalsh(x) + 1, backend="fxlower")(torch.eye(3))
    assert fxlower.stats().graphs[-1].calls == 1
    assert "eigh" in fxlower.stats().fallbacks[-1]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="not a function"):
        fxlower.compile(lambda x: x)
    with pytest.raises(ValueError, match="precison"):
        fxlower.compile(Encoder(), precison="int8")
    with pytest.raises(ValueError, match="was not given to"):
        fxlower.stats(Encoder())


def test_ordinary_training_gives_no_warning():
    eager = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Dropout(0.3), nn.RReLU().eval())
    model, x = fxlower.compile(copy.deepcopy(eager)), torch.randn(5, 8)
    for each in (model, eager):
        torch.manual_seed(0)
        each(x).square().sum().backward()
    assert_close(*([each.grad for each in one.parameters()] for one in (model, eager)))
    assert [text.split(".")[1] for text in fxlower.stats(model).fallbacks] == ["bernoulli"]


def in_windows(x):
    """Pads the last two axes to whole windows and halves them, again and again."""
    for _ in range(4):
        x = F.pad(x, (0, (7 - x.shape[2] % 7) % 7, 0, (7 - x.shape[1] % 7) % 7))[:, ::2, ::2]
        x = x + x.flatten(1).mean(1)[:, None, None]
    return x


def test_sizes_that_get_tangled_are_fixed_and_others_are_not():
    model = fxlower.compile(Calls(in_windows))
    for shape, graphs in [((2, 90, 100), 1), ((3, 90, 100), 1), ((3, 80, 100), 2)]:
        assert_close(model(x := torch.randn(shape)), in_windows(x))
        assert len(fxlower.stats(model).graphs) == graphs
