"""Recurrent, diffusion, recommender, graph and audio networks, with random weights and their inputs."""

import itertools

import torch
import transformers
from torch import nn

Network = tuple[nn.Module, tuple[torch.Tensor, ...]]


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.tags = nn.Embedding(20_000, 128), nn.Linear(512, 17)
        self.lstm = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.words(tokens))[0]).log_softmax(-1)


def tagger() -> Network:
    torch._dynamo.config.allow_rnn = True  # Otherwise Dynamo gives no backend the LSTM.
    return Tagger().eval(), (torch.randint(20_000, (8, 32)),)


class Denoiser(nn.Module):
    def __init__(self) -> None:
        import diffusers

        super().__init__()
        self.unet = diffusers.UNet2DModel(
            block_out_channels=(64, 128, 256),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        )

    def forward(self, noisy: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        return self.unet(noisy, step).sample


def perceptron(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))


class Recommender(nn.Module):
    """As DLRM: bags of sparse features and a few dense ones, and the dot products of all their pairs."""

    def __init__(self, tables: int, width: int) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(50_000, width, mode="sum") for _ in range(tables))
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.bottom, self.top = perceptron(13, 512, 256, width), perceptron(self.pairs.shape[1] + width, 512, 256)
        self.head = nn.Linear(256, 1)

    def forward(self, dense: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        x = self.bottom(dense)
        features = torch.stack([x, *(bag(indices[at], offsets) for at, bag in enumerate(self.bags))], 1)
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.head(self.top(torch.cat([x, products], 1)))


def recommender() -> Network:
    offsets = torch.randint(2560, (256,)).sort().values
    return Recommender(26, 64).eval(), (torch.randn(256, 13), torch.randint(50_000, (26, 2560)), offsets - offsets[0])


class GraphNetwork(nn.Module):
    """As GraphSAGE: each node meets the mean of its neighbours."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * a, b) for a, b in itertools.pairwise(widths))

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        source, target = edges
        degrees = x.new_zeros(len(x)).index_add(0, target, x.new_ones(len(target))).clamp(min=1)
        for layer in self.layers:
            neighbours = torch.zeros_like(x).index_add(0, target, x[source]) / degrees[:, None]
            x = layer(torch.cat([x, neighbours], 1)).relu()
        return x


def audio_encoder() -> Network:
    """wav2vec 2.0's convolutions, on three seconds."""
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=1))
    return model.feature_extractor.eval(), (torch.randn(1, 48_000),)


NETWORKS = {
    "lstm-tagger": tagger,
    "unet": lambda: (Denoiser().eval(), (torch.randn(1, 3, 64, 64), torch.tensor([500]))),
    "recommender": recommender,
    "graph": lambda: (
        GraphNetwork(128, 128, 128, 40).eval(),
        (torch.randn(10_000, 128), torch.randint(10_000, (2, 100_000))),
    ),
    "audio": audio_encoder,
}
