"""`fxlower.compile`, and what `fxlower.stats` says of it."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fxlower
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


@pytest.mark.parametrize("first", [(3, 3), (1, 1)])
def test_its_methods_gain_and_no_size_compiles_again(models, first):
    eager, model = models
    for shape in (first, (1, 5), (4, 1), (1, 1), (2, 9)):
        x = torch.randn(*shape, 64)
        assert_close(model.encode(x), eager(x))
    stats = fxlower.stats(model)
    assert (stats.calls, stats.model_calls, len(stats.graphs), stats.recompiles) == (5, 5, 1, [])
    assert type(model) is Encoder
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights_compiled(models, duplicate):
    (eager, model), x = models, torch.randn(2, 3, 64)
    expected, twin = model(x), duplicate(model)
    for each in (twin, eager):
        each.body[0].weight.mul_(2)
    assert_close([twin(x), twin.body(x), model(x)], [eager(x), eager.body(x), expected])
    assert [fxlower.stats(each).calls for each in (twin, model)] == [2, 2]
    assert twin.state_dict().keys() == eager.state_dict().keys()


def test_hooks_run_once_and_a_second_compile_replaces_the_first(models):
    (eager, model), x, seen = models, torch.randn(2, 3, 64), []
    model.register_forward_hook(lambda *_: seen.append("model"))
    exact = model(x)
    fxlower.compile(model, precision="int8")
    assert 0 < (model(x) - exact).norm() < 0.05 * exact.norm()
    fxlower.compile(model, precision="int8", keep_exact=["body.0"])
    assert_close([model(x), model.body(x)], [exact, eager.body(x)])
    assert seen == ["model"] * 3


def test_each_model_has_its_own_limit():
    for width in range(2, 4 + torch._dynamo.config.recompile_limit):
        model = fxlower.compile(nn.Sequential(nn.Linear(width, 2)).requires_grad_(False), executor="numpy")
        model(torch.ones(2, width))
        assert fxlower.stats(model).calls == 1


def test_a_dropped_model_is_freed():
    model = fxlower.compile(Encoder())
    model.encode(torch.ones(2, 3, 64))
    weight = weakref.ref(model.body[0].weight)
    del model
    gc.collect()
    assert weight() is None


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
