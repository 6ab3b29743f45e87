"""Architectures from transformers, at the smallest sizes that keep what is particular to each, with random weights."""

import torch
import transformers

from benchmarks.workloads import MainOutput, Workload

VOCABULARY = 99
LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = {**LAYER, "vocab_size": VOCABULARY}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "vocab_size": VOCABULARY}
WHISPER = {
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 15,
    "vocab_size": VOCABULARY,
    **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in
       {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()},
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
    "begin_suppress_tokens": None,
}  # fmt: skip


def build(auto_class, model_type, **settings):
    """Freshly made norms and biases are ones and zeros, which would hide a swapped or dropped operand."""
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor += 0.1 * (torch.rand_like(tensor) if "running_var" in name else torch.randn_like(tensor))
    return model.eval()


def padded_tokens(batch, length, *, left=False):
    mask = (torch.arange(length) < length - 2 * torch.arange(batch)[:, None]).long()
    mask = mask.flip(1) if left else mask
    return torch.randint(3, VOCABULARY, (batch, length)) * mask, mask


def text(model_type, auto_class=transformers.AutoModel, **settings):
    model = build(auto_class, model_type, **settings)
    return Workload(MainOutput(model, "input_ids", "attention_mask"), padded_tokens(2, 11))


def image(model_type, height, width, **settings):
    model = build(transformers.AutoModel, model_type, **settings)
    return Workload(MainOutput(model, "pixel_values"), (torch.randn(2, 3, height, width),))


def wav2vec2():
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2)}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 4}
    model = build(transformers.AutoModel, "wav2vec2", **LAYER, **convolutions, **positions)
    return Workload(MainOutput(model, "input_values"), (torch.randn(2, 200),))


def whisper_encoder():
    model = build(transformers.AutoModel, "whisper", **WHISPER)
    return Workload(MainOutput(model.encoder, "input_features"), (torch.randn(2, 8, 30),))


ENCODERS = {
    "bert": lambda: text("bert", **TEXT),
    "mpnet: bucketed relative positions": lambda: text("mpnet", **TEXT),
    "t5: relative position bias": lambda: text("t5", transformers.AutoModelForTextEncoding, **T5),
    "deberta: disentangled attention": lambda: text(
        "deberta-v2", **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"], position_buckets=8
    ),
    "dinov2: interpolated positions": lambda: image("dinov2", 28, 20, **LAYER, image_size=16, patch_size=4),
    "swin: shifted windows": lambda: image(
        "swin", 16, 16, image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
    ),
    "resnet": lambda: image("resnet", 33, 31, embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1]),
    "convnext: depthwise": lambda: image("convnext", 32, 24, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]),
    "wav2vec2: grouped 1-d convolutions": wav2vec2,
    "whisper: strided 1-d convolutions": whisper_encoder,
}
