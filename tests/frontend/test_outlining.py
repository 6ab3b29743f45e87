"""A repeated block is traced once, and the whole still gives eager's answer."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import fxlower
from fxlower.frontend.capture import aot
from tests.models import zoo
from tests.support import Compiled, assert_like_eager


@pytest.fixture
def kinds(monkeypatch):
    """The blocks that AOTAutograd is given."""
    traced, trace = [], aot._trace_block
    monkeypatch.setattr(aot, "_trace_block", lambda module, *rest: traced.append(module) or trace(module, *rest))
    return traced


class Block(nn.Module):
    def __init__(self, end=lambda x, y: x + y, shift=0.0):
        super().__init__()
        self.inward, self.outward, self.end, self.shift = nn.Linear(64, 64), nn.Linear(64, 64), end, shift

    def forward(self, x):
        return self.end(x, self.outward(F.gelu(self.inward(x.tanh())).clamp(min=self.shift)).sin())


def stack(count=4, **how):
    return nn.Sequential(*(Block(**how) for _ in range(count)))


def compiled(model, executor="numpy", **options):
    return Compiled(model, executor, uses_cache=False, **options)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_inference(kinds, executor, dynamic):
    model = stack()
    run = compiled(model, executor, dynamic=dynamic)
    assert_like_eager(model, torch.randn(3, 5, 64), compiled=run)
    assert len(kinds) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_with_dropout(kinds, dynamic):
    model, x = stack(end=lambda x, y: x + F.dropout(y, 0.5)), torch.randn(3, 5, 64)

    def outcome(run):
        torch.manual_seed(1)
        y = run(x)
        return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))

    assert_close(outcome(compiled(model, dynamic=dynamic, fallback=True)), outcome(model), rtol=1e-4, atol=1e-4)
    assert len(kinds) == 1 or dynamic  # There each block's rate is a symbol of its own.


@torch.no_grad()
def test_blocks_that_differ_in_a_number_are_apart(kinds):
    model = nn.Sequential(*(Block(lambda x, y: y, shift) for shift in (0.5, 0.25) * 2))
    assert_like_eager(model, torch.randn(3, 64), compiled=compiled(model))
    assert len(kinds) == 2


ENDS = {
    "its input, written": lambda x, y: x.add_(y),
    "a view of its input": lambda x, y: x.copy_(y)[:],
    "a piece of a temporary": lambda x, y: torch.cat([x, y], 1)[:, 32:96],
    "a transposed temporary": lambda x, y: (x + y).T.contiguous().T,
    "after a write to its input": lambda x, y: x.mul_(y) + 1,
    "a dropout that does nothing": lambda x, y: F.dropout(x.mul_(y), training=False),
}


@pytest.mark.parametrize("end", ENDS)
@torch.no_grad()
def test_writes_and_views(end):
    model = stack(end=ENDS[end])
    assert_like_eager(model, torch.randn(3, 64), compiled=compiled(model))


def test_a_block_under_another_mode_is_not_taken_for_the_others():
    model, x = stack(6), torch.randn(3, 64)

    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            x = model[1](model[0](x))
        with torch.no_grad():
            x = model[3](model[2](x))
        return model[5](model[4](x))

    compiled(run)(x).sum().backward()
    assert [each.inward.weight.grad is None for each in model] == [True] * 4 + [False] * 2
    assert_close(compiled(run)(x), run(x), rtol=0.02, atol=0.02)


@torch.no_grad()
def test_each_copy_knows_its_own_module():
    model = stack()
    layers = fxlower.explain(model, precision="int8")(torch.randn(3, 64)).graphs[0].precision.layers
    assert {each.module for each in layers} == {f"{n}.{name}" for n in range(4) for name in ("inward", "outward")}


@pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")
@torch.no_grad()
def test_a_call_that_pytorch_must_run_still_can(kinds):
    model = stack()

    def run(x, y):
        return model(x.add_(1) * y)

    function, whole = compiled(run, fallback=True, may_refuse=True), torch.randn(6, 64)
    for other in (whole[3:], whole[2:5]):
        assert_like_eager(run, whole[:3], other, compiled=function)
    assert (len(kinds), function.runs) == (1, 1)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_decoders_layers_are_of_one_kind_in_each_graph(cache, kinds, tmp_path, monkeypatch):
    monkeypatch.setenv("FXLOWER_CACHE_DIR", str(tmp_path))
    model = zoo.build(transformers.AutoModelForCausalLM, "llama", **zoo.TEXT | {"num_hidden_layers": 4})
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": cache, "disable_compile": True}
    expected = model.generate(prompt := torch.tensor([[5, 6, 7]]), **settings)
    assert_close(fxlower.compile(model).generate(prompt, **settings), expected)
    layers = [each for each in kinds if "scaled_dot_product_attention" in each.code]
    assert len(fxlower.stats(model).graphs) == 2
    assert len(layers) == (2 if cache == "dynamic" else 1)  # For the prompt, each returns its own counter.
