"""The models and inputs that are timed: float32, unmodified, and pretrained unless built from a config."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from benchmarks import inputs, networks

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"


class Workload(NamedTuple):
    """A model that takes positional tensors and returns one tensor."""

    model: nn.Module
    args: tuple[torch.Tensor, ...]

    def flops(self) -> int:
        """The floating-point operations of the matmuls, convolutions and attention in one call."""

        def attention(query, key, value, *_, **__) -> int:
            return sdpa_flop_count(query, key, value)

        uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
        with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
            self.model(*self.args)
        return counter.get_total_flops()


class MainOutput(nn.Module):
    """Gives a transformers model the plain signature that every exporter accepts."""

    def __init__(self, model: nn.Module, *names: str, **fixed: object) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.fixed)[0]


class PointwiseChain(nn.Module):
    """A SiLU gate, an RMS norm and a tanh: no matmul, so only fusion helps."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        x = nn.functional.silu(gate) * up
        return torch.tanh(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight)


def tokens(batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Random token ids and their attention mask. Every row but the first ends in padding."""
    lengths = torch.linspace(length, max(length // 4, 1), batch).round()
    mask = (torch.arange(length) < lengths[:, None]).long()
    return torch.randint(1000, 20000, (batch, length)) * mask, mask


def text_encoder(name: str, batch: int, length: int) -> Workload:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    return Workload(MainOutput(model, "input_ids", "attention_mask"), inputs.text(name, batch, length))


def language_model(name: str, batch: int, length: int) -> Workload:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Workload(MainOutput(model, "input_ids", "attention_mask", use_cache=False), inputs.text(name, batch, length))


def image_model(auto_class: str, name: str, height: int, width: int) -> Workload:
    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32)
    return Workload(MainOutput(model, "pixel_values"), (inputs.picture(name, height, width),))


def untrained_image_model(model_type: str, *shape: int, **settings: object) -> Workload:
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    # Without real batch statistics the activations sink into denormals, which are slow.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(shape))
    return Workload(MainOutput(model, "pixel_values"), (torch.randn(shape),))


def whisper_encoder() -> Workload:
    encoder = transformers.AutoModel.from_pretrained(WHISPER, dtype=torch.float32).encoder
    return Workload(MainOutput(encoder, "input_features"), (torch.randn(1, 80, 3000),))


def pointwise(rows: int, width: int) -> Workload:
    return Workload(PointwiseChain(width).eval(), (torch.randn(rows, width), torch.randn(rows, width)))


image_classifier = partial(image_model, "AutoModelForImageClassification")

MAIN: dict[str, Callable[[], Workload]] = {
    "minilm-1x16": partial(text_encoder, MINILM, 1, 16),
    "minilm-8x128": partial(text_encoder, MINILM, 8, 128),
    "bert-1x128": partial(text_encoder, BERT, 1, 128),
    "distilgpt2-1x64": partial(language_model, DISTILGPT2, 1, 64),
    "resnet50": partial(image_classifier, "microsoft/resnet-50", 224, 224),
    "vit-base": partial(image_classifier, "google/vit-base-patch16-224", 224, 224),
    "mobilenet-v2": partial(untrained_image_model, "mobilenet_v2", 1, 3, 224, 224),
    "pointwise": partial(pointwise, 2048, 1024),
}

# To show whether the speed carries over to other widths, lengths and layers.
HELD_OUT: dict[str, Callable[[], Workload]] = {
    "minilm-3x37": partial(text_encoder, MINILM, 3, 37),
    "distilgpt2-2x45": partial(language_model, DISTILGPT2, 2, 45),
    "smollm2-1x256": partial(language_model, SMOLLM2, 1, 256),
    "smollm2-1x1": partial(language_model, SMOLLM2, 1, 1),
    "dinov2-small": partial(image_model, "AutoModel", "facebook/dinov2-small", 182, 238),
    "swin-tiny": partial(untrained_image_model, "swin", 1, 3, 224, 224),
    "whisper-encoder": whisper_encoder,
}


_PICTURE = 1, 3, 224, 224
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "initializer_range": 0.2}
CONVOLUTIONAL: dict[str, Callable[[], Workload]] = {
    **{name: MAIN[name] for name in ("resnet50", "mobilenet-v2")},
    "efficientnet-b0": partial(untrained_image_model, "efficientnet", *_PICTURE, **_B0),
    "convnext-tiny": partial(untrained_image_model, "convnext", *_PICTURE),
    "regnet-y": partial(untrained_image_model, "regnet", *_PICTURE),
    "mobilenet-v1": partial(untrained_image_model, "mobilenet_v1", *_PICTURE),
}
HELD_OUT |= {
    "resnet18-4x160": partial(
        untrained_image_model,
        "resnet",
        4,
        3,
        160,
        160,
        layer_type="basic",
        depths=[2] * 4,
        hidden_sizes=[64, 128, 256, 512],
    ),
    "mobilevit-v2": partial(untrained_image_model, "mobilevitv2", 1, 3, 256, 256),
}
OTHER_KINDS: dict[str, Callable[[], Workload]] = {
    name: lambda make=make: Workload(*make()) for name, make in networks.NETWORKS.items()
}
ALL = MAIN | HELD_OUT | CONVOLUTIONAL | OTHER_KINDS

# Reported, but left out of the means. One is mostly Dynamo's guards, and the other is no real model.
NOT_IN_MEANS = ["minilm-1x16", "pointwise"]


def load(name: str) -> Workload:
    """The named workload, with the same weights and inputs each time."""
    torch.manual_seed(0)
    return ALL[name]()
