"""`explain`, `verify` and `export` under a lower precision."""

import json

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxlower
from benchmarks.measure import rms_error
from fxlower import ops
from fxlower.executors.native.kernels import quantize
from tests.support import EXECUTORS, Compiled

PRECISIONS = ["bfloat16", "int8", "int4"]
needs_native = pytest.mark.skipif("native" not in EXECUTORS, reason="the fault is put into the native executor")


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.quiet, self.loud = nn.Linear(64, 384), nn.Linear(128, 256), nn.Linear(64, 256)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return self.quiet(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)) + 9 * self.loud(x)


def test_explain_gives_the_error_the_bytes_and_the_worst_layer():
    model, x = Block(), torch.randn(1, 40, 64)
    report = fxlower.explain(model, precision="int8")(x)
    cost = report.graphs[0].precision
    assert cost.error == pytest.approx(rms_error(Compiled(model, "auto", precision="int8")(x), model(x)), rel=0.02)
    assert cost.exact_weight_bytes == sum(each.nbytes for each in model.parameters())
    assert 0.25 < cost.weight_bytes / cost.exact_weight_bytes < 0.28
    assert sorted(each.module for each in cost.layers) == ["loud", "qkv", "quiet"]
    assert cost.layers[0].module == "loud"
    assert "loud" in str(report)
    json.dumps(report.to_dict())

    kept = fxlower.explain(model, precision="int8", keep_exact=[cost.layers[0].module])(x).graphs[0].precision
    assert len(kept.layers) == 2
    assert kept.error < cost.error / 5
    assert fxlower.explain(model)(x).graphs[0].precision is None


@pytest.mark.parametrize("precision", PRECISIONS)
def test_verify_passes(precision, executor):
    model, x = Block(), torch.randn(2, 40, 64)
    x[1, 0, 0] = torch.nan
    result = Compiled(model, executor, precision=precision, verify=True)(x)
    assert 1e-4 < rms_error(result[0], model(x)[0]) < 0.1


@needs_native
def test_verify_finds_a_wrong_product(monkeypatch):
    monkeypatch.setattr(quantize, "BIAS", 127)
    x = torch.randn(1, 173, 64)  # No other test has so many rows, or it would share the kernel.
    with pytest.raises(fxlower.VerificationError, match="native executor's int_matmul") as caught:
        Compiled(Block(), "native", precision="int8", verify=True)(x)
    assert caught.value.origin.module == "qkv"


@needs_native
def test_verify_finds_a_wrong_quantisation(monkeypatch):
    monkeypatch.setattr(quantize, "LARGEST", 120)
    with pytest.raises(fxlower.VerificationError, match="native executor's quantize"):
        Compiled(nn.Linear(71, 17), "native", precision="int8", verify=True)(torch.randn(13, 71))


def test_verify_still_holds_the_rest_against_eager(monkeypatch):
    monkeypatch.setattr(ops.Sigmoid, "expand", lambda self, x: x)
    with pytest.raises(fxlower.VerificationError, match=r"aten\.sigmoid"):
        Compiled(nn.Sequential(nn.Linear(64, 16), nn.Sigmoid()), precision="int8", verify=True)(torch.randn(3, 64))


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.65), ("int8", 0.52), ("int4", 0.47)])
def test_export_writes_standard_onnx(precision, share, tmp_path):
    model, x, options = Block(), torch.randn(3, 20, 64), {"precision": precision, "keep_exact": ["loud"]}
    fxlower.export(model, (x[:2],), path := tmp_path / "model.onnx", [{0: torch.export.Dim("batch")}], **options)
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert path.stat().st_size < share * sum(each.nbytes for each in model.parameters()) + 2**15
    (result,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    ours, exact = Compiled(model, **options)(x), model(x)
    assert rms_error(torch.from_numpy(result), ours) < rms_error(ours, exact) / 3
