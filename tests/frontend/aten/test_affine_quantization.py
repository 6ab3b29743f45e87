"""The ops that PT2E leaves must round exactly as in eager, so nothing here has a tolerance."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from tests.entries import ENTRIES, exported, through
from tests.support import assert_like_eager

OPS = torch.ops.quantized_decomposed
INT8, UINT8, INT4 = (-128, 127, torch.int8), (0, 255, torch.uint8), (-8, 7, torch.int8)


def there_and_back(x, scales, zeros):
    results = {}

    def both(name, quantize, dequantize, *settings, out=(), **keywords):
        codes = quantize(x, *settings)
        results[name] = codes, dequantize(codes, *settings, *out, **keywords)

    tensor = OPS.quantize_per_tensor, OPS.dequantize_per_tensor
    tensors = [each.tensor for each in tensor]
    channel, token = (
        (OPS.quantize_per_channel, OPS.dequantize_per_channel),
        (OPS.quantize_per_token, OPS.dequantize_per_token),
    )
    group = OPS.quantize_per_channel_group, OPS.dequantize_per_channel_group
    both("tensor", *tensor, 0.1, 3, *INT8)
    both("wide", *tensor, 1e-7, -5, -(2**31), 2**30, torch.int32)
    both("chosen", *tensors, *OPS.choose_qparams.tensor(x, 0, 255, 1e-6, torch.uint8), *UINT8)
    both("symmetric", *tensors, *OPS.choose_qparams_symmetric.tensor(x, -8, 7, 1e-6, torch.int8), *INT4)
    both("bounds", *(each.tensor2 for each in tensor), scales[0], zeros[0], zeros.min(), zeros.max(), torch.int16)
    both("channel", *channel, scales, zeros, 1, *INT8, out_dtype=x.dtype)
    both("channel f64", *channel, scales.double(), zeros.int(), 1, *INT4)
    both("token", *token, *OPS.choose_qparams_per_token_asymmetric(x, torch.int8), *INT8, out=[x.dtype])
    each_group = [each[:2].repeat(x.shape[0], 1) for each in (scales, zeros.float())]
    both("group", *group, *each_group, *INT4, 4, out=[torch.float32])
    return results, OPS.dequantize_per_channel(results["channel"][0], scales, None, 1, *INT8)


def arguments(rows, dtype):
    """With many ties, and values beyond the range of the codes."""
    return (torch.randint(-300, 300, (rows, 8)) * 0.05).to(dtype), torch.tensor([0.1, 0.3] * 4), torch.arange(-3, 5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_op_rounds_as_in_eager(executor, dtype):
    assert_like_eager(there_and_back, *arguments(300, dtype), executor=executor, rtol=0, atol=0)


def test_each_op_is_saved_for_any_size():
    saved = through("saved", there_and_back, *arguments(3, torch.float16), executor="numpy")
    args = arguments(50, torch.float16)
    torch.testing.assert_close(saved(*args), there_and_back(*args), rtol=0, atol=0)


@pytest.mark.parametrize(("entry", "is_dynamic"), list(zip(ENTRIES, [True, False, False], strict=True)))
@torch.no_grad()
def test_a_model_that_pt2e_has_converted(entry, is_dynamic):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(5, 8)
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    observed = prepare_pt2e(exported(model, x).module(), x86.X86InductorQuantizer().set_global(config))
    observed(x)
    converted = convert_pt2e(observed)
    assert "quantized_decomposed.quantize_per_tensor" in converted.code
    torch.testing.assert_close(through(entry, converted, x)(x[:3]), converted(x[:3]))
