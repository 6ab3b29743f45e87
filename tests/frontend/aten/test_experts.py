"""Mixtures of experts, in each way that models spell them."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (defines its op)
from torch import nn

import fxlower
from tests.entries import ENTRIES, exported, through
from tests.support import assert_like_eager

EXPERTS, CHOSEN, WIDTH = 8, 2, 64


def sorted_rows(multiply):
    def experts(x, weights, chosen):
        groups, order = chosen.flatten().sort(stable=True)
        ends = torch.histc(groups.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        rows = multiply(x[order // CHOSEN], weights.mT, ends)
        return torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, chosen.shape)

    return experts


def gathered(x, weights, chosen):
    return (weights[chosen.flatten()] @ x.repeat_interleave(CHOSEN, 0)[..., None])[..., 0].unflatten(0, chosen.shape)


SPELLINGS = {
    "grouped": sorted_rows(torch.ops.transformers.grouped_mm_fallback),
    "gathered": gathered,
    "einsum": lambda x, weights, chosen: torch.einsum("ti,taoi->tao", x, weights[chosen]),
}


class Mixture(nn.Module):
    def __init__(self, spelling, outputs=80):
        super().__init__()
        self.spelling, self.router = spelling, nn.Linear(WIDTH, EXPERTS)
        self.weights = nn.Parameter(torch.randn(EXPERTS, outputs, WIDTH) / 8)

    def forward(self, x):
        shares, chosen = self.router(x).softmax(1).topk(CHOSEN)
        return (F.silu(SPELLINGS[self.spelling](x, self.weights, chosen)) * shares[..., None]).sum(1)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("spelling", SPELLINGS)
@torch.no_grad()
def test_a_mixture_gives_eagers_answer(spelling, entry, executor):
    model = Mixture(spelling)
    run = through(entry, model, torch.randn(5, WIDTH), executor=executor)
    for tokens in (5, 2, 150):
        torch.testing.assert_close(run(x := torch.randn(tokens, WIDTH)), model(x))


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(1).topk(CHOSEN)
        total, masks = torch.zeros_like(x), F.one_hot(chosen, EXPERTS).permute(2, 1, 0)
        for expert, mask in zip(self.experts, masks[: len(self.experts)], strict=True):
            ranks, tokens = torch.where(mask)
            total.index_add_(0, tokens, F.silu(expert(x[tokens])) * shares[tokens, ranks, None])
        return total


@pytest.mark.parametrize("entry", ENTRIES)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
@torch.no_grad()
def test_a_loop_over_experts_gives_eagers_answer(entry, executor):
    model = Looped()
    run = through(entry, model, torch.randn(5, WIDTH), executor=executor)
    for tokens in (5, 2, 700, 40):
        torch.testing.assert_close(run(x := torch.randn(tokens, WIDTH)), model(x))


@pytest.mark.parametrize("trains", [False, True])
def test_layers_that_loop_over_experts_share_their_graphs_and_need_no_flag(trains):
    eager = nn.Sequential(Looped(), Looped()).requires_grad_(trains)
    model = fxlower.compile(copy.deepcopy(eager), fallback=False)
    for tokens in (5, 1, 40):
        got, want = model(x := torch.randn(tokens, WIDTH, requires_grad=trains)), eager(x)
        torch.testing.assert_close(got, want)
    if trains:
        pairs = (got, model), (want, eager)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [*each.parameters()]) for y, each in pairs))
    assert (len(fxlower.stats(model).graphs), fxlower.stats(model).calls) == (2, 6)  # One is for the size of 1.


class Selecting(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use = use

    def forward(self, x):
        total = x.new_zeros(())
        for least in (0, 1):
            total = total + self.use(x[x[:, 0] > least], x)
        return total


USES_OF_A_COUNT = {
    "broadcast": lambda rows, x: (rows + x).sum(),
    "squeeze": lambda rows, x: rows.squeeze().dim() + rows.squeeze().sum(),
    "view or copy": lambda rows, x: rows.T.contiguous().add_(1).sum() + rows.sum(),
    "layout": lambda rows, x: int(rows.T.is_contiguous()),
    "branch": lambda rows, x: rows.sum() if len(rows) > 1 else x.sum(),
}


@pytest.mark.parametrize("use", USES_OF_A_COUNT)
def test_a_loop_that_does_not_compile_for_every_count_stays_in_eager(use):
    eager = Selecting(USES_OF_A_COUNT[use])
    model = fxlower.compile(copy.copy(eager), fallback=False)
    for x in torch.tensor([[[2.0, 1], [3, 4], [5, 6]], [[2, 1], [-3, 4], [-5, 6]]]):
        torch.testing.assert_close(model(x), eager(x))
    assert any("all of forward runs in eager" in each.reason for each in fxlower.stats(model).graph_breaks)


@pytest.mark.parametrize(("precision", "error"), [("exact", 1e-6), ("bfloat16", 0.01), ("int8", 0.03), ("int4", 0.2)])
@torch.no_grad()
def test_a_loop_over_experts_is_one_native_call(precision, error):
    model = Looped()
    options = {"precision": precision, "keep_exact": ["router"] * (precision != "exact"), "executor": "native"}
    program = fxlower.lower(exported(model, torch.randn(5, WIDTH)), **options)
    want = model(x := torch.randn(700, WIDTH))
    assert (program.run(x) - want).norm() / want.norm() < error
    with torch.profiler.profile() as profile:
        program.run(x)
    assert [each.name for each in profile.events() if re.match("fxlower::n", each.name)] == ["fxlower::native"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_no_spelling_copies_the_weights(spelling):
    program = fxlower.lower(exported(Mixture(spelling), torch.randn(5, WIDTH)))
    assert "grouped_matmul" in str(program)
    assert not re.search(r",(80,64|64,80)\] = take", str(program))


@pytest.mark.parametrize(
    ("precision", "error", "share"), [("bfloat16", 0.01, 0.55), ("int8", 0.03, 0.3), ("int4", 0.2, 0.2)]
)
@torch.no_grad()
def test_experts_are_narrowed(precision, error, share, executor, tmp_path):
    model = Mixture("grouped", outputs=260)
    fxlower.lower(exported(model, torch.randn(5, WIDTH)), precision=precision).save(path := tmp_path / "model.fxl")
    assert path.stat().st_size <= share * model.weights.nbytes + 20_000
    program = fxlower.load(path, executor=executor)
    for tokens in (2, 150):
        want = model(x := torch.randn(tokens, WIDTH))
        assert 1e-4 < (program.run(x) - want).norm() / want.norm() < error


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@torch.no_grad()
def test_groups_of_any_length_on_any_threads(dtype, freeze, is_transposed):
    weights = nn.Parameter((torch.randn(5, 70, 200) if is_transposed else torch.randn(5, 200, 70).mT).to(dtype) / 8)
    multiply = torch.ops.transformers.grouped_mm_fallback
    run = through("torch.compile", lambda x, ends: multiply(x, weights, ends), freeze=freeze)
    for threads, lengths in [(1, [0, 1, 0, 4, 5]), (3, [300, 0, 2, 49, 0]), (2, [0, 0, 0, 0, 17]), (2, [0] * 5)]:
        torch.set_num_threads(threads)
        x, ends = torch.randn(sum(lengths) + 3, 70).to(dtype), torch.tensor(lengths).cumsum(0)
        torch.testing.assert_close(run(x, ends), multiply(x, weights, ends))


@pytest.mark.parametrize("spelling", [*SPELLINGS, "looped"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_gradients(spelling, executor):
    model, x = Looped() if spelling == "looped" else Mixture(spelling), torch.randn(9, WIDTH, requires_grad=True)
    got, want = (
        torch.autograd.grad(run(x).square().sum(), [x, *model.parameters()])
        for run in (through("torch.compile", model, executor=executor), model)
    )
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    "shapes", [((24, 16), (3, 16, 8)), ((3, 8, 16), (16, 24)), ((8, 24), (24, 16)), ((3, 8, 16), (3, 16, 8))]
)
def test_each_form_of_grouped_mm(shapes, executor):
    a, b = (torch.randint(-3, 4, shape).bfloat16() for shape in shapes)
    ends = None if a.dim() == b.dim() == 3 else torch.tensor([8, 8, 24], dtype=torch.int32)
    assert_like_eager(lambda a, b: F.grouped_mm(a, b, offs=ends), a, b, executor=executor)


@pytest.mark.parametrize("limits", [(0, 0), (-1, 2), (3, 3)])
def test_histc(limits, executor):
    x = torch.tensor([-1, 2, 0.5, 7, 1.9999, -3, 0.2])
    assert_like_eager(lambda x: (x.histc(5, *limits), x[:1].histc(3, *limits), x[:0].histc(2)), x, executor=executor)


def test_bincount(executor):
    def count(x, weights):
        return x.bincount(), x.bincount(minlength=9), x.bincount(weights)

    x, weights = torch.tensor([3, 0, 3, 5]), torch.randn(4)
    program = fxlower.lower(exported(torch.fx.symbolic_trace(count), x, weights), executor=executor, fallback=False)
    torch.testing.assert_close(program.run(x, weights), count(x, weights))
    with pytest.raises(RuntimeError, match="non-negative"):
        program.run(-x, weights)
