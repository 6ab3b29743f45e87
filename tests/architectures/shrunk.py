"""Small versions of the architectures that transformers has, with random weights."""

import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

TASKS = {
    "causal": (transformers.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "image": (transformers.AutoModelForImageClassification, auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "audio": (transformers.AutoModelForAudioClassification, auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES),
}
VOCABULARY = 500
MOST_PARAMETERS = 60e6
_SETTINGS = {
    "width": (64, "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim"),
    "inner width": (
        96,
        "intermediate_size intermediate_size_mlp moe_intermediate_size shared_intermediate_size d_ff ffn_dim "
        "shared_expert_intermediate_size encoder_ffn_dim decoder_ffn_dim",
    ),
    "heads": (
        4,
        "num_attention_heads n_head n_heads encoder_attention_heads decoder_attention_heads mamba_n_heads "
        "linear_num_key_heads linear_num_value_heads",
    ),
    "experts": (4, "num_experts num_local_experts n_routed_experts"),
    "shared or chosen": (2, "num_key_value_heads num_experts_per_tok num_experts_per_token"),
    "features of a head": (
        16,
        "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim kv_lora_rank q_lora_rank linear_key_head_dim "
        "linear_value_head_dim mamba_d_state state_size",
    ),
    "reach": (8, "sliding_window rotary_dim chunk_size mamba_chunk_size"),
    "ones": (1, "n_group topk_group first_k_dense_replace n_shared_experts bos_token_id eos_token_id pad_token_id"),
    "tokens": (VOCABULARY, "vocab_size unpadded_vocab_size vocab_size_per_layer_input"),
}
_OFTEN_UNSET = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"
_DEPTHS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers"


_MIXING = {
    "attn_layer_indices": [1],
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "expert_layer_period": 2,
    "block_types": ["recurrent", "attention"],
    "attention_types": [[["global", "local"], 1]],
}
"""The settings, other than `layer_types`, that give a model of two layers one of each kind."""


def configuration(name, **changes):
    """It keeps one layer of each kind, and has at least two."""
    usual = transformers.AutoConfig.for_model(name)
    parts = {key: own.to_dict() for key in usual.sub_configs if (own := getattr(usual, key, None)) is not None}
    small = {key: _shrunk(own) | {"model_type": own["model_type"]} for key, own in parts.items()}
    return transformers.AutoConfig.for_model(name, **_shrunk(usual.to_dict()) | small | changes)


def _shrunk(usual):
    kinds = list(dict.fromkeys(usual.get("layer_types") or ()))
    if kinds == ["linear_attention"] and "num_key_value_heads" in usual:  # A hybrid whose defaults lack attention.
        kinds.append("full_attention")
    depth = max(len(kinds), 2)
    wanted = {key: size for size, keys in (*_SETTINGS.values(), (depth, _DEPTHS)) for key in keys.split()}
    small = {key: size for key, size in wanted.items() if type(usual.get(key)) is int}
    small |= {key: size for key, size in wanted.items() if key in _OFTEN_UNSET and key in usual}
    small |= {key: value for key, value in _MIXING.items() if key in usual}
    if kinds:
        small["layer_types"] = [kinds[at % len(kinds)] for at in range(depth)]
    if "qk_rope_head_dim" in small:  # Latent attention has a key for each head.
        small["num_key_value_heads"] = _SETTINGS["heads"][0]
    return small


def model_of(task, name, **changes):
    usual, kind = transformers.AutoConfig.for_model(name), TASKS[task][0]
    if task == "causal" and hasattr(usual, "is_decoder"):  # As BERT, which is causal only when told.
        changes["is_decoder"] = True
    config = usual if task == "image" and hasattr(usual, "depths") else configuration(name, **changes)
    with torch.device("meta"):
        if sum(each.numel() for each in kind.from_config(config).parameters()) > MOST_PARAMETERS:
            raise MemoryError("it is still too large")
    model = kind.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.dim() > 1 and not weight.any():  # Ties would decide what a router of zeros chooses.
            torch.nn.init.normal_(weight, std=0.02)
    if task == "image":
        _gather_batch_statistics(model)
    return model


@torch.no_grad()
def _gather_batch_statistics(model):
    """Without real ones, a deep network's activations sink into denormals, where eager itself is far off."""
    if norms := [each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)]:
        for each in norms:
            each.train().momentum = None
        model(**inputs_of("image", model)[1])
        model.eval()


def inputs_of(task, model):
    """Keyword arguments for two calls, of different sizes."""
    if task == "image":
        side = size if isinstance(size := getattr(model.config, "image_size", None), int) else 224
        return [{"pixel_values": torch.randn(batch, 3, side, side)} for batch in (2, 3)]
    if task == "audio":
        return [{model.main_input_name: torch.randn(shape)} for shape in _sounds(model)]
    calls = [{"input_ids": torch.randint(3, 90, shape)} for shape in ((2, 13), (3, 21))]
    for call, length in zip(calls, (5, 7), strict=True) if task == "seq2seq" else ():
        call["decoder_input_ids"] = torch.randint(3, 90, (len(call["input_ids"]), length))
    return [call | ({} if task == "masked" else {"use_cache": False}) for call in calls]


def _sounds(model):
    config = model.config
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return [(batch, config.num_mel_bins, 2 * config.max_source_positions) for batch in (2, 3)]
    if hasattr(config, "num_mel_bins"):
        return [(batch, config.max_length, config.num_mel_bins) for batch in (2, 3)]
    if hasattr(config, "feature_projection_input_dim"):
        return [(batch, frames, config.feature_projection_input_dim) for batch, frames in ((2, 20), (3, 31))]
    return [(2, 4000), (3, 5500)]


def byte_tokenizer():
    """One token for each byte, after a few control tokens."""
    tokens = ["<s>", "</s>", "<|user|>", "<|assistant|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    own = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(tokens)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.add_special_tokens(tokens[:4])
    template = (
        "{% for each in messages %}<|{{ 'assistant' if each.role == 'assistant' else 'user' }}|>{{ each.content }}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, eos_token="</s>", chat_template=template)
