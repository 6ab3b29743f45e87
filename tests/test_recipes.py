"""Each recipe of the manual runs compiled, with no warning of a fallback, and gives eager's result."""

import re
from pathlib import Path

import pytest
import torch

import fxlower

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
RECIPES = dict(re.findall(r"^## (.*?)\n.*?^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL))
ALWAYS = {"sentence-transformers", "Training with peft and the Trainer"}


def with_one_layer(model):
    for name, layers in list(model.named_modules()):
        if isinstance(layers, torch.nn.ModuleList) and name.rpartition(".")[2] in ("layer", "h"):
            del layers[1:]
    return model


@pytest.mark.filterwarnings("error::fxlower.FallbackWarning")
@pytest.mark.parametrize(
    "title", [pytest.param(each, marks=[] if each in ALWAYS else pytest.mark.optional) for each in RECIPES]
)
def test_a_recipe(title, monkeypatch, tmp_path):
    def run(compile):
        torch.manual_seed(0)
        monkeypatch.setattr(fxlower, "compile", lambda model, **options: compile(with_one_layer(model), **options))
        exec(RECIPES[title], names := {})
        return names

    monkeypatch.chdir(tmp_path)
    compiled, eager = run(fxlower.compile), run(lambda model, **options: model)
    torch.testing.assert_close(compiled["result"], eager["result"], rtol=1e-4, atol=1e-4)
    stats = fxlower.stats(compiled["model"])
    assert stats.calls >= stats.model_calls > 0
    assert title == "generate" or stats.recompiles == []
