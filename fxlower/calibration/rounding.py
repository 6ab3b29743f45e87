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
from fxlower.ops import Tensor, concat
from fxlower.ops.evaluation import run_graph
from fxlower.ops.quantized import BLOCK, HADAMARD, SCALE_OF_PEAK, quantized
from fxlower.ops.weight_formats import GROUP, LARGEST, LAST_CODE, Grid, WeightFormat

_LEAST_DAMPING = 0.01
_WHITE_SHARE = 0.1
"""So much of the noise is the same for all inputs, since one that the samples leave quiet need not stay so."""
_LARGEST_NORM = 8
"""A row of inputs with more than so many median norms is massive. It is scaled down, or it would drown the others."""
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 2048, 8 * BLOCK
_LENGTHENINGS, _LOWERINGS = range(-1, 3), range(-1, 3)
"""The grids that are tried, as for `Grid.candidates`."""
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

        The diagonal has the cost of each column's squared rounding error, once the later ones have made up for it.
        It uses the moments up. They are shrunk towards those of independent inputs, and the more so the fewer rows
        there are for each. Otherwise errors would be moved to directions that only the samples happen to lack.
        """
        squared_norms, depth = torch.cat(self._squared_norms), len(self._products)
        if not (count := len(squared_norms)):
            return None
        damping = max((depth / count / 2) ** 0.5, _LEAST_DAMPING)
        self._add_noise(damping, squared_norms.median() * count / depth)
        self._products = self._products.flip(0, 1)
        self._products = torch.linalg.cholesky(self._products)
        upper, self._products = self._products.flip(0, 1), torch.zeros(0)
        roots = upper.diagonal().clone()
        upper.div_(roots).diagonal().copy_(roots.square())
        return upper

    def _add_noise(self, damping: float, usual_square: torch.Tensor) -> None:
        """Each input's noise follows its own size before the rotation, which even a few rows show well."""
        hadamard, count = torch.from_numpy(HADAMARD) / BLOCK**0.5, len(self._products) // BLOCK
        blocks = self._products.view(count, BLOCK, count, BLOCK).diagonal(dim1=0, dim2=2).movedim(2, 0)
        squares = (hadamard @ blocks @ hadamard).diagonal(dim1=1, dim2=2).lerp(usual_square, _WHITE_SHARE)
        blocks += hadamard * (damping * squares[:, None]) @ hadamard


def rounded(matrix: torch.Tensor, feedback: torch.Tensor | None, format: WeightFormat | None) -> list[torch.Tensor]:
    """The codes and the scales of its rows."""
    if feedback is None:
        return _evaluated(quantized, [matrix.float()], format)
    bands = (_rounded_rows(each, feedback, format) for each in matrix.split(_ROWS_AT_ONCE))
    return list(map(torch.cat, zip(*bands, strict=True)))


def _rounded_rows(matrix: torch.Tensor, feedback: torch.Tensor, format: WeightFormat | None) -> list[torch.Tensor]:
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

    Each row is rounded on several grids, and keeps the one that costs least. Its errors replace its weights.
    """
    *grid, step, lowest = _evaluated(_grids, [wanted]) if format else (torch.ones(1, 1), torch.zeros(1, 1))
    bounds, shape = (0, LAST_CODE) if format else (-LARGEST, LARGEST), (GROUP, len(step), wanted.shape[1])
    targets, misses = (((x[:, None] - lowest) / step).view(GROUP, -1) for x in (wanted, errors))
    codes = torch.empty_like(targets)
    for at in range(GROUP):
        targets[at].addmv_(misses[:at].T, feedback[:at, at])
        misses[at] -= torch.round(targets[at], out=codes[at]).clamp_(*bounds)
    costs = (feedback.diagonal() @ targets.sub_(codes).square_()).view(shape[1:]) * step.square()
    best = costs.T.contiguous().argmin(1)[None]
    codes = codes.view(shape).gather(1, best.expand(GROUP, 1, -1))[:, 0]
    *grid, step, lowest = (each.expand(shape[1:]).gather(0, best) for each in (*grid, step, lowest))
    errors.sub_(codes * step + lowest)
    return [codes.to(torch.int8), *grid]


def _grids(groups: Tensor) -> list[Tensor]:
    grid = Grid(*(concat(each, 0) for each in zip(*Grid.candidates(groups, 0, _LENGTHENINGS, _LOWERINGS), strict=True)))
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
