import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.frontend.aten.checks import EXACT, ramp
from tests.support import Compiled, assert_like_eager

pytestmark = pytest.mark.filterwarnings("ignore::fxlower.FallbackWarning")

DRAW = "aten.bernoulli.p"


def losses(model, run, batch):
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    torch.manual_seed(1)
    for _ in range(5):
        loss = run(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return seen


def assert_trains_like_eager(model, batch, executor):
    model.config.problem_type = "single_label_classification"  # Or the first call sets it, and fails a guard.
    twin = copy.deepcopy(model.train())
    compiled = Compiled(twin, executor, fallback=True)
    assert losses(twin, compiled, batch) == pytest.approx(losses(model, model, batch), abs=1e-4)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    assert len(compiled.graphs) == 2
    return compiled


def test_bert_with_dropout(executor):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 16}
    config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    batch = {
        "input_ids": torch.randint(50, (4, 12)),
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [9], [5], [12]])).long(),
        "labels": torch.tensor([0, 1, 1, 0]),
    }
    compiled = assert_trains_like_eager(transformers.BertForSequenceClassification(config), batch, executor)
    assert set(compiled.fallbacks) == {DRAW}
    # Only the embeddings' checks, whose errors must leave the generator alone, run before all the draws.
    assert [each.observer.steps.count(f"fxlower::{executor}") for each in compiled.graphs] == [2, 1]


def test_resnet_with_batch_norm(executor):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    batch = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}
    assert not assert_trains_like_eager(transformers.ResNetForImageClassification(config), batch, executor).fallbacks


def assert_same_gradients(fn, compiled, *inputs):
    def gradients(run):
        torch.manual_seed(2)
        leaves = [x.clone().requires_grad_() for x in inputs]
        result = run(*leaves)
        return result, torch.autograd.grad(result, leaves, ramp(*result.shape) / result.numel())

    torch.testing.assert_close(gradients(compiled), gradients(fn), rtol=1e-4, atol=1e-5)


def test_attention_gradients_with_shared_keys_and_a_blind_query(executor):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(5, 6, dtype=torch.bool).tril(-1), enable_gqa=True)

    assert_same_gradients(fn, Compiled(fn, executor), torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 2, 6, 8))


@pytest.mark.parametrize("queries", [1, 3, 70])
def test_attention_in_training_makes_its_result_of_the_scores_that_the_gradient_sees(queries, executor):
    """Were large scores rounded differently in the two passes, a query's weights would not sum to 1."""
    q, k, v = (torch.randn(2, 2, length, 24).mul(100).requires_grad_() for length in (queries, 150, 150))
    compiled = Compiled(F.scaled_dot_product_attention, executor)
    compiled(q, k, v).sum().backward()
    torch.testing.assert_close(v.grad.sum(2), torch.full((2, 2, 24), float(queries)), rtol=1e-4, atol=0)
    assert {"attention_with_normalizer", "attention_gradients"} <= set(compiled.op_names)


@pytest.mark.parametrize("batch", [3, 0])
def test_distance_gradients_with_a_broadcast_batch(batch):
    def fn(a, b):
        return torch.cdist(a, b, 3.0)

    assert_same_gradients(fn, Compiled(fn), torch.randn(1, 4, 5), torch.randn(batch, 2, 5))


def test_image_gradients_at_dynamic_sizes(executor):
    def fn(x, weight):
        y = F.conv2d(x, weight, stride=2, padding=1, groups=2)
        return F.avg_pool2d(F.conv_transpose2d(y, weight, stride=2, groups=2), 3, 2, 1)

    compiled = Compiled(fn, executor)
    for size in (9, 10, 13):
        assert_same_gradients(fn, compiled, torch.randn(2, 4, size, 8), torch.randn(6, 2, 3, 3))


@pytest.mark.parametrize("chance", [0.0, 0.4])
def test_activation_checkpointing(executor, chance):
    def fn(x, weight):
        return checkpoint(lambda x: F.dropout(F.gelu(x @ weight), chance).tanh(), x, use_reentrant=False) @ weight

    compiled = Compiled(fn, executor, fallback=bool(chance))
    assert_same_gradients(fn, compiled, torch.randn(3, 4), torch.randn(4, 4))
    assert compiled.op_names.count("gelu") == 2, "the backward graph computes it again"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_draws_as_eager_does_in_any_layout(executor, dtype):
    def fn(x):
        views = x, x.permute(2, 0, 1), x.transpose(0, 1)[::2], x[:, :1].expand(3, 4, 5)
        return [F.dropout(view, 0.3) for view in views], F.dropout(x, 1.0), torch.rand(3)

    assert_like_eager(fn, ramp(3, 4, 5, dtype=dtype), executor=executor, fallback=True, **EXACT)


def test_an_optimizer_step_on_lists(executor):
    def step(weights, grads, averages):
        torch._foreach_div_(grads, torch.stack(torch._foreach_norm(grads)).norm())
        torch._foreach_lerp_(averages, torch._foreach_pow(grads, 2), 0.1)
        scales = torch._foreach_add(torch._foreach_sqrt(averages), 1e-8)
        torch._foreach_addcdiv_(weights, grads, scales, [-0.1, -0.2])
        return torch._foreach_add(weights, grads, alpha=2)

    assert_like_eager(step, *([torch.rand(3, 2), torch.rand(4)] for _ in range(3)), executor=executor)


class Stack(nn.Sequential):
    def forward(self, x):
        """Dynamo does not start compiling in a method of `torch.nn`."""
        return super().forward(x)


def _data_parallel_worker(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = Stack(nn.Linear(6, 600), nn.LayerNorm(600), nn.Linear(600, 600), nn.GELU(), nn.Linear(600, 600))
    eager, twin = (nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2))
    compiled, x = Compiled(twin, "auto", fullgraph=False), ramp(5, 6) / (rank + 2)
    for run in (eager, compiled) * 2:
        run(x).square().mean().backward()
    torch.testing.assert_close([p.grad for p in twin.parameters()], [p.grad for p in eager.parameters()])
    assert len(compiled.graphs) > 2, "the graph was not split at the buckets"
    dist.destroy_process_group()
    print("same gradients")


def test_distributed_data_parallel(tmp_path):
    command = [sys.executable, "-m", "tests.frontend.aten.test_training"]
    how = {
        "cwd": Path(__file__).parents[3],
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        "stdout": subprocess.PIPE,
    }
    workers = [subprocess.Popen([*command, str(rank), tmp_path / "store"], **how) for rank in range(2)]
    try:
        assert all(b"same gradients" in worker.communicate(timeout=600)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    _data_parallel_worker(int(sys.argv[1]), sys.argv[2])
