"""One program for the prompt and for each token, whose cache is its state."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fxlower
from examples.save_chat import exported
from fxlower.runtime import steps
from tests.programs.models import lowered, reloaded

CAPACITY = 200


@pytest.fixture
def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()


@pytest.fixture
def rows_read(monkeypatch):
    seen, call = [], steps.LoadedPlan.__call__

    def watched(plan, inputs, sizes):
        results = call(plan, inputs, sizes)
        seen.extend(value for name, value in sizes.items() if name.startswith("?"))
        return results

    monkeypatch.setattr(steps.LoadedPlan, "__call__", watched)
    return seen


@torch.no_grad()
def test_a_decoder_gives_eagers_logits_and_reads_what_is_filled(llama, executor, rows_read, tmp_path):
    tokens = torch.randint(50, (CAPACITY,))
    expected, ends = llama(tokens[None]).logits[0], [30, 31, 32, 33, 170, 199, 200]
    program = fxlower.lower(exported(llama, CAPACITY), executor=executor)
    for each in (program.new_session(), reloaded(program, tmp_path, executor=executor), program):
        assert_close([each.run(part) for part in tokens.tensor_split(ends[:-1])], [expected[end - 1] for end in ends])
        with pytest.raises(IndexError, match="out of range"):
            each.run(tokens[:1])
        each.reset()
        assert_close(each.run(tokens[:5]), expected[4])
    assert rows_read[:8] == rows_read[8:16] == [32, 32, 64, 64, 192, 200, 200, 32]
    assert rows_read[16:] == [CAPACITY] * 8, "anyone can write the model's own cache"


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
