import itertools

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import fxlower
from tests.entries import ENTRIES, through
from tests.support import EXECUTORS, assert_like_eager

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


class Documents(nn.Module):
    """Grouped heads, a capped score with a bias by distance, and a mask by which some queries see nothing."""

    def __init__(self):
        super().__init__()
        self.slopes, self.table = nn.Parameter(torch.rand(4), False), nn.Parameter(torch.randn(4, 9), False)

    def forward(self, x, documents):
        q, k, v = (each.transpose(1, 2) for each in x.unflatten(2, (8, 8)).split([4, 2, 2], 2))

        def score_mod(score, b, h, i, j):
            bias = self.table[h][(i - j).clamp(-4, 4) + 4] + self.slopes[h] * (j - i).to(torch.float32)
            return 5 * (score / 5).tanh() + bias

        def mask_mod(b, h, i, j):
            return (i >= j) & (documents[i] == documents[j]) & (documents[i] != b)

        one, lengths = torch.ones(1, 1, 1, dtype=torch.int32), (q.shape[2], k.shape[2])
        mask = BlockMask.from_kv_blocks(one, one[None] - 1, None, None, 128, mask_mod, lengths, compute_q_blocks=False)
        result, more = flex_attention(
            q, k, v[..., :5], score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return result, more.lse


def inputs(batch, length):
    return torch.randn(batch, length, 64), torch.randint(3, (length,))


@torch.no_grad()
@pytest.mark.parametrize(("entry", "executor"), list(zip(ENTRIES, itertools.cycle(EXECUTORS))))
def test_flex_attention_with_every_feature(executor, entry):
    model = Documents()
    compiled = through(entry, model, *inputs(3, 20), executor=executor)
    for args in (inputs(3, 20), inputs(5, 101)):
        torch.testing.assert_close(compiled(*args), model(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_flex_attention_keeps_eagers_strides_and_hides_masked_keys(executor, dtype):
    q, k, v = (torch.randn(batch, length, 2, 8, dtype=dtype) for batch, length in [(2, 70), (1, 9), (1, 9)])
    k[:, -1] = torch.nan
    mask = create_block_mask(lambda b, h, i, j: j < 8, 2, None, 70, 9, device="cpu")

    def attend(*operands):
        return flex_attention(*(each.transpose(1, 2) for each in operands), block_mask=mask, scale=0.3)

    assert_like_eager(attend, q, k, v, executor=executor)


def test_flex_attention_never_holds_all_the_scores():
    x = torch.randn(1, 2, 512, 4)
    (graph,) = (each.graph for each in assert_like_eager(flex_attention, x, x, x).graphs)
    assert max(value.type.numel for node in graph.walk() for value in node.outputs) <= 2 * 512 * 512 // 8


def test_a_score_mod_may_compute_with_vectors():
    points, mixing, limit = torch.randn(2, 6, 3), torch.randn(3, 3), 2.5

    def score_mod(score, b, h, i, j):
        gap = points.index_select(1, i[None]).transpose(0, 2)[:, 0].t()[h] - points[h, j]
        features = torch.stack([(gap @ mixing).sigmoid().sum(), gap.cumsum(0)[1], score]).softmax(0)
        return score + features.amax() * limit + gap.argmax() + (i * 2**40 + j) % 3

    x = torch.randn(2, 2, 6, 4)
    assert_like_eager(lambda x: flex_attention(x, x, x, score_mod), x, executor="auto")


def test_a_score_mod_that_cannot_be_batched_stays_in_pytorch():
    def attend(x):
        return flex_attention(x, x, x, lambda score, *place: nn.functional.pad(score[None], (1, 0)).amax())

    with pytest.warns(fxlower.FallbackWarning, match="score_mod or mask_mod needs pad"):
        assert_like_eager(attend, torch.randn(1, 2, 6, 4), fallback=True)
