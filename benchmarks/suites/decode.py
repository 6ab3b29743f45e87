"""One token through a decoder, compiled for just that size and for any number of tokens."""

import statistics
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
import transformers
from torch import nn

import fxlower
from benchmarks import contenders, measure
from benchmarks.report import Table, log
from benchmarks.suites.generate import MODELS, TEXT
from fxlower.executors.native.loader.teams import Launcher

CACHED_TOKENS = 256


class Step(nn.Module):
    """A decoder with its cache as plain inputs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        cache = transformers.DynamicCache(zip(keys, values, strict=True))
        return self.model(tokens, past_key_values=cache).logits


def example(model: transformers.PreTrainedModel, tokens: int) -> tuple[torch.Tensor, ...]:
    text = transformers.AutoTokenizer.from_pretrained(model.name_or_path)(TEXT, return_tensors="pt").input_ids
    layers = model(text[:, :CACHED_TOKENS]).past_key_values.layers
    keys, values = torch.stack([each.keys for each in layers]), torch.stack([each.values for each in layers])
    return text[:, CACHED_TOKENS:][:, :tokens].clone(), keys, values


def timing_kernels(call: Callable[[], object], seconds: list[float]) -> None:
    launch = Launcher.__call__
    with mock.patch.object(Launcher, "__call__", lambda *args: seconds.append(measure.seconds(launch, *args))):
        call()


@torch.no_grad()
def run(names: list[str], workload_names: list[str], rounds: int) -> list[Table]:
    table = Table(f"Median time of fxlower.lower's program for one token after {CACHED_TOKENS}")
    for name in workload_names:
        auto_class, checkpoint, dtype = MODELS[name]
        model = auto_class.from_pretrained(checkpoint, dtype=dtype)
        step, args = Step(model), example(model, 1)
        any_length = ({1: torch.export.Dim.DYNAMIC}, None, None)
        exported = {
            "static": torch.export.export(step, args),
            "symbolic": torch.export.export(step, example(model, 5), dynamic_shapes=any_length),
        }
        calls = {}
        for contender in names:
            for form, program in exported.items():
                log(f"{name}: preparing {contender}, {form}")
                calls[contender, form] = partial(fxlower.lower(program, **contenders.options_of(contender)), *args)
        errors = {key: measure.relative_error(call()[0], step(*args)) for key, call in calls.items()}
        kernel_seconds = {key: [] for key in calls}
        timed = {key: partial(timing_kernels, call, kernel_seconds[key]) for key, call in calls.items()}
        medians = measure.interleave(timed, rounds)
        for contender in names:
            static, symbolic = (medians[contender, form] for form in exported)
            table.rows.append(
                {
                    "workload": name,
                    "contender": contender,
                    "static ms": 1e3 * static,
                    "symbolic ms": 1e3 * symbolic,
                    "symbolic / static": symbolic / static,
                    "static kernels ms": 1e3 * statistics.median(kernel_seconds[contender, "static"]),
                    "error": max(errors[contender, form] for form in exported),
                }
            )
    return [table]
