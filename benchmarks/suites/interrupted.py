"""A model that keeps leaving compiled code. If fxlower's threads competed with PyTorch's, it would lose to eager."""

import warnings
from functools import partial

import torch
from torch import nn

import fxlower
from benchmarks import contenders, measure
from benchmarks.report import Table, log

WIDTH, LAYERS, TOKENS = 384, 6, 256


@torch.compiler.disable
def untraced(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1) + x


class Layer(nn.Module):
    """Two compiled parts, an FFT that stays in PyTorch, and a graph break."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.norm(x + torch.fft.fft(self.norm(x)).real)
        return untraced(x + self.down(nn.functional.gelu(self.up(x))))


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Layer() for _ in range(LAYERS))), torch.randn(TOKENS, WIDTH)
    calls, errors = {}, {}
    for contender in names:
        log(f"interrupted: preparing {contender}")
        calls[contender] = partial(contenders.compiled(contender, model, fallback=True), x)
        with warnings.catch_warnings(action="ignore", category=fxlower.FallbackWarning):
            errors[contender] = measure.relative_error(calls[contender](), model(x))
    medians = measure.interleave(calls, rounds)
    rows = [{"contender": name, "ms": 1e3 * medians[name], "error": errors[name]} for name in names]
    return [Table(f"{LAYERS} layers, each with a fallback and a graph break", measure.with_speedups(rows))]
