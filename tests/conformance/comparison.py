"""What counts as eager's answer. Tolerances are those of `torch.testing`, but for the reasons stated here."""

import re

import torch
from torch.testing._comparison import default_tolerances

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}

OPEN_TIES = {"topk": 1, "kthvalue": 1, "median": 0, "nanmedian": 0, "mode": 0, "sort": 0, "argsort": 0}
"""Unless stable, their indices need only select equal values. With each, the position of its `dim` argument."""

SUMS_WITH_CANCELLATION = re.compile(
    r"conv|matmul|mm($|\.)|\.(bi)?linear$|einsum|dot$|kron|householder|attention|grid_sample|fft\.|stft"
)
"""These add terms of both signs in an order of their own, so the error in a result that comes out small is
still that of the large terms: the relative tolerance applies to the largest result."""

LARGE_SCORES = {("nn.functional.multi_head_attention_forward", torch.float32): 1e-4}
"""Relative tolerances. The samples' scores are in the hundreds, where one rounding is 3e-5, and softmax turns that
absolute error into a relative one."""


def difference(name, sample, got, want, exact):
    """In words, or None. `exact()` is eager's answer in float64."""
    if isinstance(want, Exception):
        return None if isinstance(got, type(want)) else f"eager raises {_brief(want)}, but got {_brief(got)}"
    if isinstance(got, Exception):
        return f"raises {_brief(got)}"
    if len(got) != len(want):
        return f"{len(got)} values for eager's {len(want)}"
    if name in OPEN_TIES and _selects_as_eager(name, sample, got, want):
        got = [*got[:-2], want[-2], got[-1]]
    for at, (ours, eagers) in enumerate(zip(got, want, strict=True)):
        if name in UNINITIALISED and at == 0:
            ours, eagers = ours.zero_(), eagers.zero_()
        try:
            torch.testing.assert_close(ours, eagers, equal_nan=True)
        except (AssertionError, TypeError) as error:
            if not _is_rounding(name, ours, eagers, exact(), at):
                return f"value {at}: {_brief(error)}"
    for aspect in (_strides, _aliasing):
        if aspect(got) != aspect(want):
            return f"{aspect.__name__[1:]} {aspect(got)}, eager {aspect(want)}"
    return None


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def doubled(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def _brief(thing):
    return " ".join(f"{type(thing).__name__}: {thing}".split())[:300] if isinstance(thing, Exception) else "a result"


def _selects_as_eager(name, sample, got, want):
    """Both end in the indices and then the input."""
    if len(got) < 2 or got[-2].dtype is not torch.int64 or got[-2].shape != want[-2].shape:
        return False
    if sample.input.dim() == 0 or sample.kwargs.get("stable") or (len(got) == 2 and name != "argsort"):
        return False
    dim = sample.kwargs.get("dim", [*sample.args, -1, -1][OPEN_TIES[name]])
    ours, eagers = (each if each.dim() == sample.input.dim() else each.unsqueeze(dim) for each in (got[-2], want[-2]))
    distinct = ours.sort(dim).values.diff(dim=dim).ne(0).all()
    return distinct and got[-1].gather(dim, ours).isclose(got[-1].gather(dim, eagers), 0, 0, equal_nan=True).all()


def _is_rounding(name, ours, eagers, exact, at):
    """Eager rounds too. An element is right if it is as near to the float64 answer as eager's, within tolerance."""
    if not (torch.is_tensor(ours) and is_inexact(ours) and ours.layout is torch.strided):
        return False
    if isinstance(exact, Exception) or (ours.dtype, ours.shape) != (eagers.dtype, eagers.shape):
        return False
    relative, absolute = default_tolerances(eagers)
    relative = LARGE_SCORES.get((name, eagers.dtype), relative)
    ours, eagers, exact = map(doubled, (ours, eagers, exact[at]))
    size = eagers.abs().nan_to_num(0, 0, 0)
    if SUMS_WITH_CANCELLATION.search(name):
        size = size.max()
    slack = absolute + relative * size
    as_eager = ours.isclose(eagers, 0, 0, equal_nan=True) | ((ours - eagers).abs() <= slack)
    return (as_eager | ((ours - exact).abs() <= (eagers - exact).abs().nan_to_num(0, 0, 0) + slack)).all()


def _dense(values):
    return [x for x in values if torch.is_tensor(x) and x.layout is torch.strided and x.numel()]


def _strides(values):
    return [[stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1] for x in _dense(values)]


def _aliasing(values):
    storages = [x.untyped_storage()._cdata for x in _dense(values)]
    return [storages.index(each) for each in storages]
