"""Random fills in place. Their draws follow the destination's strides, which torch's functional forms do not keep."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fxlower.frontend.aten.arguments import aten
from fxlower.frontend.torch_private import OpOverload, is_known_contiguous


def _blank(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty_strided(like.shape, like.stride())


def _keeping_strides(name: str, fill: OpOverload, parameters: str) -> Callable[..., Any]:
    """A new op, which draws what `fill` would write to its operand."""

    def draw(like: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return fill(_blank(like), *args, **kwargs).clone()

    schema = f"(Tensor like, {parameters}) -> Tensor"
    torch.library.define(f"fxlower::{name}", schema, tags=[torch.Tag.nondeterministic_seeded])
    torch.library.impl(f"fxlower::{name}", "default", draw)
    torch.library.impl(f"fxlower::{name}", "meta", lambda like, *_, **__: torch.empty_like(like))
    op: Callable[..., Any] = getattr(torch.ops.fxlower, name).default
    return op


_FUNCTIONAL: dict[OpOverload, Callable[..., Any]] = {
    aten.bernoulli_.float: lambda like, p=0.5, **kwargs: aten.bernoulli.p(like, p, **kwargs),
    aten.bernoulli_.Tensor: aten.bernoulli.Tensor,
    aten.cauchy_.default: aten.cauchy.default,
    aten.exponential_.default: aten.exponential.default,
    aten.geometric_.default: aten.geometric.default,
    aten.log_normal_.default: aten.log_normal.default,
    aten.normal_.default: aten.normal_functional.default,
    aten.random_.default: aten.random.default,
    aten.random_.to: aten.random.to,
    getattr(aten.random_, "from"): getattr(aten.random, "from"),
    aten.uniform_.default: aten.uniform.default,
}
_STRIDED = {
    fill: _keeping_strides(name, fill, f"{parameters}, *, Generator? generator=None")
    for name, fill, parameters in [
        ("bernoulli", aten.bernoulli_.float, "float p=0.5"),
        ("bernoulli_each", aten.bernoulli_.Tensor, "Tensor p"),
        ("normal", aten.normal_.default, "float mean=0, float std=1"),
    ]
}
"""torch's `bernoulli` fills a contiguous tensor. Its `normal` closes gaps, and then draws by another algorithm."""


def _fill(target: OpOverload, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    draw = _STRIDED[target] if target in _STRIDED and not is_known_contiguous(x) else _FUNCTIONAL[target]
    return x.copy_(draw(_blank(x), *(each.detach() if torch.is_tensor(each) else each for each in args), **kwargs))


RANDOM_FILLS: dict[OpOverload, Callable[..., Any]] = {target: partial(_fill, target) for target in _FUNCTIONAL}
