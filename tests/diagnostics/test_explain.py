import inspect
import json
import logging
import re
import sys

import pytest
import torch
from torch import nn

import fxlower
from fxlower.__main__ import main
from fxlower.executors.choice import executor_named
from fxlower.runtime import cache

HOSTILE = '<script>"[bold]\\N&lt;\x1b[2J'


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.ModuleDict({"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)})
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.body["second"](self.body["first"](x).relu()) + x
        torch._dynamo.graph_break()
        return torch.linalg.eigvalsh(x.mT @ x)


@pytest.fixture
def explained(executor):
    model, x = Broken().requires_grad_(False), torch.randn(2, 3, 4)
    torch._dynamo.mark_dynamic(x, 0)
    return model, fxlower.explain(model, executor=executor)(x)


def test_the_report(explained, executor):
    model, report = explained
    first, second = report.graphs
    start = inspect.getsourcelines(Broken.forward)[1]
    assert model.calls == 1
    assert [(each.file, each.line) for each in report.graph_breaks] == [(__file__, start + 3)]
    assert [(each.op, each.file, each.line) for each in report.fallbacks] == [
        ("aten._linalg_eigh.default", __file__, start + 4)
    ]
    assert re.fullmatch(r"f32\[s\d+,3,4\]", first.inputs["x"])
    assert first.outputs[0] == first.inputs["x"]
    assert (first.aten_ops["aten.addmm.default"], first.core_ops["matmul"]) == (2, 2)
    assert first.steps == {executor: 1}
    assert second.steps["aten._linalg_eigh.default"] == 1
    assert "sink_reshape" in first.rewrites_applied
    assert "sink_reshape: other_operands_span_kept_axes" in first.rewrites_declined
    assert list(first.compile_seconds) == [
        "interpret",
        "refine",
        "simplify",
        "precision",
        "prepare",
        "legalise",
        "specialise",
        "generate",
        "load",
    ]
    assert {"body.first", "body.second"} <= {each.module for each in first.step_times}
    assert json.loads(json.dumps(report.to_dict()))["graphs"][0]["core_ops"] == first.core_ops
    assert str(report).startswith("2 graph(s), 1 graph break(s), 1 fallback(s)")
    assert report.to_dot(1).count("style=filled") == 1


def test_explaining_often_keeps_compiling():
    def fn(x):
        return x.sin()

    assert all(fxlower.explain(fn, executor="numpy")(torch.ones(2)).graphs for _ in range(10))


def test_a_function_that_dynamo_gives_up_on_is_reported():
    def looping(x):
        for _ in range(2):
            x = x.sin()
            print(end="")
        return x

    (given_up,) = fxlower.explain(looping)(torch.ones(2)).graph_breaks
    assert given_up.reason.startswith("all of looping runs in eager")
    assert given_up.line == inspect.getsourcelines(looping)[1] + 3


def test_the_users_names_stay_text():
    model = nn.Sequential()
    model.add_module(HOSTILE.replace("\\N", "").replace("\x1b", ""), nn.Linear(2, 2))
    with torch.no_grad():
        report = fxlower.explain(model, executor="numpy")(torch.ones(1, 2))
    assert '<script>"[bold]' in str(report)
    assert "<script>" not in report._repr_html_()
    assert '<script>\\"[bold]&amp;lt;' in report.to_dot()


def test_control_characters_are_spelled_out():
    report = fxlower.Report([], [fxlower.diagnostics.report.GraphBreak(HOSTILE, "file", 1)])
    assert "\\x1b[2J" in str(report)
    assert "\x1b" not in str(report)


def test_the_dump_has_every_stage(executor, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FXLOWER_DUMP", str(tmp_path))
    with caplog.at_level(logging.DEBUG, "fxlower"):
        torch.compile(lambda x: x.sin() + 1, backend="fxlower", options={"executor": executor})(torch.ones(3))
    names = [path.name[3:] for path in sorted(tmp_path.glob("*/*"))]
    assert names[:8] == [
        "aten.py",
        "interpret.txt",
        "refine.txt",
        "simplify.txt",
        "precision.txt",
        "prepare.txt",
        "legalise.txt",
        "specialise.txt",
    ]
    wanted = {"numpy": [], "onnx": [".onnx"], "native": ["schedule.txt", ".ll"]}[executor]
    assert all(any(name.endswith(suffix) for name in names) for suffix in wanted)
    assert "refine took" in caplog.text


def test_the_dump_takes_strided_inputs_as_a_backward_pass_has_them(executor, tmp_path, monkeypatch):
    monkeypatch.setenv("FXLOWER_DUMP", str(tmp_path))
    x = torch.randn(3, 8)[:, ::2].requires_grad_()
    torch.compile(lambda x: x.sin(), backend="fxlower", options={"executor": executor})(x).sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    forward, backward = (path.read_text() for path in sorted(tmp_path.glob("*/*-prepare.txt")))
    assert "as_strided" in forward
    assert "as_strided" in backward


def test_the_command_shows_the_set_up_and_clears_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FXLOWER_CACHE_DIR", str(tmp_path))
    cache.store("0" * 64, b"code")
    assert cache.size()
    monkeypatch.setattr(sys, "argv", ["fxlower", "--clear-cache"])
    main()
    shown = capsys.readouterr().out
    assert all(part in shown for part in (torch.__version__.split("+")[0], str(tmp_path), executor_named("auto").name))
    assert not cache.size()


def test_it_times_a_call_beside_eager_and_says_when_nothing_was_compiled():
    report = fxlower.explain(torch.sin)(torch.ones(3))
    assert min(report.graphs[0].seconds, report.graphs[0].eager_seconds) > 0
    assert "in eager" in str(report)
    assert "Nothing was compiled" not in str(report)
    assert "Nothing was compiled" in str(fxlower.explain(lambda x: x)(3))
