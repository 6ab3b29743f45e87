"""Seeded small networks on images, sequences and vectors, and calls of them with sizes that reach 0 and 1."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tests.entries import Calls

WIDTHS = [1, 3, 8, 16, 24, 64, 72, 130]
ACTIVATIONS = [nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Hardswish, nn.LeakyReLU, nn.Softplus]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, width, heads, groups, masking):
        super().__init__()
        self.sizes, self.masking = [heads * 8, groups * 8, groups * 8], masking
        self.inward, self.outward = nn.Linear(width, sum(self.sizes)), nn.Linear(heads * 8, width)

    def forward(self, x):
        q, k, v = (each.unflatten(2, (-1, 8)).transpose(1, 2) for each in self.inward(x).split(self.sizes, 2))
        places = torch.arange(x.shape[1])
        mask = (places[:, None] - places).abs() < 3 if self.masking == "window" else None
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.masking == "causal", enable_gqa=True)
        return x + self.outward(mixed.transpose(1, 2).flatten(2))


class SamePadded(nn.Conv2d):
    def forward(self, x):
        taps, stride = self.kernel_size[0], self.stride[0]
        height, width = (max((math.ceil(n / stride) - 1) * stride + taps - n, 0) for n in x.shape[2:])
        return super().forward(F.pad(x, (width // 2, width - width // 2, height // 2, height - height // 2)))


def with_first_halved(x):
    x = x.clone()
    x[:, :1] *= 0.5
    return x


@dataclass
class Network:
    model: nn.Sequential
    calls: list[torch.Tensor]
    """The first has no size below 2, so it can be exported."""
    options: dict
    dynamic: bool


class Generator:
    """Each method adds layers for one layout of the activations, and returns the method for the next."""

    def __init__(self, seed):
        self.rng, self.layers = random.Random(seed), []
        self.width = self.rng.choice(WIDTHS)

    def _widen(self):
        before, self.width = self.width, self.rng.choice(WIDTHS)
        return before, self.width

    def _pick(self, *makers):
        self.layers.append(self.rng.choice(makers)())

    def image(self):
        rng, width = self.rng, self.width
        taps, stride, roll = rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 2]), rng.random()
        if roll < 0.12:
            self.layers.append(Calls(lambda x: x.flatten(2).transpose(1, 2)))
            return self.sequence
        if roll < 0.2:
            side = rng.choice([1, 2, 3])
            self.layers += [nn.AdaptiveAvgPool2d(side), nn.Flatten()]
            self.width *= side * side
            return self.vector
        if roll < 0.28:
            self.layers += [nn.Flatten(), nn.LazyLinear(self._widen()[1])]
            return self.vector
        self._pick(
            lambda: nn.Conv2d(*self._widen(), taps, stride, taps // 2, bias=rng.random() < 0.5),
            lambda: nn.Conv2d(*self._widen(), taps, padding=2 * (taps // 2), dilation=2),
            lambda: Residual(nn.Conv2d(width, width, 3, padding=1, groups=rng.choice([1, width])), nn.ReLU()),
            lambda: SamePadded(*self._widen(), taps, stride),
            lambda: nn.ConvTranspose2d(*self._widen(), taps, stride),
            lambda: nn.BatchNorm2d(width),
            lambda: rng.choice([nn.MaxPool2d, nn.AvgPool2d])(3, stride, 1),
            lambda: nn.Upsample(scale_factor=rng.choice([2, 1.5, 1.2]), mode=rng.choice(["nearest", "bilinear"])),
            lambda: rng.choice(ACTIVATIONS)(),
            lambda: Calls(with_first_halved),
        )
        return self.image

    def sequence(self):
        rng, width = self.rng, self.width
        if rng.random() < 0.15:
            self._pick(lambda: Calls(lambda x: x.sum(1)), lambda: Calls(lambda x: x[:, -1]))
            return self.vector
        self._pick(
            lambda: Attention(width, *rng.choice([(1, 1), (4, 2), (3, 3)]), rng.choice([None, "causal", "window"])),
            lambda: Residual(nn.Linear(width, 64), rng.choice(ACTIVATIONS)(), nn.Linear(64, width)),
            lambda: nn.Sequential(
                Calls(lambda x: x.mT), nn.Conv1d(*self._widen(), 3, padding=1), Calls(lambda x: x.mT)
            ),
            lambda: Calls(lambda x: x.cumsum(1) * (x.shape[1] + 1) ** -0.5),
            lambda: Calls(lambda x: torch.cat([x, x[:, ::2]], 1)),
            lambda: Calls(lambda x: x.sort(1).values),
            lambda: Calls(lambda x: x + x.softmax(1)),
            lambda: Calls(with_first_halved),
            self._on_features,
        )
        return self.sequence

    def vector(self):
        self.layers.append(self._on_features())
        return self.vector

    def _on_features(self):
        norms = [lambda: nn.LayerNorm(self.width), lambda: nn.RMSNorm(self.width)] * (self.width >= 16)
        linear = [lambda: nn.Linear(*self._widen())] * 3
        return self.rng.choice(
            [*linear, *norms, self.rng.choice(ACTIVATIONS), lambda: Calls(lambda x: x.sort().values)]
        )()


def generate(seed):
    generator = Generator(seed)
    rng, width = generator.rng, generator.width
    torch.manual_seed(seed)
    kind = rng.choice(["image", "image", "sequence", "tokens", "vector"])
    if kind == "tokens":
        generator.layers.append(nn.Embedding(20, width))
    step = generator.sequence if kind == "tokens" else getattr(generator, kind)
    for _ in range(rng.randint(2, 6)):
        step = step()

    def sample(batch, first, second):
        if kind == "tokens":
            return torch.randint(20, (batch, first))
        return torch.randn(
            {"image": (batch, width, first, second), "sequence": (batch, first, width)}.get(kind, (batch, width))
        )

    sizes = [rng.randint(2, 4), rng.randint(7, 12), rng.randint(7, 12)]
    calls = [sample(*sizes), *(sample(*(rng.choice([n, n, 0, 1, 1, 2, 19]) for n in sizes)) for _ in range(3))]
    model = nn.Sequential(*generator.layers).eval()
    with torch.no_grad():
        model(calls[0])
    options = rng.choice([{}, {}, {"freeze": True}, *({"precision": each} for each in ("bfloat16", "int8", "int4"))])
    return Network(model, calls, options, rng.random() < 0.8)
