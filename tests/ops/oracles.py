"""What each sample of `test_every_op.py` computes, in eager PyTorch. Nothing here calls an op's own definition."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

from fxlower.frontend.lowering import TORCH_DTYPES
from fxlower.ops import FUNCTIONS

_RENAMED = {
    "not": "bitwise_not", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "shift_left": "bitwise_left_shift", "shift_right": "bitwise_right_shift",
}  # fmt: skip
_DIVISIONS = {"div": lambda a, b: a.div(b, rounding_mode="trunc"), "rem": torch.fmod}


def _function(name, *operands):
    if name in _DIVISIONS and not operands[0].is_floating_point():
        a, b = operands
        return _DIVISIONS[name](a, b.masked_fill(b == 0, 1)).masked_fill(b == 0, 0)  # Core ops are total.
    return getattr(torch, {**_RENAMED, "rem": "fmod"}.get(name, name))(*operands)


def _every_dtype(name):
    arity = FUNCTIONS[name].arity
    return lambda *operands: [_function(name, *operands[at : at + arity]) for at in range(0, len(operands), arity)]


def _inside(indices, x, axis):
    return indices.clamp(0, x.shape[axis] - 1)


def _scatter(x, indices, updates):
    places = _inside(indices, x, 0).expand_as(updates)
    reduced = [x.scatter_reduce(0, places, updates, how) for how in ("sum", "prod", "amin", "amax")]
    return x.scatter(0, places, updates), reduced


def _reduce(x):
    return [
        [reduce(reduce(x, 0, True), 2, True), reduce(x, 1, True)]
        for reduce in (torch.sum, torch.prod, torch.amin, torch.amax)
    ]


def _padded(x, fill=0):
    return F.pad(x, (2, 2, 1, 0), value=fill)


def _pool(x):
    sums = F.conv2d(_padded(x), torch.ones(3, 1, 2, 3), None, (2, 1), 0, (1, 2), 3)
    return F.max_pool2d(_padded(x, -torch.inf), (2, 3), (2, 1), 0, (1, 2)), sums


def _attention(q, k, v, mask):
    future = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu(1)
    return [F.scaled_dot_product_attention(q, k, v, each, scale=0.1, enable_gqa=True) for each in (mask, mask + future)]


def _quantize(x, step=torch.round):
    blocks = F.pad(x.round(), (0, -x.shape[1] % 64)).unflatten(1, (-1, 64))
    signs = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(64)] for row in range(64)])
    rotated = (blocks @ signs).flatten(1)
    peak = rotated.abs().amax(1, keepdim=True)
    return step(rotated * torch.tensor(127.0).div(peak)).to(torch.int8), peak / 127 / 8


def _quantize_twice(x):
    x, is_massive = x.clone(), torch.arange(len(x))[:, None] > 1
    x[2:, 7] = 30000
    residuals, scales = _quantize(x, lambda scaled: ((scaled - scaled.round()) * 254).round())
    return *_quantize(x), residuals * is_massive, scales / 254 * is_massive


def _quantized_conv(x, rows):
    windows = F.unfold(_padded(x), (3, 2), (1, 2), 0, (2, 1)).unflatten(1, (4, 6)).permute(0, 3, 2, 1).reshape(-1, 24)
    (codes, scales), (weights, weight_scales) = _quantize(windows), _quantize(rows)
    return ((codes.int() @ weights.int().T) * weight_scales.T * scales).view(2, -1, 10, 19).permute(0, 3, 1, 2)


def _image_conv(x, rows, scales):
    peaks, weight = x.abs().amax((1, 2, 3), keepdim=True), rows.view(19, 3, 2, 4).permute(0, 3, 1, 2).float()
    return [
        F.conv2d(_padded((each * largest.div(peaks)).round()), weight, None, (2, 1), 0, (1, 2))
        * (scales[..., None] * peaks / largest)
        for each, largest in ((x, torch.tensor(127.0)), (x.abs(), torch.tensor(255.0)))
    ]


def _segment_sum(x, bounds):
    edges = bounds.cummax(0).values.clamp(0, len(x)).tolist()
    return torch.stack([x[start:stop].sum(0) for start, stop in itertools.pairwise(edges)])


def _fourier(real, imag):
    z = torch.complex(real, imag) / 16
    spectra = torch.fft.fft(z, dim=1), torch.fft.ifft(z, dim=1, norm="forward"), torch.fft.rfft(z.real, dim=1)
    return [*map(torch.view_as_real, spectra), torch.fft.irfft(z, 2 * z.shape[1] - 1, dim=1, norm="forward")]


def _grouped_matmul(x, matrices, rows, codes, ends):
    parts = list(itertools.pairwise([0, *ends[:-1].cummax(0).values.clamp(0, len(x)).tolist(), len(x)]))
    operands = (x / 8, matrices), *[(rows.int(), codes.int())] * 2
    return [torch.cat([a[start:stop] @ b[at].T for at, (start, stop) in enumerate(parts)]) for a, b in operands]


def _attention_gradients(grad, *operands):
    return torch.func.vjp(partial(F.scaled_dot_product_attention, scale=0.1, enable_gqa=True), *operands)[1](grad)


ORACLES = {
    **{name: _every_dtype(name) for name in FUNCTIONS},
    "constant": lambda x: torch.arange(6, dtype=torch.float64).reshape(2, 3).T,
    "iota": lambda x: torch.arange(2 * len(x)),
    "dim_value": lambda x: torch.tensor((1 - len(x)) // 3),
    "cast": lambda x, i: [each.to(dtype) for each in (x.abs(), i) for dtype in TORCH_DTYPES.values()],
    "bitcast": lambda x: x.view(torch.int32),
    "check": lambda x: x,
    "where": torch.where,
    "reshape": lambda x: x.reshape(2, -1, 3),
    "transpose": lambda x: x.permute(2, 0, 1),
    "broadcast": lambda x: x.expand(2, -1, 3),
    "slice": lambda x: [x.flip(0)[:4:2], x[:, 1:], x[:, 9:]],
    "as_strided": lambda x: x.as_strided((len(x) - 3, 3, 2), (1, 0, 3)),
    "concat": lambda *parts: torch.cat(parts, 1),
    "pad": lambda x: F.pad(x, (len(x), 2, 1, 0), value=-1.5),
    "take": lambda x, i: x[:, _inside(i, x, 1)],
    "gather": lambda x, i: x.gather(0, _inside(i, x, 0)),
    "scatter": _scatter,
    "slice_scatter": lambda x, y: x.slice_scatter(y, 1, 1, step=2),
    "reduce": _reduce,
    "arg_reduce": lambda x: [x.argmin(0, True), x.argmax(1, True)],
    "scan": lambda x: [x.cumsum(0), x.cumprod(1)],
    "topk": lambda x: [x.argsort(dim=0, descending=True, stable=True)[:3], x.argsort(dim=1, stable=True)],
    "matmul": lambda a, b: [a @ b, a.bfloat16().float() @ b.bfloat16().float()],
    "conv": lambda x, weight: F.conv2d(_padded(x), weight, None, (2, 1), 0, (1, 2), 2),
    "conv transposed": lambda x, weight: F.conv_transpose2d(x, weight, None, (2, 1), (0, 2), 0, 2, (1, 2))[:, :, 1:],
    "pool": _pool,
    "quantize": _quantize,
    "quantize_twice": _quantize_twice,
    "sparse_matmul": lambda rows, codes, scales: [(rows.int() @ codes.int().T) * scales * (scales > 3)] * 2,
    "int_matmul": lambda a, b: a.int() @ b.int().T,
    "int4_matmul": lambda a, b: [a.int() @ b.int().T] * 2,  # A group of at most 16 neighbouring values loses nothing.
    "grouped_matmul": _grouped_matmul,
    "image_conv": _image_conv,
    "quantized_conv": _quantized_conv,
    "running_extreme": lambda x: [x.cummin(0).values, x.cummax(1).values],
    "segment_sum": _segment_sum,
    "fourier": _fourier,
    "attention_gradients": _attention_gradients,
    "sigmoid": torch.sigmoid,
    "gelu": lambda x: [F.gelu(x), F.gelu(x, approximate="tanh")],
    "softmax": lambda x: [x.softmax(0), x.softmax(1)],
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, [19], weight, bias, 1e-5),
    "rms_norm": lambda x: F.rms_norm(x, [19], eps=1e-5),
    "attention": _attention,
}
