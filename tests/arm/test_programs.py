"""Programs that were saved on this machine, and that the emulated core loads and compiles by itself."""

import subprocess

import numpy as np
import pytest
import torch
import transformers

import fxlower
from benchmarks import workloads
from tests.arm import emulated, emulator
from tests.models import zoo
from tests.programs.models import ANY, exported_decoder, lowered


def minilm(precision):
    model = workloads.MainOutput(
        transformers.AutoModel.from_pretrained(workloads.MINILM), "input_ids", "attention_mask"
    )
    shapes = [({0: ANY, 1: ANY},) * 2]
    program = lowered(model, *workloads.tokens(2, 8), dynamic_shapes=shapes, precision=precision)
    return program, [workloads.tokens(1, 11)]


def convolutional(precision):
    model, inputs, *_ = zoo.image("resnet", 33, 31, embedding_size=32, hidden_sizes=[64, 128], depths=[1, 1])
    return lowered(model, *inputs, precision=precision), [inputs]


def decoder(precision):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_key_value_heads": 2}
    model = zoo.build(transformers.AutoModelForCausalLM, "llama", **zoo.TEXT | sizes)
    with torch.no_grad():
        program = fxlower.lower(exported_decoder(model, 64), precision=precision)
    return program, [(each,) for each in torch.randint(zoo.VOCABULARY, (12,)).split([10, 1, 1])]


# A narrow model's roundings are tipped by the least difference, so two right answers are about as far apart as that.
@pytest.mark.parametrize(("precision", "error"), [("exact", 1e-5), ("bfloat16", 0.01), ("int8", 0.03), ("int4", 0.03)])
@pytest.mark.parametrize("model", [minilm, convolutional, decoder])
def test_a_saved_model(model, precision, error, tmp_path):
    program, calls = model(precision)
    program.save(path := tmp_path / "model.fxl")
    calls, definition = [[each.numpy() for each in call] for call in calls], fxlower.load(path, executor="numpy")
    for call, result in zip(calls, emulator.run(emulated.run_file, path, calls), strict=True):
        expected = definition.run(*call)
        assert np.linalg.norm(result - expected) <= error * np.linalg.norm(expected)


def test_the_self_test_passes_and_auto_is_native():
    subprocess.run(emulator.command("-m", "fxlower", "--self-test"), check=True)
    assert b"auto executor  native" in subprocess.check_output(emulator.command("-m", "fxlower"))
