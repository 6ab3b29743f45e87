"""Each way in which a sample may differ from eager. Any other is a fault, and so is an excuse that is not needed."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

CRASH_EAGER_ON_NAN = {"linalg.eigvals"}
"""MKL ends the process, so there is no answer to compare with."""

ILL_CONDITIONED_IF_COMPLEX = {"pca_lowrank", "svd_lowrank"}
"""The rounding of their products decides the phases of their singular vectors, so there is no one answer."""


class Excuse(NamedTuple):
    reason: str
    mode: str
    witnesses: dict[str, int]
    """The entries that it is for, each with the number of a float32 sample that needs it."""
    amend: Callable
    """From one of our results and eager's, ours without the excused difference. All else must still agree."""
    is_shared: bool = False
    """It holds only where `aot_eager`, with nothing of fxlower's, differs from eager too."""
    is_for_witness_only: bool = False
    executor: str | None = None
    """The only one that needs it."""
    holds_here: Callable[[], bool] = lambda: True
    """Asks eager, where the processor decides."""
    family: str = ""
    """A pattern of further entries, which reach the same op as the witnesses."""


def _where(is_excused):
    return lambda ours, eagers: ours.clone().copy_(eagers.where(is_excused(ours, eagers), ours))


EXCUSES = [
    Excuse(
        "Eager's running mean turns an infinity into NaN, unless it happens to meet it last",
        "nonfinite",
        {"var_mean": 5, "var_mean.unbiased": 0, "std_mean": 5, "std_mean.unbiased": 0}
        | {"native_group_norm": 6, "native_layer_norm": 12},
        _where(lambda ours, eagers: ours.isinf() & eagers.isnan()),
    ),
    Excuse(
        "gelu(inf) is NaN in oneDNN's kernel for AVX-512, and infinite in eager's others",
        "nonfinite",
        {"nn.functional.gelu": 2},
        _where(lambda ours, eagers: ours.isposinf() & eagers.isnan()),
        holds_here=lambda: torch.nn.functional.gelu(torch.full((100,), torch.inf)).isnan().any(),
    ),
    Excuse(
        "For a query whose scores are NaN, eager gives zeros or NaN by the number of keys",
        "nonfinite",
        {"nn.functional.scaled_dot_product_attention": 8},
        _where(lambda ours, eagers: ours.isnan() & (eagers == 0)),
    ),
    Excuse(
        "Eager sorts with a comparison that does not order NaN",
        "nonfinite",
        {"mode": 0},
        lambda ours, eagers: eagers,
    ),
    Excuse(
        "In a Fourier transform of values that are not finite, the algorithm decides which results are NaN",
        "nonfinite",
        {"fft.rfft": 6, "stft": 5},
        _where(lambda ours, eagers: ~ours.isfinite()),
        family="fft.*",
    ),
    Excuse(
        "Eager divides the product by a factor that is not finite, unless it has seen a zero; a trace never divides",
        "backward",
        {"masked.prod": 20},
        _where(lambda ours, eagers: eagers.isnan()),
        is_shared=True,
    ),
    Excuse(
        "The traced formula gives the gradient another dense order",
        "backward",
        {"ormqr": 5},
        lambda ours, eagers: torch.empty_like(eagers).copy_(ours),
        is_shared=True,
    ),
    Excuse(
        "Rounding: softmax's gradient subtracts a sum from a term of nearly its size",
        "backward",
        {"nn.functional.scaled_dot_product_attention": 4},
        _where(lambda ours, eagers: (ours - eagers).abs() < 3e-5),
        is_for_witness_only=True,
        executor="native" if torch.__version__ < "2.14" else None,  # Later, eager takes its fused kernel for rank 3.
    ),
    Excuse(
        "Rounding: the gradient undoes each reflection in turn, which magnifies that of the products before",
        "backward",
        {"linalg.householder_product": 7},
        _where(lambda ours, eagers: ours.isclose(eagers, 2e-5, 0)),
        is_for_witness_only=True,
    ),
]


def excuse_for(name, mode, number, executor):
    for each in EXCUSES:
        is_named = name in each.witnesses or fnmatchcase(name, each.family)
        is_listed = each.mode == mode and is_named and each.executor in (None, executor)
        if is_listed and each.holds_here() and (not each.is_for_witness_only or number == each.witnesses[name]):
            return each
    return None


def amended(excuse, got, want):
    """An error is never excused, and neither is a result of another shape or dtype."""
    if isinstance(got, Exception) or [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in want]:
        return got
    return list(map(excuse.amend, got, want))
