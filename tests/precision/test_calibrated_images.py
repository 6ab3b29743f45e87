"""Convolutions that calibration gives one scale for each image."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlower
from fxlower import ops
from fxlower.programs import lowering
from tests.entries import exported


class Residual(nn.Module):
    def __init__(self, activation=F.relu):
        super().__init__()
        self.activation = activation
        self.stem, self.wide = nn.Conv2d(3, 64, 5, 2, 2, bias=False), nn.Conv2d(64, 64, 3, padding=1, bias=False)
        self.pointwise, self.strided = nn.Conv2d(64, 64, 1, bias=False), nn.Conv2d(64, 32, 3, 2, 2, 2, bias=False)

    def forward(self, x):
        x = F.max_pool2d(self.activation(self.stem(x)), 3, 1, 1)
        return self.strided(self.activation(x + self.pointwise(self.activation(self.wide(x)))))


def pictures(count, height=20, width=24):
    return F.interpolate(torch.randn(count, 3, 6, 6), (height, width), mode="bilinear")


@torch.no_grad()
def errors_of(run, model, x):
    expected = model(x).flatten(1).double()
    return (run(x).flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.fixture
def calibrate(monkeypatch):
    """Gives a program, and the convolutions that got the scheme."""
    calibrated, parts = lowering.calibrated, []
    monkeypatch.setattr(lowering, "calibrated", lambda *args: parts.append(calibrated(*args)) or parts[-1])

    def lower(model, *samples, **options):
        graph, calls = exported(model, samples[0]), [(x,) for x in samples]
        program = fxlower.lower(graph, precision="int8", calibration=calls, fallback=False, **options)
        (part,) = parts[-1].values()
        return program, [node.op for node in part.compiled.graph.nodes if isinstance(node.op, ops.ImageConv)]

    return lower


@pytest.mark.parametrize(("activation", "signed"), [(F.relu, 1), (F.leaky_relu, 4)])
def test_any_range_and_size_of_input_keeps_its_accuracy(activation, signed, calibrate, executor, tmp_path):
    model = Residual(activation)
    program, convolutions = calibrate(model, pictures(4), pictures(2, 31, 17))
    assert (len(convolutions), sum(each.is_signed for each in convolutions)) == (4, signed)
    program.save(tmp_path / "model.fxl")
    x = pictures(4, 27, 33) * torch.tensor([1, 3, 1e12, 1e-12]).view(4, 1, 1, 1)
    errors = errors_of(fxlower.load(tmp_path / "model.fxl", executor=executor).run, model, x)
    assert 0.001 < errors.min() <= errors.max() < 0.02


def test_an_image_does_not_depend_on_the_others(calibrate):
    (program, _), x = calibrate(Residual(), pictures(4)), pictures(5)
    alone = program.run(x[:2])
    x[2], x[3], x[4, 0, 0, 0] = 1000 * x[2], 0, torch.inf
    together = program.run(x)
    assert together[:2].equal(alone)
    assert not together[3].any()
    assert not together[4].isfinite().any()


def test_a_layer_whose_inputs_have_outliers_keeps_a_scale_for_each_window(calibrate):
    model, x = nn.Conv2d(64, 32, 3, bias=False), torch.randn(4, 64, 30, 30)
    assert calibrate(model, x)[1]
    x[:, 5, 0, 0] = 300
    program, convolutions = calibrate(model, x)
    assert not convolutions
    assert errors_of(program.run, model, x).max() < 0.02


def test_sounds_and_exempt_modules_get_no_such_scale(calibrate):
    assert not calibrate(nn.Conv1d(64, 32, 3), torch.randn(2, 64, 50))[1]
    assert len(calibrate(Residual(), pictures(4), keep_exact=["stem", "wide"])[1]) == 2


def test_weights_are_rounded_for_the_samples(calibrate):
    model, mixing = nn.Conv3d(16, 32, 3, bias=False), torch.randn(16, 2, 1, 1, 1)
    samples, x = (F.conv3d(torch.randn(4, 2, 1, 1, 1) + 0.1 * torch.randn(4, 2, 9, 9, 9), mixing) for _ in range(2))
    x = (x * 127 / x.abs().amax((1, 2, 3, 4), keepdim=True)).round()  # So that only the weights lose anything.
    fitted, blind = (calibrate(model, each)[0] for each in (samples, torch.randn_like(samples)))
    assert errors_of(fitted.run, model, x).mean() < 0.5 * errors_of(blind.run, model, x).mean()
