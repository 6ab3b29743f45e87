"""Rounds a matrix column by column, and lets the later columns make up for the error of the earlier ones.

This is GPTQ, in the form that needs one Cholesky factorisation and no inverse (LDLQ). It works on rotated rows, in
units of their 8-bit steps, so its results are just what `quantized` could have given.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Builder, Graph, TensorType
from fxlower.ops import Tensor
from fxlower.ops.evaluation import run_graph
from fxlower.ops.quantized import BLOCK, HADAMARD, SCALE_OF_PEAK, quantized
from fxlower.ops.weight_formats import GROUP, LARGEST, LAST_CODE, Grid, WeightFormat

_LEAST_DAMPING = 0.01
_LARGEST_NORM = 8
"""A row of inputs with more than so many median norms is massive. It is scaled down, or it would drown the others."""
_COLUMNS_AT_ONCE = 8 * BLOCK
_Traced = Callable[..., Sequence[Tensor]]


def rotated(rows: torch.Tensor) -> torch.Tensor:
    padded = F.pad(rows.float(), (0, -rows.shape[-1] % BLOCK))
    return (padded.reshape(-1, BLOCK) @ torch.from_numpy(HADAMARD)).view(padded.shape)


class Moments:
    """What the samples show of one matrix's inputs."""

    def __init__(self, depth: int) -> None:
        self._products = torch.zeros([depth + -depth % BLOCK] * 2)
        self._squared_norms = [torch.zeros(0)]
        self.has_massive_rows = False

    def add(self, rows: torch.Tensor) -> None:
        rows = rotated(rows)
        norms = rows.norm(dim=1)
        shares = (_LARGEST_NORM * norms[norms > 0].nanmedian() / norms).nan_to_num(1.0).clamp(max=1)
        rows *= shares[:, None]
        self.has_massive_rows |= bool((shares < 1).any())
        self._squared_norms.append(norms[norms > 0].square())
        for first in range(0, rows.shape[1], _COLUMNS_AT_ONCE):  # Only the upper triangle is read.
            stop = first + _COLUMNS_AT_ONCE
            self._products[first:stop, first:].addmm_(rows[:, first:stop].T, rows[:, first:])

    def feedback(self) -> torch.Tensor | None:
        """At [j, k], how much of column j's error column k takes on, for j < k. None if no input was seen.

        It uses the moments up. They are shrunk towards those of white noise, and the more so the fewer rows there are
        for each input. Otherwise errors would be moved to directions that only the samples happen to lack.
        """
        squared_norms, depth = torch.cat(self._squared_norms), len(self._products)
        if not (count := len(squared_norms)):
            return None
        damping = max((depth / count) ** 0.5, _LEAST_DAMPING)
        self._products.diagonal().add_(damping * squared_norms.median() * count / depth)
        self._products = self._products.flip(0, 1)
        self._products = torch.linalg.cholesky(self._products)
        upper, self._products = self._products.flip(0, 1), torch.zeros(0)
        return upper.div_(upper.diagonal().clone())


def rounded(matrix: torch.Tensor, feedback: torch.Tensor | None, format: WeightFormat | None) -> list[torch.Tensor]:
    """The codes and the scales of its rows."""
    if feedback is None:
        return _evaluated(quantized, [matrix.float()], format)
    weights = rotated(matrix)
    peaks = weights.abs().amax(1, keepdim=True)
    errors, groups = weights.mul_(LARGEST / peaks).nan_to_num_(0, 0, 0).T.contiguous(), []
    del weights  # Each column of `errors` holds its weights until it has been rounded.
    for first in range(0, len(errors), _COLUMNS_AT_ONCE):
        panel = slice(first, first + _COLUMNS_AT_ONCE)
        targets = errors[panel].addmm(feedback[:first, panel].T, errors[:first])
        for start in range(first, first + len(targets), GROUP):
            own = slice(start, start + GROUP)
            wanted = targets[start - first :][:GROUP].addmm(feedback[first:start, own].T, errors[first:start])
            groups.append(_rounded_group(wanted, errors[own], feedback[own, own], format))
    codes, *grid = (torch.stack(each).permute(2, 0, 1) for each in zip(*groups, strict=True))
    return [_evaluated(_packed, [codes, *grid], format)[0] if format else codes.flatten(1), peaks * SCALE_OF_PEAK]


def _rounded_group(
    wanted: torch.Tensor, errors: torch.Tensor, feedback: torch.Tensor, format: WeightFormat | None
) -> list[torch.Tensor]:
    """The codes of some columns, and with a format their grid. All tensors are [columns, rows].

    It leaves each column's error in place of its weights.
    """
    *grid, step, lowest = _evaluated(_fitted, [wanted]) if format else (torch.ones(1, 1), torch.zeros(1, 1))
    bounds, codes = (0, LAST_CODE) if format else (-LARGEST, LARGEST), (wanted - lowest) / step
    errors.sub_(lowest).div_(step)
    for at in range(GROUP):
        errors[at] -= codes[at].addmv_(errors[:at].T, feedback[:at, at]).round_().clamp_(*bounds)
    errors.mul_(step)
    return [codes.to(torch.int8), *grid]


def _fitted(groups: Tensor) -> list[Tensor]:
    grid = Grid.fitted(groups, 0)
    return [*grid, grid.step, grid.lowest]


def _packed(codes: Tensor, step: Tensor, half_steps: Tensor, format: WeightFormat) -> list[Tensor]:
    return [format.packed(codes, Grid(step, half_steps))]


def _evaluated(function: _Traced, tensors: Sequence[torch.Tensor], *more: object) -> list[torch.Tensor]:
    """The results of a function that builds core ops."""
    graph = _graph_of(function, tuple(TensorType(CORE_DTYPES[x.dtype], tuple(x.shape)) for x in tensors), more)
    return [torch.tensor(each) for each in run_graph(graph, *(x.numpy() for x in tensors))]


@functools.lru_cache(32)
def _graph_of(function: _Traced, types: tuple[TensorType, ...], more: tuple[object, ...]) -> Graph:
    builder = Builder()
    return builder.finish(each.value for each in function(*(Tensor(builder, builder.input(x)) for x in types), *more))
