"""Models, sizes and floats through each entry that users call."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxlower
from benchmarks.measure import relative_error
from tests.entries import ENTRIES, Calls, exported, through
from tests.models import zoo

every_entry = pytest.mark.parametrize("entry", ENTRIES)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("entry", ENTRIES[1:])  # `test_encoders` has the first, on every executor.
@pytest.mark.parametrize("name", zoo.ENCODERS)
def test_architecture(name, entry):
    model, args = zoo.ENCODERS[name]()
    assert relative_error(through(entry, model, *args, dynamic=False)(*args), model(*args)) < 1e-4


def test_a_vision_transformer_is_saved_for_any_image_size():
    model, (x,) = zoo.ENCODERS["dinov2: interpolated positions"]()
    program = through("saved", model, x)
    for other in (x, torch.randn(1, 3, 36, 24), torch.randn(3, 3, 12, 44)):
        assert relative_error(program(other), model(other)) < 1e-4


def same_padded(x, layers=4):
    weight = torch.arange(36.0).view(2, 2, 3, 3).sin()
    for _ in range(layers):
        height, width = (max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in x.shape[2:])
        x = F.conv2d(F.pad(x, (width // 2, width - width // 2, height // 2, height - height // 2)), weight, stride=2)
    return x


SHAPED = {
    "a scale from a size": lambda x: x * x.shape[-1] ** -0.5,
    "a length that is rounded up": lambda x: x[..., : math.ceil(x.shape[-1] * 0.3)],
    "a linear resize that may keep the size": lambda x: F.interpolate(x[:, 0], scale_factor=1.2, mode="linear"),
    "a bicubic resize": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "a flattened image": lambda x: F.linear(F.adaptive_avg_pool2d(x, 3).flatten(1), torch.ones(5, 18)),
    "a reduction, a view and a join": lambda x: torch.cat([x.sum(2), x.flatten(2)], 2).cumsum(2),
}


@every_entry
@pytest.mark.parametrize("name", SHAPED)
def test_sizes(name, entry):
    run = through(entry, SHAPED[name], torch.randn(3, 2, 9, 11))
    for shape in [(3, 2, 9, 11), (1, 2, 5, 4), (2, 2, 12, 30)]:
        x = torch.randn(shape)
        assert_close(run(x), SHAPED[name](x), rtol=1e-4, atol=1e-4)


def test_sizes_stay_small_through_layers_of_same_padding():
    x = torch.randn(2, 2, 300, 200)
    program = fxlower.lower(exported(Calls(same_padded), x))
    for each in (x, torch.randn(1, 2, 257, 511)):
        assert relative_error(program.run(each), same_padded(each)) < 1e-4
    assert max(len(str(each)) for each in program.output_types) < 50
    assert max(map(len, str(program).splitlines())) < 1000


def test_a_reloaded_export_takes_what_the_original_does(tmp_path):
    model, batch = nn.Linear(8, 4), torch.export.Dim("batch", min=1, max=9)
    torch.export.save(torch.export.export(model, (torch.ones(2, 8),), dynamic_shapes=[{0: batch}]), tmp_path / "m.pt2")
    program = fxlower.lower(torch.export.load(tmp_path / "m.pt2"))
    assert_close([program.run(torch.ones(n, 8)) for n in (1, 9)], [model(torch.ones(n, 8)) for n in (1, 9)])
    with pytest.raises(RuntimeError, match="9"):
        program.run(torch.ones(10, 8))


@every_entry
@pytest.mark.parametrize("pick", [lambda x: x.sort().values, lambda x: x.topk(x.shape[0]).values])
def test_sorting_nothing(pick, entry):
    def positive(x):
        return pick(x[x > 0])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert through(entry, positive, torch.ones(300))(-torch.ones(9)).shape == (0,)


@every_entry
@pytest.mark.parametrize("options", [{"freeze": True}, {"precision": "int8"}], ids=str)
def test_a_linear_layer_after_flatten(options, entry):
    model, x = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(144, 16)), torch.randn(2, 1, 8, 8)
    assert relative_error(through(entry, model, x, **options)(x), model(x)) < (1e-5 if "freeze" in options else 0.05)
