"""transformers' linear recurrences, as scans.

Its own versions loop over tokens or chunks in Python, which fixes a prompt's length, or pad a single token to a whole
chunk. All hybrids share a few of them, by name.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from fxlower.frontend.torch_private import scan


def _scanned(step: Any, state: Tensor, sequences: list[Tensor], *others: Tensor) -> tuple[Tensor, Tensor]:
    """The sequences and the outputs are [batch, tokens, ...]. Also gives the last state."""
    last, outputs = scan(step, [state.clone()], [each.transpose(0, 1) for each in sequences], others)
    return outputs.transpose(0, 1), last


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The decay `g` is for each head, or for each of its keys' features."""

    def step(state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> list[Tensor]:
        error = (value - (state * (decay * key)[..., None]).sum(-2)) * beta[..., None]
        state = state * decay[..., None] + key[..., None] * error[..., None, :]
        return [state, (state * query[..., None]).sum(-2)]

    query, key = (each.repeat_interleave(value.shape[2] // each.shape[2], 2) for each in (query, key))
    if use_qk_l2norm_in_kernel:
        query, key = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (query, key))
    state = key.new_zeros(len(key), *key.shape[2:], value.shape[3]) if initial_state is None else initial_state
    decay = (g[..., None] if g.dim() == 3 else g).exp()
    return _scanned(step, state, [query * query.shape[-1] ** -0.5, key, value, decay, beta])


def _state_space(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mamba-2's, with one decay for each head."""

    def step(state: Tensor, x: Tensor, decay: Tensor, B: Tensor, C: Tensor) -> list[Tensor]:
        state = state * decay[..., None, None] + x[..., None] * B[..., None, :]
        return [state, (state * C[..., None, :]).sum(-1)]

    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    B, C = (each.repeat_interleave(x.shape[2] // each.shape[2], 2) for each in (B, C))
    state = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if initial_states is None else initial_states
    y, state = _scanned(step, state, [x * dt[..., None], (A * dt).exp(), B, C])
    y = y if D is None else y + x * D[:, None]
    return (y, state) if return_final_states else y


def _selective_scan(
    module: Any, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, gate: Tensor, cache: Any, **_: Any
) -> Tensor:
    """Mamba's: each element of the state has a decay. x, dt, the gate and the result are [batch, channels, tokens]."""

    def step(state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor) -> list[Tensor]:
        state = state * (dt[..., None] * A).exp() + (dt * x)[..., None] * B[:, None]
        return [state, (state * C[:, None]).sum(-1)]

    bias, state = module.dt_proj.bias, cache.get_recurrent_state(module.layer_idx)
    y, state = _scanned(
        step, state, [x.mT, F.softplus(dt.mT if bias is None else dt.mT + bias), B, C], -module.A_log.exp()
    )
    cache.update_recurrent_state(state, module.layer_idx)
    return torch.addcmul(y, x.mT, module.D).mT * F.silu(gate)


_SCANS = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _state_space,
    "mamba_scan_forward": _selective_scan,
}


@contextlib.contextmanager
def as_scans(model: torch.nn.Module) -> Iterator[None]:
    """Replaces those that the model's source files define."""
    with contextlib.ExitStack() as stack:
        for source in {sys.modules[type(each).__module__] for each in model.modules()}:
            for name in _SCANS.keys() & vars(source).keys():
                stack.enter_context(mock.patch.object(source, name, _SCANS[name]))
        yield
