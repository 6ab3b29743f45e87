"""Small models that between them use every part of a saved program."""

import torch
from torch import nn

import fxlower

aten = torch.ops.aten
ANY = torch.export.Dim.DYNAMIC


class Running(nn.Module):
    """Has a buffer that does not start as zeros, and a plain tensor that does."""

    def __init__(self):
        super().__init__()
        self.linear, self.total = nn.Linear(4, 3), torch.zeros(3)
        self.register_buffer("calls", torch.tensor(5))

    def forward(self, x):
        self.calls.add_(1)
        return self.total.add_(self.linear(x).sum(0)) * self.calls


class Medley(nn.Module):
    """The model of version 1's fixture. Do not change it."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.linear = nn.Embedding(9, 64), nn.LayerNorm(64), nn.Linear(64, 16)
        self.conv = nn.Conv1d(16, 4, 3, padding=1, groups=2)
        self.register_buffer("seen", torch.ones(9))

    def forward(self, tokens, *, scales):
        self.seen.index_add_(0, tokens, torch.ones(tokens.shape))
        x = nn.functional.gelu(self.linear(self.norm(self.table(tokens))))
        heads = x[None, None]
        x = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[0]
        x = nn.functional.max_pool2d(self.conv(x.transpose(1, 2))[None], (1, 2))[0, 0]
        x = torch.cat([nn.functional.pad(x, (1, 0)), x[:, 1::2].cumsum(1)], 1).softmax(1) * scales["x"]
        x = torch.cond(tokens[0] > 3, lambda y: y.sigmoid(), lambda y: y[1:] - 1, (x,))
        _, y = torch.while_loop(
            lambda n, y: n < 3, lambda n, y: (n + 1, y * 2), (tokens[1].clone(), x.amax() * scales["x"][:, 0])
        )
        return {
            "x": x,
            "more": (y, self.seen.topk(2).values, (tokens > 4).nonzero(), tokens.argmax()),
            "rows": tokens.shape[0],
        }


def lowered(model, *args, dynamic_shapes=None, kwargs=None, **options):
    with torch.no_grad():
        return fxlower.lower(torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes), **options)


def medley(model, **options):
    shapes = {"tokens": {0: torch.export.Dim.AUTO}, "scales": {"x": None}}
    return lowered(model, torch.arange(9), kwargs={"scales": {"x": torch.ones(4, 1)}}, dynamic_shapes=shapes, **options)


def reloaded(program, folder, **options):
    program.save(folder / "model.fxl")
    return fxlower.load(folder / "model.fxl", **options)


class SecondMedley(nn.Module):
    """The model of version 2's fixture, in int8. Do not change it.

    Its convolution's windows and weights quantise without loss, so eager's answers serve.
    """

    def __init__(self):
        super().__init__()
        self.bags, self.conv = nn.EmbeddingBag(9, 4), nn.Conv1d(64, 16, 1)
        self.conv.weight.data = torch.eye(16, 64)[..., None] * torch.randn(16, 1, 1)

    def forward(self, tokens, scales):
        hot = nn.functional.one_hot(tokens, 64).T[None] * scales[0]
        heads = self.bags(tokens[:8].view(4, 2))[None, None] * scales
        result, normalizer = aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads)
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return self.conv(hot).cummax(2).values, *backward(heads, heads, heads, heads, result, normalizer, 0.0, False)


class ThirdMedley(nn.Module):
    """The model of version 3's fixture. Do not change it."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(9, 4), nn.Bilinear(4, 4, 20)

    def forward(self, tokens, scales):
        x = self.table(tokens) * tokens.shape[0] ** -0.5
        x[1:3] = x[3:5] * scales[0]
        return (self.mix(x, x),)


class Decoder(nn.Module):
    """One layer of attention, over a cache that is read up to a position."""

    def __init__(self, capacity=16, width=64):
        super().__init__()
        self.table, self.norm, self.mix = nn.Embedding(9, width), nn.RMSNorm(width), nn.Linear(width, 3 * width)
        self.up, self.head = nn.Linear(width, 2 * width), nn.Linear(width, 20)
        for name in ("keys", "values"):
            cache = fxlower.resizable(torch.zeros(1, 4, capacity, width // 4), capacity=2)
            self.register_buffer(name, cache, persistent=False)

    @staticmethod
    def like(model, capacity):
        (twin := Decoder(capacity)).load_state_dict(model.state_dict())
        return twin

    def forward(self, tokens, position, heard=0):
        x, places = self.table(tokens) + heard, torch.arange(tokens.shape[0]) + position
        q, k, v = self.mix(self.norm(x)).view(1, -1, 12, x.shape[1] // 4).transpose(1, 2).chunk(3, 1)
        stop = position + tokens.shape[0]
        k, v = (
            cache.index_copy_(2, places, new).narrow(2, 0, stop) for cache, new in ((self.keys, k), (self.values, v))
        )
        seen = nn.functional.scaled_dot_product_attention(q, k, v, torch.arange(stop) <= places[:, None])
        gate, up = self.up(self.norm(x := x + seen[0].transpose(0, 1).flatten(1))).chunk(2, -1)
        return self.head((x + nn.functional.silu(gate) * up)[-1:])


class Transcriber(nn.Module):
    """`listen` leaves in the state what `write` reads."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.heard = nn.Linear(64, 64), Decoder(), torch.zeros(64)

    def listen(self, sound):
        self.heard.copy_(self.encoder(sound).mean(0))

    def write(self, tokens, position):
        return self.decoder(tokens, position, self.heard)


class StaticCached(nn.Module):
    """A transformers decoder with its own static cache, which takes the tokens that follow those it has seen."""

    def __init__(self, model, capacity):
        from transformers import StaticCache

        super().__init__()
        config = model.config
        self.model, self.cache = model, StaticCache(config, max_cache_len=capacity)
        self.cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, model.device)

    def forward(self, tokens):
        return self.model(tokens[None], past_key_values=self.cache, logits_to_keep=1).logits[0, 0].float()


@torch.no_grad()
def exported_decoder(model, capacity):
    return torch.export.export(StaticCached(model, capacity), (torch.arange(3),), dynamic_shapes=[{0: ANY}])
