"""Rounds a matrix column by column, and lets the later columns make up for the error of the earlier ones.

This is GPTQ, in the form that needs one Cholesky factorisation and no inverse (LDLQ). It works on rotated rows, in
units of their 8-bit steps, so its results are just what `Quantize` and `Compress` could have given.
"""

import torch
import torch.nn.functional as F

from fxlower import ops
from fxlower.ops.quantized import BIAS, BLOCK, GROUP, HADAMARD, LARGEST, SCALE_OF_PEAK

_DAMPING = 0.01
_LARGEST_NORM = 8
"""Of a row of inputs, in medians. A massive activation would otherwise be all that the rounding cares for."""
_COLUMNS_AT_ONCE = 8 * BLOCK


def rotated(rows: torch.Tensor) -> torch.Tensor:
    padded = F.pad(rows.float(), (0, -rows.shape[-1] % BLOCK))
    return (padded.reshape(-1, BLOCK) @ torch.from_numpy(HADAMARD)).view(padded.shape)


def add_moments(moments: torch.Tensor, rows: torch.Tensor) -> None:
    """Adds the products of each two inputs, over these rows."""
    if len(rows):
        rows = rotated(rows)
        norms = rows.norm(dim=1, keepdim=True)
        rows *= (_LARGEST_NORM * norms[norms > 0].nanmedian() / norms).nan_to_num(1.0).clamp(max=1)
        moments.addmm_(rows.T, rows)


def feedback_of(moments: torch.Tensor) -> torch.Tensor | None:
    """At [j, k], how much of column j's error column k takes on, for j < k. None if no input was seen."""
    if not (mean := moments.diagonal().mean()) > 0:
        return None
    moments.diagonal().add_(_DAMPING * mean)
    upper: torch.Tensor = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1)
    return upper.div_(upper.diagonal().clone())


def rounded(matrix: torch.Tensor, feedback: torch.Tensor | None, *, is_compressed: bool) -> list[torch.Tensor]:
    """The codes and the scales of its rows."""
    if feedback is None:
        codes, scales = ops.run(ops.Quantize(), matrix.float().numpy())
        return [torch.tensor(ops.run(ops.Compress(), codes)[0] if is_compressed else codes), torch.tensor(scales)]
    weights = rotated(matrix)
    peaks = weights.abs().amax(1, keepdim=True)
    errors, blocks = (weights * (LARGEST / peaks)).nan_to_num_(0, 0, 0).T.contiguous(), []
    del weights  # Each column of `errors` holds its weights until it has been rounded.
    for first in range(0, len(errors), _COLUMNS_AT_ONCE):
        panel = slice(first, first + _COLUMNS_AT_ONCE)
        targets = errors[panel].addmm(feedback[:first, panel].T, errors[:first])
        for start in range(first, first + len(targets), BLOCK):
            own = slice(start, start + BLOCK)
            wanted = targets[start - first :][:BLOCK].addmm(feedback[first:start, own].T, errors[first:start])
            blocks.append(_rounded_block(wanted, errors[own], feedback[own, own], is_compressed))
    return [torch.cat(blocks, 1), peaks * SCALE_OF_PEAK]


def _rounded_block(
    wanted: torch.Tensor, errors: torch.Tensor, feedback: torch.Tensor, is_compressed: bool
) -> torch.Tensor:
    """Both are [columns, rows]. It leaves each column's error in place of its weights."""
    codes = wanted.round().clamp(-LARGEST, LARGEST).to(torch.int8)
    if is_compressed:
        grids = torch.tensor(ops.run(ops.Compress(), codes.T.numpy())[0][:, GROUP:])
        steps, offsets = (grids[:, at::2].T.float().repeat_interleave(GROUP, 0) for at in range(2))
        offsets, most = offsets - BIAS, 15
    else:
        steps, offsets, most = torch.ones(BLOCK, 1), torch.full((BLOCK, 1), -LARGEST), 2 * LARGEST
    levels = torch.empty_like(wanted)
    for at in range(BLOCK):
        target = wanted[at].addmv(errors[:at].T, feedback[:at, at])
        levels[at] = ((target - offsets[at]) / steps[at]).round_().clamp_(0, most)
        errors[at] -= levels[at] * steps[at] + offsets[at]
    if not is_compressed:
        return (levels.T - LARGEST).to(torch.int8)
    low, high = levels.T.to(torch.uint8).reshape(-1, 2, 2, GROUP // 2).unbind(2)
    return torch.cat([(low | high << 4).flatten(1), grids], 1)
