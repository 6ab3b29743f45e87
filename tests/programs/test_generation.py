"""One program for the prompt and for each token, whose cache is its state."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fxlower
from tests.programs.models import StaticCached, exported_decoder, lowered, reloaded
from tests.support import EXECUTORS, pages_touched

CAPACITY = 200


@pytest.fixture
def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()


@torch.no_grad()
def test_a_decoder_gives_eagers_logits_between_calls_that_fail(llama, executor, tmp_path):
    tokens = torch.randint(50, (CAPACITY,))
    expected, ends = llama(tokens[None]).logits[0], [30, 31, 32, 33, 170, 199, 200]
    program = fxlower.lower(exported_decoder(llama, CAPACITY), executor=executor)
    for each in (program.new_session(), reloaded(program, tmp_path, executor=executor), program):
        for part, end in zip(tokens.tensor_split(ends[:-1]), ends, strict=True):
            for refused in (part + 50, tokens.repeat(2)[: CAPACITY - end + len(part) + 1]):
                with pytest.raises(IndexError, match="out of range"):
                    each.run(refused)
            assert_close(each.run(part), expected[end - 1])
        each.reset()
        assert_close(each.run(tokens[:5]), expected[4])


@pytest.mark.skipif("native" not in EXECUTORS, reason="it needs the native executor")
def test_a_token_touches_what_is_filled_of_a_decoders_cache(llama, tmp_path):
    program = reloaded(fxlower.lower(exported_decoder(llama, 1 << 18)), tmp_path)  # Each layer's keys take 4,096 pages.
    program.run(torch.tensor([1]))
    assert pages_touched(program.new_session().run, torch.tensor([1])) < 500


def test_a_cache_whose_state_export_bakes_in_is_refused(llama):
    calls = [(each,) for each in torch.randint(50, (15,)).split([5, 6, 4])]
    mistral = transformers.MistralForCausalLM(transformers.MistralConfig(**llama.config.to_dict(), sliding_window=8))
    with pytest.raises(ValueError, match="call"):
        fxlower.lower(StaticCached(mistral.eval(), 40), examples=calls)


@torch.no_grad()
def test_transformers_own_wrapper(llama, tmp_path):
    cache = {"batch_size": 1, "max_cache_len": 40, "device": "cpu"}
    llama.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    tokens, length = torch.randint(50, (1, 9)), torch.export.Dim("length", max=39)
    inputs = {"input_ids": tokens[:, :8], "cache_position": torch.arange(8)}
    shapes = {"input_ids": {1: length}, "cache_position": {0: length}}
    wrapper = transformers.TorchExportableModuleWithStaticCache(llama, **cache)
    program = reloaded(lowered(wrapper, kwargs=inputs, dynamic_shapes=shapes), tmp_path)
    parts = [program.run(**inputs), program.run(input_ids=tokens[:, 8:], cache_position=torch.tensor([8]))]
    assert_close(torch.cat(parts, 1), llama(tokens).logits)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.values = torch.zeros(1, 1, CAPACITY, 4), torch.zeros(1, 1, CAPACITY, 4)

    def forward(self, query, row, position, shown):
        keys, values = (each.index_copy_(2, position, row) for each in (self.keys, self.values))
        return nn.functional.scaled_dot_product_attention(query, keys, values, torch.arange(CAPACITY)[None] < shown)


@pytest.mark.parametrize(
    "calls",
    [
        [(1, math.nan, 150, 1)],
        [(1, math.nan, 150, 0), (1, 1, 0, 1)],
        [(1, 1, 0, 170)],
        [(math.inf, -1, 0, 1)],
    ],
    ids=["NaN behind the mask", "an earlier NaN behind it", "unfilled rows shown", "an infinite query"],
)
def test_skipping_changes_no_answer(calls, executor, tmp_path):
    def arguments(query, row, position, shown):
        return (
            torch.full((1, 1, 1, 4), float(query)),
            torch.full((1, 1, 1, 4), float(row)),
            torch.tensor([position]),
            torch.tensor(shown),
        )

    program, eager = reloaded(lowered(Cached(), *arguments(*calls[0])), tmp_path, executor=executor), Cached()
    compiled = torch.compile(Cached(), backend="fxlower", options={"executor": executor}, fullgraph=True)
    results = [[each(*arguments(*call)) for call in calls][-1] for each in (program.run, compiled, eager)]
    assert_close(results[:2], results[2:] * 2, equal_nan=True)
