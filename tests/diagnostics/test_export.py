"""Exported files are standard ONNX, and plain ONNX Runtime runs them to eager's results."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import fxlower
from fxlower.executors.onnx import standalone
from tests.models import zoo

import onnxruntime as ort  # isort: skip  (fxlower turns its telemetry off first)
from onnxruntime.quantization import quantize_dynamic  # isort: skip


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(model, args, path, dynamic_shapes=None):
    fxlower.export(model, args, path, dynamic_shapes)
    onnx.checker.check_model(path, full_check=True)
    assert [each.domain for each in onnx.load(path, load_external_data=False).opset_import] == [""]
    return ort.InferenceSession(path)


def run(session, *args):
    feeds = {port.name: arg.numpy() for port, arg in zip(session.get_inputs(), args, strict=True)}
    return [torch.from_numpy(np.asarray(result)) for result in session.run(None, feeds)]


def assert_like_eager(session, model, *args):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(model(*args))
    torch.testing.assert_close(run(session, *args), expected, rtol=1e-4, atol=1e-5)


def signature(ports):
    return {port.name: port.shape for port in ports}


def test_a_text_encoder_runs_at_other_sizes(path):
    model = zoo.build(transformers.AutoModel, "bert", **zoo.TEXT)
    axes = {0: Dim("batch"), 1: Dim("length", max=512)}
    session = exported(model, zoo.padded_tokens(2, 11), path, {"input_ids": axes, "attention_mask": axes})

    assert signature(session.get_inputs()) == {"input_ids": ["batch", "length"], "attention_mask": ["batch", "length"]}
    assert signature(session.get_outputs()) == {
        "last_hidden_state": ["batch", "length", 32],
        "pooler_output": ["batch", 32],
    }
    operators = {node.op_type for node in onnx.load(path).graph.node}
    assert {"Attention", "Gelu", "LayerNormalization"} <= operators
    for sizes in ((2, 11), (1, 1), (5, 40)):
        assert_like_eager(session, model, *zoo.padded_tokens(*sizes))
    ids, mask = zoo.padded_tokens(1, 4)
    for bad in (-1, zoo.VOCABULARY):
        with pytest.raises(Exception, match="index out of range"):
            run(session, torch.full_like(ids, bad), mask)


def test_an_image_model_runs_without_torch(path):
    model, (images,) = zoo.ENCODERS["resnet"]()
    exported(model, (images,), path, [({0: Dim.DYNAMIC},)])
    images = torch.randn(3, *images.shape[1:])
    np.save(path.with_name("x.npy"), images.numpy())
    script = """
import sys
sys.modules["torch"] = sys.modules["fxlower"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
assert session.get_inputs()[0].shape[0] == "tensors_0_0"
numpy.save("y.npy", session.run(["output"], {"tensors_0": numpy.load("x.npy")})[0])
"""
    subprocess.run([sys.executable, "-c", script], cwd=path.parent, check=True)
    torch.testing.assert_close(torch.from_numpy(np.load(path.with_name("y.npy"))), model(images), rtol=1e-4, atol=1e-4)


def test_nested_inputs_derived_sizes_and_ranges(path):
    model = Function(
        lambda pair, factor: {"sum": pair["long"][1:].view(-1, 2).sum(1) * factor, "pair_long": pair["long"]}
    )
    half = Dim("half", min=3, max=8)
    session = exported(model, ({"long": torch.randn(9)}, 3), path, ({"long": [2 * half + 1]}, None))

    assert signature(session.get_outputs()) == {"sum": ["half"], "pair_long_out": ["2*half+1"]}
    x = torch.randn(13)
    torch.testing.assert_close(run(session, x), list(model({"long": x}, 3).values()))
    with pytest.raises(Exception, match="out of the traced range"):
        run(session, torch.randn(19))


def test_outputs_in_a_class_without_keys_are_numbered(path):
    class Pair:
        def __init__(self, *parts):
            self.parts = parts

    torch.utils._pytree.register_pytree_node(Pair, lambda pair: (pair.parts, None), lambda parts, _: Pair(*parts))
    fxlower.export(Function(lambda x: {"both": Pair(x + 1, x + 2), "rest": [x + 3]}), (torch.ones(2),), path)
    assert [each.name for each in onnx.load(path).graph.output] == ["both_0", "both_1", "rest_0"]


def test_sizes_that_depend_on_data(path):
    def function(x, count):
        n = count.item()
        torch._check(n >= 0)
        return x[x > 0].softmax(0), x.nonzero(), torch.arange(n) + x.sum()

    model = Function(function)
    session = exported(model, (torch.randn(3, 4), torch.tensor(2)), path)
    assert_like_eager(session, model, torch.randn(3, 4), torch.tensor(5))
    assert_like_eager(session, model, torch.zeros(3, 4), torch.tensor(0))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = torch.cond(x.sum() > 0, self.linear, lambda x: x.cos(), (x,))
        return torch.while_loop(lambda y: y.abs().sum() < 100, lambda y: (2 * y + x,), (y,))[0]


def test_control_flow(path):
    model = Branching()
    session = exported(model, (torch.randn(2, 4),), path, [{0: Dim("rows")}])
    for x in (torch.ones(3, 4), -torch.rand(2, 4), torch.full((2, 4), 1e4)):
        assert_like_eager(session, model, x)


def test_large_weights_lie_beside_the_model_and_tied_ones_once(path, monkeypatch):
    monkeypatch.setattr(standalone, "LARGEST_SINGLE_FILE", 1000)
    model = nn.Sequential(nn.Embedding(500, 64), nn.Linear(64, 500, bias=False))
    model[1].weight = model[0].weight
    ids = torch.arange(6).view(2, 3)
    assert_like_eager(exported(model, (ids,), path), model, ids)
    assert path.stat().st_size < 10_000
    assert path.with_name("model.onnx.data").stat().st_size == model[0].weight.nbytes


def test_every_obstacle_is_listed_and_the_old_file_stays(path):
    def forward(x):
        inverse = torch.linalg.inv(x)
        return inverse, x.double().erf(), torch.rand(2), x.add_(1)

    path.write_text("before")
    with pytest.raises(fxlower.ExportError) as raised:
        fxlower.export(Function(forward), (torch.eye(2),), path)
    line, message = forward.__code__.co_firstlineno, str(raised.value)
    assert f"aten.linalg_inv_ex.default(f32[2,2]) at {__file__}:{line + 1}" in message
    assert f"aten.erf.default(f64[2,2]) at {__file__}:{line + 2}" in message
    assert "aten.rand" in message
    assert "materialize" not in message
    assert "x is updated in place" in message
    assert [each.read_text() for each in path.parent.iterdir()] == ["before"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        fxlower.export(nn.ReLU(), (torch.ones(1),), tmp_path / "missing" / "model.onnx")


@pytest.mark.parametrize("opset", [20, 22])
def test_an_older_opset_passes_through_the_default_quantiser(opset, path):
    model = zoo.build(transformers.AutoModel, "bert", **zoo.TEXT)
    kwargs = dict(zip(["input_ids", "attention_mask"], zoo.padded_tokens(2, 11), strict=True))
    sizes = {name: {0: Dim("batch"), 1: Dim("length", max=512)} for name in kwargs}
    fxlower.export(model, (), path, sizes, kwargs=kwargs, output_names=["tokens", "pooled"], opset=opset)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path).opset_import[0].version == opset
    session, args = ort.InferenceSession(path), zoo.padded_tokens(3, 8)
    assert [port.name for port in (*session.get_inputs(), *session.get_outputs())] == [*kwargs, "tokens", "pooled"]
    assert_like_eager(session, model, *args)
    quantize_dynamic(path, narrow := path.with_name("int8.onnx"))
    assert "MatMulInteger" in {node.op_type for node in onnx.load(narrow).graph.node}
    torch.testing.assert_close(run(ort.InferenceSession(narrow), *args), run(session, *args), rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ({"opset": 11}, ValueError, "opset=11"),
        ({"opset": 20}, fxlower.ExportError, "needs opset 26"),
        ({"output_names": ["a", "b"]}, ValueError, "1 distinct name"),
        ({"output_names": ["x"]}, ValueError, "no input has"),
    ],
)
def test_a_bad_opset_or_name_is_refused(how, error, message, path):
    with pytest.raises(error, match=message):
        fxlower.export(Function(lambda x: x.cumprod(0)), (torch.ones(3),), path, **how)
    assert not path.exists()
