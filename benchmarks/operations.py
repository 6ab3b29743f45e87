"""Ordinary ops and small blocks at realistic sizes, by kind. Each entry makes a case when it is called."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Case(NamedTuple):
    function: Callable[..., Any]
    args: tuple[torch.Tensor, ...]


Make = Callable[[], Case]


def op(function: Callable[..., Any], *operands: tuple[int, ...] | Callable[[], torch.Tensor]) -> Make:
    """An operand is the shape of a random float32 tensor, or what makes a tensor."""
    return lambda: Case(function, tuple(each() if callable(each) else torch.randn(each) for each in operands))


def layer(shape: tuple[int, ...], kind: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> Make:
    return lambda: op(kind(*args, **kwargs).eval(), shape)()


def indices(limit: int, *shape: int) -> Callable[[], torch.Tensor]:
    return partial(torch.randint, limit, shape)


def typed(dtype: torch.dtype, *shape: int) -> Callable[[], torch.Tensor]:
    return lambda: (torch.randn(shape) * (1 if dtype.is_floating_point else 9)).to(dtype)


def bags(mode: str) -> Make:
    def pool(table, chosen, offsets):
        return F.embedding_bag(chosen, table, offsets, mode=mode)

    return op(pool, (100_000, 64), indices(100_000, 40_960), partial(torch.arange, 0, 40_960, 20))


def attention(queries: int, keys: int, heads: int = 12, groups: int = 12, **how: Any) -> Make:
    function = partial(F.scaled_dot_product_attention, enable_gqa=heads != groups, **how)
    return op(function, (1, heads, queries, 64), (1, groups, keys, 64), (1, groups, keys, 64))


def normalized(channels: int, filters: int, size: int, **how: Any) -> nn.Module:
    return nn.Sequential(nn.Conv2d(channels, filters, size, bias=False, **how), nn.BatchNorm2d(filters), nn.ReLU())


def inverted_residual(channels: int) -> nn.Module:
    wide = 6 * channels
    depthwise = normalized(wide, wide, 3, padding=1, groups=wide)
    return nn.Sequential(normalized(channels, wide, 1), depthwise, nn.Conv2d(wide, channels, 1))


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def rotary(x, cosine, sine):
    return x * cosine + torch.cat([-x[..., 32:], x[..., :32]], -1) * sine


def box_overlaps(a, b):
    sides = (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def long_convolution(x, filters):
    length = 2 * x.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(x, length) * torch.fft.rfft(filters, length))[..., : x.shape[-1]]


def resynthesis(audio, window):
    return torch.istft(torch.stft(audio, 1024, window=window, return_complex=True), 1024, window=window)


def log_mel(audio, window, filters):
    power = torch.stft(audio, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
    levels = (filters @ power).clamp(min=1e-10).log10()
    return (torch.maximum(levels, levels.max() - 8) + 4) / 4


MATRIX, IMAGE, PHOTO, VOLUME = (1024, 1536), (4, 64, 56, 56), (2, 3, 384, 512), (1, 16, 24, 48, 48)
TOKENS, LOGITS, SOUND = (8, 256, 768), (16, 50_257), (2, 64, 8000)
F64, I64, I32, BF16 = torch.float64, torch.int64, torch.int32, torch.bfloat16
_UNARY = ["exp", "log1p", "sin", "tanh", "erf", "sigmoid", "rsqrt", "atan", "asinh", "cosh", "acos", "round", "sign"]
_ACTIVATIONS = ["relu", "gelu", "silu", "mish", "softplus", "elu", "hardswish", "leaky_relu", "logsigmoid", "glu"]

KINDS: dict[str, dict[str, Make]] = {
    "pointwise": {
        **{name: op(getattr(torch, name), partial(torch.rand, MATRIX)) for name in _UNARY},
        **{name: op(getattr(F, name), MATRIX) for name in _ACTIVATIONS},
        "add": op(torch.add, MATRIX, MATRIX),
        "add-column": op(torch.add, MATRIX, (1024, 1)),
        "pow": op(lambda x, y: x.abs() ** y, MATRIX, MATRIX),
        "atan2": op(torch.atan2, MATRIX, MATRIX),
        "remainder": op(torch.remainder, MATRIX, MATRIX),
        "floor-divide-int64": op(lambda x: x // 7, indices(10**6, *MATRIX)),
        "masked-fill": op(lambda x, y: x.masked_fill(y > 0, -1e9), MATRIX, MATRIX),
        "lerp": op(torch.lerp, MATRIX, MATRIX, MATRIX),
        "to-bfloat16": op(lambda x: x.bfloat16(), TOKENS),
        "gelu-bfloat16": op(F.gelu, typed(BF16, *MATRIX)),
        "exp-float64": op(torch.exp, typed(F64, *MATRIX)),
        "normalize-photo": op(lambda x, mean: (x / 255 - mean) / 0.2, typed(torch.uint8, *PHOTO), (3, 1, 1)),
    },
    "movement": {
        "transpose": op(lambda x: x.t().contiguous(), MATRIX),
        "split-heads": op(lambda x: x.unflatten(2, (12, 64)).transpose(1, 2).contiguous(), TOKENS),
        "cat-channels": op(lambda x, y: torch.cat([x, y], 1), IMAGE, IMAGE),
        "stack-last": op(lambda x, y: torch.stack([x, y], -1), MATRIX, MATRIX),
        "flip": op(lambda x: x.flip(2, 3), IMAGE),
        "roll": op(lambda x: x.roll((3, 3), (2, 3)), IMAGE),
        "repeat": op(lambda x: x.repeat(2, 2), MATRIX),
        "repeat-interleave": op(lambda x: x.repeat_interleave(3, 1), MATRIX),
        "tril": op(torch.tril, MATRIX),
        "pixel-shuffle": layer(IMAGE, nn.PixelShuffle, 2),
        "pixel-unshuffle": layer(IMAGE, nn.PixelUnshuffle, 2),
        "channel-shuffle": layer(IMAGE, nn.ChannelShuffle, 4),
        "unfold": layer((2, 32, 56, 56), nn.Unfold, 3, padding=1),
        "fold": layer((2, 288, 3136), nn.Fold, (56, 56), 3, padding=1),
    },
    "pads": {
        **{f"pad-{mode}": op(partial(F.pad, pad=(2,) * 4, mode=mode), IMAGE) for mode in ("constant", "circular")},
        "pad-reflect": layer(IMAGE, nn.ReflectionPad2d, 1),
        "pad-reflect-photo": layer(PHOTO, nn.ReflectionPad2d, 3),
        "pad-reflect-1d": layer(SOUND, nn.ReflectionPad1d, 200),
        "pad-replicate": layer(IMAGE, nn.ReplicationPad2d, 2),
        "pad-replicate-3d": layer(VOLUME, nn.ReplicationPad3d, 1),
    },
    "resampling": {
        "nearest-2x": layer(IMAGE, nn.Upsample, scale_factor=2),
        "nearest-to-size": layer(IMAGE, nn.Upsample, (75, 83)),
        "bilinear-2x": layer(IMAGE, nn.Upsample, scale_factor=2, mode="bilinear"),
        "bilinear-shrink": layer(PHOTO, nn.Upsample, (224, 224), mode="bilinear"),
        "bilinear-antialias": op(partial(F.interpolate, size=(224, 224), mode="bilinear", antialias=True), PHOTO),
        "bicubic": layer(PHOTO, nn.Upsample, (480, 640), mode="bicubic"),
        "linear-1d": layer(SOUND, nn.Upsample, scale_factor=2, mode="linear"),
        "trilinear": layer(VOLUME, nn.Upsample, scale_factor=2, mode="trilinear"),
        "grid-sample": op(partial(F.grid_sample, align_corners=False), IMAGE, lambda: torch.rand(4, 56, 56, 2)),
    },
    "reductions": {
        "sum": op(torch.sum, (4000, 1001)),
        "sum-rows": op(lambda x: x.sum(1), (4096, 1536)),
        "sum-columns": op(lambda x: x.sum(0), (4096, 1536)),
        "sum-short-rows": op(lambda x: x.sum(1), (400_000, 3)),
        "sum-few-columns": op(lambda x: x.sum(0), (400_000, 8)),
        "mean-pixels": op(lambda x: x.mean((2, 3)), (16, 64, 56, 56)),
        "mean-channels": op(lambda x: x.mean(1), (16, 64, 56, 56)),
        "amax": op(lambda x: x.amax(1), MATRIX),
        "max-with-index": op(lambda x: x.max(1), MATRIX),
        "argmax-logits": op(lambda x: x.argmax(-1), LOGITS),
        "argmax-all": op(torch.argmax, MATRIX),
        "argmax-classes": op(lambda x: x.argmax(1), (2, 21, 128, 128)),
        "var": op(lambda x: x.var(1), MATRIX),
        "norm": op(lambda x: x.norm(dim=0), MATRIX),
        "prod": op(lambda x: x.prod(1), lambda: 1 + torch.randn(MATRIX) / 100),
        "any": op(lambda x: (x > 3).any(1), MATRIX),
        "logsumexp": op(lambda x: x.logsumexp(1), MATRIX),
    },
    "norms": {
        "softmax": op(lambda x: x.softmax(-1), (96, 128, 128)),
        "softmax-logits": op(lambda x: x.softmax(-1), LOGITS),
        "softmax-one-row": op(lambda x: x.softmax(-1), (1, 1_000_000)),
        "softmax-short": op(lambda x: x.softmax(-1), (100_000, 10)),
        "softmax-classes": op(lambda x: x.softmax(1), (2, 21, 128, 128)),
        "log-softmax": op(lambda x: x.log_softmax(-1), LOGITS),
        "layer-norm": layer(TOKENS, nn.LayerNorm, 768),
        "rms-norm": layer(TOKENS, nn.RMSNorm, 768),
        "batch-norm": layer(IMAGE, nn.BatchNorm2d, 64),
        "group-norm": layer(IMAGE, nn.GroupNorm, 8, 64),
        "instance-norm": layer(IMAGE, nn.InstanceNorm2d, 64),
        "local-response-norm": layer(IMAGE, nn.LocalResponseNorm, 5),
        "normalize": op(F.normalize, MATRIX),
        "cross-entropy": op(F.cross_entropy, (256, 8000), indices(8000, 256)),
        "binary-cross-entropy": op(F.binary_cross_entropy_with_logits, MATRIX, partial(torch.rand, MATRIX)),
        "cosine-similarity": op(F.cosine_similarity, MATRIX, MATRIX),
    },
    "order": {
        "sort-rows": op(torch.sort, (128, 1000)),
        "sort-short-rows": op(torch.sort, (8192, 16)),
        "sort-columns": op(lambda x: x.sort(0), (500, 256)),
        "sort-long": op(torch.sort, (200_000,)),
        "sort-int64": op(torch.sort, indices(10**6, 200_000)),
        "topk-logits": op(lambda x: x.topk(50), LOGITS),
        "topk-experts": op(lambda x: x.topk(2), (8192, 16)),
        "topk-neighbours": op(lambda x: x.topk(10, largest=False), MATRIX),
        "median": op(lambda x: x.median(1), (256, 1001)),
        "median-short": op(lambda x: x.median(1), (40_000, 9)),
        "median-all": op(torch.median, (400, 500)),
        "kthvalue": op(lambda x: x.kthvalue(100), (256, 1001)),
        "searchsorted": op(torch.searchsorted, partial(torch.linspace, -3, 3, 1000), (100_000,)),
    },
    "scans": {
        "cumsum-rows": op(lambda x: x.cumsum(1), MATRIX),
        "cumsum-columns": op(lambda x: x.cumsum(0), MATRIX),
        "cumsum-long": op(lambda x: x.cumsum(0), indices(9, 1_000_000)),
        "cumprod": op(lambda x: x.cumprod(1), lambda: 1 + torch.randn(MATRIX) / 99),
        "cummax": op(lambda x: x.cummax(1), MATRIX),
        "logcumsumexp": op(lambda x: x.logcumsumexp(1), (256, 512)),
    },
    "indexing": {
        "embedding": op(F.embedding, indices(30_000, 8, 256), (30_000, 768)),
        **{f"embedding-bag-{mode}": bags(mode) for mode in ("sum", "mean", "max")},
        "index-select-columns": op(lambda x, at: x.index_select(1, at), MATRIX, indices(1536, 700)),
        "gather": op(lambda x, at: x.gather(1, at), MATRIX, indices(1536, 1024, 500)),
        "index-pairs": op(lambda x, i, j: x[i, j], MATRIX, indices(1024, 300_000), indices(1536, 300_000)),
        "index-add": op(lambda x, at, y: x.index_add(0, at, y), (10_000, 64), indices(10_000, 60_000), (60_000, 64)),
        "scatter-add": op(lambda x, at, y: x.scatter_add(1, at, y), MATRIX, indices(1536, 1024, 500), (1024, 500)),
        "scatter-max": op(
            lambda x, at, y: x.scatter_reduce(0, at[:, None].expand_as(y), y, "amax"),
            (10_000, 64),
            indices(10_000, 60_000),
            (60_000, 64),
        ),
        "histogram": op(lambda x, at, y: x.index_add(0, at, y), (1000,), indices(1000, 500_000), (500_000,)),
        "index-put": op(
            lambda x, at, y: x.index_put((at,), y), MATRIX, lambda: torch.randperm(1024)[:500], (500, 1536)
        ),
        "one-hot": op(lambda at: F.one_hot(at, 1000), indices(1000, 1000)),
    },
    "products": {
        "matmul": op(torch.mm, (512, 768), (768, 640)),
        "matmul-transposed": op(lambda a, b: a.t() @ b, (768, 512), (768, 640)),
        "matmul-deep": op(torch.mm, (32, 20_000), (20_000, 48)),
        "matmul-thin": op(torch.mm, (100_000, 3), (3, 5)),
        "matmul-bfloat16": op(torch.mm, typed(BF16, 512, 768), typed(BF16, 768, 640)),
        "matmul-float64": op(torch.mm, typed(F64, 512, 768), typed(F64, 768, 640)),
        "linear-float64": op(F.linear, typed(F64, 64, 1024), typed(F64, 1000, 1024)),
        "matvec-float64": op(torch.mv, typed(F64, 2000, 1024), typed(F64, 1024)),
        "matmul-int32": op(torch.mm, typed(I32, 256, 300), typed(I32, 300, 200)),
        "matmul-int64": op(torch.mm, typed(I64, 256, 300), typed(I64, 300, 200)),
        "matvec": op(torch.mv, (4000, 1024), (1024,)),
        "linear-few-rows": layer((8, 1024), nn.Linear, 1024, 4096),
        "bmm": op(torch.bmm, (48, 128, 64), (48, 64, 100)),
        "bmm-tiny": op(torch.bmm, (20_000, 4, 4), (20_000, 4, 4)),
        "outer": op(torch.outer, (1500,), (2000,)),
        "cdist": op(torch.cdist, (500, 128), (600, 128)),
    },
    "attention": {
        "attention": attention(256, 256),
        "attention-causal": attention(512, 512, is_causal=True),
        "attention-one-query": attention(1, 2048),
        "attention-two-queries": attention(2, 2048),
        "attention-four-queries": attention(4, 2048),
        "attention-eight-queries": attention(8, 2048),
        "attention-grouped": attention(1, 2048, 32, 8),
    },
    "pools": {
        "max-pool": layer(IMAGE, nn.MaxPool2d, 3, 2, 1),
        "max-pool-indices": layer(IMAGE, nn.MaxPool2d, 2, return_indices=True),
        "max-pool-1d": layer(SOUND, nn.MaxPool1d, 4),
        "max-pool-3d": layer(VOLUME, nn.MaxPool3d, 2),
        "avg-pool": layer(IMAGE, nn.AvgPool2d, 3, 1, 1),
        "adaptive-avg-pool": layer(IMAGE, nn.AdaptiveAvgPool2d, 6),
        "adaptive-max-pool": layer(IMAGE, nn.AdaptiveMaxPool2d, 7),
    },
    "convolutions": {
        "conv-3x3": layer(IMAGE, nn.Conv2d, 64, 64, 3, padding=1),
        "conv-3x3-deep": layer((2, 512, 7, 7), nn.Conv2d, 512, 512, 3, padding=1),
        "conv-1x1": layer(IMAGE, nn.Conv2d, 64, 256, 1),
        "conv-strided": layer(IMAGE, nn.Conv2d, 64, 128, 3, 2, 1),
        "conv-dilated": layer((2, 128, 33, 33), nn.Conv2d, 128, 128, 3, padding=4, dilation=4),
        "conv-stem": layer((2, 3, 224, 224), nn.Conv2d, 3, 64, 7, 2, 3),
        "conv-to-photo": layer(IMAGE, nn.Conv2d, 64, 3, 3, padding=1),
        "conv-grouped": layer((2, 256, 28, 28), nn.Conv2d, 256, 256, 3, padding=1, groups=32),
        "conv-depthwise": layer(IMAGE, nn.Conv2d, 64, 64, 3, padding=1, groups=64),
        "conv-depthwise-7x7": layer((2, 384, 14, 14), nn.Conv2d, 384, 384, 7, padding=3, groups=384),
        "conv-blur": layer(PHOTO, nn.Conv2d, 3, 3, 5, padding=2, groups=3),
        "conv-1d": layer((2, 256, 500), nn.Conv1d, 256, 256, 5, padding=2),
        "conv-1d-waveform": layer((2, 1, 32_000), nn.Conv1d, 1, 128, 10, 5),
        "conv-1d-depthwise": layer((2, 256, 500), nn.Conv1d, 256, 256, 31, padding=15, groups=256),
        "conv-3d": layer(VOLUME, nn.Conv3d, 16, 32, 3, padding=1),
        "conv-transposed": layer((2, 128, 28, 28), nn.ConvTranspose2d, 128, 64, 4, 2, 1),
        "conv-transposed-2x2": layer((2, 128, 28, 28), nn.ConvTranspose2d, 128, 64, 2, 2),
        "conv-transposed-1d": layer((1, 256, 400), nn.ConvTranspose1d, 256, 128, 16, 8, 4),
        "conv-float64": op(F.conv2d, typed(F64, 2, 32, 30, 30), typed(F64, 48, 32, 3, 3)),
    },
    "fourier": {
        "rfft": op(torch.fft.rfft, (600, 2048)),
        "rfft-short": op(torch.fft.rfft, (12_000, 96)),
        "rfft-long": op(torch.fft.rfft, (2, 441_000)),
        "rfft-prime": op(torch.fft.rfft, (100, 4099)),
        "rfft-float64": op(torch.fft.rfft, typed(F64, 500, 1200)),
        "fft-columns": op(lambda x: torch.fft.fft(x, dim=1).real, (6, 500, 300)),
        "fft-mixing": op(lambda x: torch.fft.fft2(x).real, (2, 256, 1024)),
        "fft-filter-2d": op(lambda x, gains: torch.fft.irfft2(torch.fft.rfft2(x) * gains), (48, 128, 128), (128, 65)),
        "fft-convolution": op(long_convolution, (2, 96, 3000), (96, 3000)),
        "stft-and-back": op(resynthesis, (160_000,), partial(torch.hann_window, 1024)),
        "log-mel": op(log_mel, (480_000,), partial(torch.hann_window, 400), partial(torch.rand, 80, 201)),
    },
    "blocks": {
        "conv-norm-relu": layer(IMAGE, normalized, 64, 64, 3, padding=1),
        "inverted-residual": layer((2, 32, 28, 28), inverted_residual, 32),
        "squeeze-excite": op(lambda x, w: x * (x.mean((2, 3)) @ w).sigmoid()[..., None, None], IMAGE, (64, 64)),
        "feed-forward": layer((2, 100, 384), feed_forward, 384),
        "encoder-layer": layer((4, 64, 256), nn.TransformerEncoderLayer, 256, 4, 1024, batch_first=True),
        "lstm-cell": layer((64, 256), nn.LSTMCell, 256, 512),
        "gru-cell": layer((64, 256), nn.GRUCell, 256, 512),
        "rotary": op(rotary, (4, 12, 256, 64), (256, 64), (256, 64)),
        "box-overlaps": op(box_overlaps, (600, 4), (500, 4)),
    },
}
CASES = {name: make for cases in KINDS.values() for name, make in cases.items()}
NAMES = [*KINDS, *CASES]
