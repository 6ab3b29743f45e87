"""The examples run as a user would run them, on their pretrained models, and compile with no fallback."""

import io
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM

from fxlower.runtime.steps import LoadedPlan

pytestmark = pytest.mark.filterwarnings("error::fxlower.FallbackWarning")

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    calls, original = [], LoadedPlan.__call__
    monkeypatch.setattr(LoadedPlan, "__call__", lambda *args: calls.append(None) or original(*args))

    def run(name, *arguments, typed="", runs=True):
        calls.clear()
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert calls or not runs, "fxlower did not run"
        return capsys.readouterr().out

    return run


def test_demo(run):
    assert float(re.search(r"largest difference\s+(\S+)", run("demo.py"))[1]) < 1e-4


def test_embeddings(run):
    assert "Tomato" in run("embeddings.py", "What grows in a garden?", "--precision", "int8").splitlines()[0]


def test_classify(run, tmp_path):
    Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).save(tmp_path / "picture.png")
    assert len(re.findall(r"\d\.\d%  \w", run("classify.py", tmp_path / "picture.png"))) == 3


def test_chat(run, monkeypatch):
    """With one of the model's 30 layers, since tracing them all takes minutes. It babbles, but as in eager."""
    load = partial(AutoModelForCausalLM.from_pretrained, num_hidden_layers=1, dtype=torch.float32)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load)
    answer = run("chat.py", typed="Hello!\n")
    with torch.compiler.set_stance("force_eager"):
        assert run("chat.py", typed="Hello!\n", runs=False) == answer
