"""`generate()` on a compiled forward gives eager's tokens, with no fallback, and stops compiling once it is warm."""

import copy
import functools

import pytest
import torch
import transformers

from benchmarks.measure import relative_error
from tests.models import zoo
from tests.support import EXECUTORS, Compiled

TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, {**zoo.TEXT, **TOKENS, "num_key_value_heads": 2}),
    "gpt2": (transformers.AutoModelForCausalLM, {**TOKENS, "n_embd": 32, "n_layer": 1, "n_head": 4, "vocab_size": 99}),
    "t5": (transformers.AutoModelForSeq2SeqLM, {**zoo.T5, "decoder_start_token_id": 0}),
    "whisper": (transformers.AutoModelForSpeechSeq2Seq, zoo.WHISPER),
}
MODES = {
    "greedy": (1, {}),
    "padded batch": (3, {}),
    "beam search": (1, {"num_beams": 3}),
    "static cache": (2, {"cache_implementation": "static", "max_cache_len": 32}),
}
# Every model meets every mode. The executors take turns, so that each meets every model and every mode.
CASES = [
    (model, mode, EXECUTORS[(row + column) % len(EXECUTORS)])
    for row, model in enumerate(MODELS)
    for column, mode in enumerate(MODES)
]


def build(name):
    auto_class, settings = MODELS[name]
    return zoo.build(auto_class, name, **settings)


def compile_forward(model, executor, **how):
    """As `model.forward = torch.compile(model.forward, ...)`. `generate` reads the signature."""
    compiled = Compiled(model.forward, executor, **how)
    model.forward = functools.wraps(model.forward)(lambda *args, **kwargs: compiled(*args, **kwargs))
    return compiled


def generate(model, batch, length, **settings):
    """The tokens, and the logits of every step."""
    torch.manual_seed(length)
    if model.main_input_name == "input_features":
        prompt = {"input_features": torch.randn(batch, 8, 30), "force_unique_generate_call": True}
    else:
        ids, mask = zoo.padded_tokens(batch, length, left=not model.config.is_encoder_decoder)
        prompt = {"input_ids": ids, "attention_mask": mask}
    steps = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    result = model.generate(**prompt, **steps, **settings, return_dict_in_generate=True, output_logits=True)
    return result.sequences, torch.stack(result.logits)


@pytest.mark.parametrize(("name", "mode", "executor"), CASES)
def test_generate(name, mode, executor):
    batch, settings = MODES[mode]
    eager, model = build(name), build(name)
    compiled = compile_forward(model, executor, dynamic=True)
    graphs = []
    for length in (7, 13):
        expected = generate(eager, batch, length, **settings)
        torch.testing.assert_close(generate(model, batch, length, **settings), expected, rtol=1e-4, atol=1e-4)
        graphs.append(len(compiled.graphs))
    assert graphs[0] == graphs[1]


def test_default_settings_stop_compiling_after_two_prompts():
    eager, model = build("llama"), build("llama")
    compiled = compile_forward(model, "auto")
    graphs = []
    for length in (7, 13, 5, 20):
        assert generate(model, 1, length)[0].equal(generate(eager, 1, length)[0])
        graphs.append(len(compiled.graphs))
    assert graphs[1] == graphs[-1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_sixteen_bit_checkpoints_are_as_accurate_as_in_eager(dtype, executor):
    model, (ids, _) = build("llama").to(dtype), zoo.padded_tokens(4, 30)
    eager, ours = (run(ids, use_cache=False).logits for run in (model, Compiled(model, executor)))
    exact = model.float()(ids).logits
    assert ours.dtype == dtype
    assert relative_error(ours, exact) <= 1.5 * relative_error(eager, exact)


def test_the_documented_recipe_compiles_and_a_copy_runs_its_own_weights():
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[1, 50, 60]])
    expected = model.generate(prompt, max_new_tokens=3)
    model.compile(backend="fxlower", dynamic=True, fullgraph=True)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model.generate(prompt, max_new_tokens=3), expected)
    assert any(event.name.startswith("fxlower::") for event in profile.events())
    clone = copy.deepcopy(model)
    with torch.no_grad():
        clone.lm_head.weight.zero_()
        assert not clone(prompt).logits.any()
