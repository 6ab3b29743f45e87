"""Massive activations, and rounding that is fitted to samples."""

import re

import pytest
import torch
from torch import nn

import fxlower
from fxlower.calibration import rounding
from fxlower.calibration.sensitivity import most_sensitive
from fxlower.ops.weight_formats import Grid
from fxlower.programs import calibrating
from tests.entries import ENTRIES, exported, through
from tests.frontend.aten.test_experts import WIDTH, Mixture
from tests.programs.models import Transcriber


def error_of(run, model, x):
    with torch.no_grad():
        return float((run(x) - model(x)).norm() / model(x).norm())


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("massive", [[0], [3, 4, 30, 99], range(100)])
@torch.no_grad()
def test_a_massive_activation_leaves_the_rest_of_its_row_intact(massive, entry):
    model, x = nn.Linear(2048, 48, bias=False), torch.randn(100, 2048)
    x[list(massive), 77] = 3000
    model.weight[:, 64:128] = 0  # So that the result is made of the rest.
    run = through(entry, model, x, precision="int8")
    errors = (run(x) - model(x)).norm(dim=1) / model(x).norm(dim=1)
    assert errors.max() < 0.03
    assert run(x[2:5]).equal(run(x)[2:5])


def correlated(rows, mixing):
    return torch.randn(rows, len(mixing)) @ mixing + 0.05 * torch.randn(rows, mixing.shape[1])


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_calibration_lowers_the_error_on_other_data(precision, tmp_path, monkeypatch):
    model, mixing = nn.Sequential(nn.Linear(600, 256), nn.ReLU(), nn.Linear(256, 256)), torch.randn(20, 600)
    graph, samples = exported(model, correlated(4, mixing)), [(correlated(n, mixing),) for n in (300, 500)]
    plain, fitted = (fxlower.lower(graph, precision=precision, calibration=each) for each in (None, samples))
    fitted.save(tmp_path / "one.fxl")
    x, loaded = correlated(50, mixing), fxlower.load(tmp_path / "one.fxl")
    assert error_of(fitted.run, model, x) < (0.5 if precision == "int4" else 0.9) * error_of(plain.run, model, x)
    assert loaded.run(x).equal(fitted.run(x))
    monkeypatch.setattr(calibrating, "MOST_MOMENT_BYTES", 0)
    fxlower.lower(graph, precision=precision, calibration=samples).save(tmp_path / "two.fxl")
    assert (tmp_path / "one.fxl").read_bytes() == (tmp_path / "two.fxl").read_bytes()


def test_a_function_needs_no_samples_of_its_own():
    model, other, x = nn.Linear(128, 256), nn.Linear(128, 256), torch.randn(300, 128)
    functions, calls = {"sampled": model, "other": other}, [("sampled", (x,)), ("other", (x,))]
    program = fxlower.lower(functions, examples=calls, calibration=calls[:1], precision="int4")
    assert all(0.01 < error_of(program[name].run, each, x) < 0.1 for name, each in functions.items())


def test_too_few_samples_do_little_harm():
    model, x = nn.Linear(512, 256), torch.randn(200, 512)
    graph, samples = exported(model, x), [(torch.randn(400, 512),)]
    plain, fitted = (fxlower.lower(graph, precision="int4", calibration=each) for each in (None, samples))
    assert error_of(fitted.run, model, x) < 1.15 * error_of(plain.run, model, x)


class Branches(nn.Module):
    def __init__(self, gains):
        super().__init__()
        self.layers, self.gains = nn.ModuleList(nn.Linear(64, 16) for _ in gains), gains

    def forward(self, x):
        return sum(gain * layer(x) for gain, layer in zip(self.gains, self.layers, strict=True))


def test_the_layer_that_the_result_depends_on_most_keeps_8_bits():
    model, x = Branches([1] * 11 + [30] + [1] * 19), torch.randn(300, 64)
    program = fxlower.lower(exported(model, x), precision="int4", calibration=[(x,)])
    assert re.findall(r"= (int4?)_matmul", str(program)) == ["int4"] * 11 + ["int"] + ["int4"] * 19
    assert error_of(program.run, model, torch.randn(50, 64)) < 0.03


@pytest.mark.parametrize(
    ("harms", "expected"),
    [
        ({7: 50, 100: 40, 101: 30, 150: 20, 20: 10}, {7, 100, 101}),  # Each takes 1% of the weights.
        ({7: 50, 100: 40, 208: 5}, {7, 100, 208}),
        ({}, set()),
    ],
)
def test_few_trials_find_the_most_harmful_layers_that_fit(harms, expected):
    shapes, trials = {at: (64, 64) if at % 16 == 0 else (1024, 64) for at in range(210)}, []
    shapes |= dict.fromkeys((7, 100, 101, 150, 20), (2300, 64))

    def error_of(layers):
        trials.append(layers)
        return sum(harms.get(each, 0) for each in layers) ** 0.5

    assert most_sensitive(shapes, error_of) == expected
    assert len(trials) <= 64


@pytest.mark.parametrize("entry", ENTRIES)
@torch.no_grad()
def test_a_layer_with_an_outlier_among_its_weights_keeps_8_bits(entry):
    model, x = nn.Linear(128, 256), torch.randn(50, 128)
    model.weight[3, 5], x[:, 5] = 5, 0
    assert error_of(through(entry, model, x, precision="int4"), model, x) < 0.03


def test_an_expert_that_no_sample_reached_is_rounded_as_usual():
    model, mixing = Mixture("grouped", outputs=256), torch.randn(4, WIDTH)
    with torch.no_grad():
        model.router.weight.zero_()[:, 0] = torch.tensor([9.0, 8, 0, 0, 0, 0, -8, -9])
    sample, reached, others = (correlated(rows, mixing) for rows in (400, 30, 30))
    sample[:, 0], reached[:, 0], others[:, 0] = 1, 1, -1
    graph = exported(model, reached)
    plain, fitted = (fxlower.lower(graph, precision="int4", calibration=each) for each in (None, [(sample,)]))
    assert error_of(fitted.run, model, reached) < 0.5 * error_of(plain.run, model, reached)
    assert error_of(fitted.run, plain.run, others) < 0.2 * error_of(plain.run, model, others)


def test_samples_run_in_order_on_the_state_of_several_functions():
    model, sound, tokens = Transcriber(), torch.randn(6, 64), torch.arange(9)
    calls = [("listen", (sound,)), ("write", (tokens[:3], 0)), ("write", (tokens[3:], 3))]
    program = fxlower.lower(
        {"listen": model.listen, "write": model.write}, examples=calls, calibration=calls, precision="int8"
    )
    with torch.no_grad():
        for name, args in calls:
            torch.testing.assert_close(program[name].run(*args), getattr(model, name)(*args), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": [(torch.ones(2, 64),), (torch.ones(2, 65),)]}, "sample 2 does not fit the program: input"),
        ({"calibration": [(torch.full((2, 64), torch.nan),)]}, "sample 1 holds or leads to NaN"),
        ({"calibration": []}, "no example"),
        ({"calibration": [(torch.ones(2, 64),)], "precision": "bfloat16"}, "for the precisions"),
        ({"calibration": [(torch.ones(2, 64),)], "verify": True}, "verify without calibration"),
    ],
)
def test_bad_samples(options, message):
    with pytest.raises(ValueError, match=message):
        fxlower.lower(exported(nn.Linear(64, 64), torch.ones(2, 64)), **{"precision": "int8"} | options)


def test_trying_many_grids_lowers_the_error(monkeypatch):
    model, mixing = nn.Linear(256, 256), torch.randn(20, 256)
    graph, samples, x = exported(model, correlated(4, mixing)), [(correlated(600, mixing),)], correlated(200, mixing)

    def error():
        return error_of(fxlower.lower(graph, precision="int4", calibration=samples).run, model, x)

    with_many = error()
    monkeypatch.setattr(rounding, "_grids", lambda groups: [*(grid := Grid.fitted(groups, 0)), grid.step, grid.lowest])
    assert with_many < 0.97 * error()
