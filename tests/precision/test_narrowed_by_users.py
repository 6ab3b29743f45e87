"""Autocast, torchao and PyTorch's own integer products give eager's answer, with no fallback and no float weight."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from benchmarks.suites.narrowed import torchao_configurations
from fxlower.executors.native import generator
from tests.support import EXECUTORS, assert_like_eager

aten = torch.ops.aten
FASTEST = EXECUTORS[-1]


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def stored_bytes():
    """Of each value that a native kernel writes."""
    found, schedule = [], generator.schedule

    def recording(*args):
        scheduled = schedule(*args)
        types = [value.type for each in scheduled.launches for value in each.written]
        found.extend(each.numel * each.dtype.itemsize for each in types if each.is_static)
        return scheduled

    with mock.patch.object(generator, "schedule", recording):
        yield found


@pytest.mark.parametrize("scheme", ["int8 weights", "int8 dynamic", "4-bit groups", "4-bit groups, packed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchao(scheme, dtype, stored_bytes):
    from torchao.quantization import quantize_

    model, compiled = nn.Sequential(nn.Linear(128, 208, dtype=dtype)), None
    quantize_(model, torchao_configurations()[scheme])
    tolerance = {"rtol": 2e-2, "atol": 2e-2} if dtype is torch.bfloat16 else {}
    for rows in (1, 9, 3):
        x = torch.randn(rows, 128, dtype=dtype)
        compiled = assert_like_eager(model, x, executor=FASTEST, compiled=compiled, **tolerance)
    assert max(stored_bytes, default=0) < 128 * 208


@pytest.mark.parametrize(
    "layer", [lambda: nn.Linear(128, 200), lambda: Conv1D(200, 128)], ids=["linear", "inputs first"]
)
def test_autocast_casts_a_weight_on_the_way(layer, stored_bytes):
    model, compiled = layer(), None
    with torch.autocast("cpu", torch.bfloat16):
        for rows in (1, 9, 3):
            x = torch.randn(rows, 128)
            compiled = assert_like_eager(model, x, executor=FASTEST, compiled=compiled, rtol=1.6e-2, atol=1e-3)
    assert max(stored_bytes, default=0) < 128 * 200


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_int_mm_is_exact_over_the_whole_range(by_columns, dtype, executor):
    def product(a, b):
        """Eager's own kernel saturates on processors without VNNI."""
        return torch._int_mm(a, b) if torch.compiler.is_compiling() else a.int() @ b.int()

    limits, compiled = torch.iinfo(dtype), None
    for rows, depth, columns in ((20, 70, 33), (3, 5, 7), (9, 131, 18)):
        a = torch.randint(limits.min, limits.max + 1, (rows, depth), dtype=dtype)
        b = torch.randint(-128, 128, (depth, columns), dtype=torch.int8)
        a[0], a[1], b[:, 0], b[:, 1] = limits.min, limits.max, -128, 127
        compiled = assert_like_eager(
            product, a, b.T.contiguous().T if by_columns else b, executor=executor, compiled=compiled
        )


def test_int8_weights_with_scales(executor):
    weight = torch.randint(-128, 128, (24, 64), dtype=torch.int8)
    assert_like_eager(aten._weight_int8pack_mm, torch.randn(5, 64), weight, torch.rand(24) / 100, executor=executor)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_packed_4_bit_weights_in_the_order_of_another_instruction_set(capability):
    script = """
import torch
from tests.support import assert_like_eager
packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (112, 64), dtype=torch.int32), 1)
product = lambda *tensors: torch.ops.aten._weight_int4pack_mm_for_cpu(*tensors[:2], 32, tensors[2])
assert_like_eager(product, torch.randn(3, 64), packed, torch.rand(2, 112, 2) / 10)
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ATEN_CPU_CAPABILITY": capability}, check=True)
