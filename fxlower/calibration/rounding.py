"""Rounds a matrix from its last column to its first, and lets each make up for the error of those after it.

This is GPTQ, in the form that needs one Cholesky factorisation and no inverse (LDLQ). It works on rotated rows, in
units of their 8-bit steps, so its results are just what `quantized` could have given.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from fxlower.frontend.lowering import CORE_DTYPES
from fxlower.ir import Builder, Graph, TensorType
from fxlower.ops import Tensor, constant
from fxlower.ops.evaluation import run_graph
from fxlower.ops.quantized import BLOCK, HADAMARD, SCALE_OF_PEAK, quantized
from fxlower.ops.weight_formats import GROUP, LARGEST, LAST_CODE, Grid, WeightFormat

_LEAST_DAMPING = 0.01
_WHITE_SHARE = 0.1
"""So much of the noise is the same for all inputs, since one that the samples leave quiet need not stay so."""
_LARGEST_NORM = 8
"""A row of inputs with more than so many median norms is massive. It is scaled down, or it would drown the others."""
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 2048, 8 * BLOCK
_TRIED_GRIDS = np.mgrid[-1:3, -1:3].astype(np.float32)
"""The lengthening and the lowering of each, as for `Grid.candidates`."""
_HADAMARD = torch.from_numpy(HADAMARD)
UNROTATED = torch.eye(BLOCK, dtype=torch.float32, device="cpu") * BLOCK**0.5
"""A basis that only lengthens rows, as much as the rotation would."""
_Traced = Callable[..., Sequence[Tensor]]


def rotated(rows: torch.Tensor, basis: torch.Tensor = _HADAMARD) -> torch.Tensor:
    padded = F.pad(rows.float(), (0, -rows.shape[-1] % BLOCK))
    return (padded.reshape(-1, BLOCK) @ basis).view(padded.shape)


class Moments:
    """What the samples show of one matrix's inputs."""

    def __init__(self, depth: int, basis: torch.Tensor = _HADAMARD) -> None:
        self._basis = basis
        self._bands = [torch.zeros(each) for each in _band_shapes(depth)]
        """The upper triangle of the inputs' products."""
        self._squared_norms: list[float] = []
        """As small tensors among the large temporaries, they would fragment the heap."""

    @staticmethod
    def nbytes(depth: int) -> int:
        return sum(map(math.prod, _band_shapes(depth))) * torch.float32.itemsize

    def add(self, rows: torch.Tensor) -> None:
        rows = rotated(rows, self._basis)
        norms = rows.norm(dim=1)
        rows *= (_LARGEST_NORM * norms[norms > 0].nanmedian() / norms).nan_to_num(1.0).clamp(max=1)[:, None]
        self._squared_norms += norms[norms > 0].square().tolist()
        for band in self._bands:
            later = rows[:, -band.shape[1] :]
            band.addmm_(later[:, : len(band)].T, later)

    def feedback(self) -> torch.Tensor | None:
        """At [k, j], how much of column j's error column k takes on, for k < j. None if no input was seen.

        The diagonal has the cost of each column's squared rounding error, once the others have made up for it.
        It uses the moments up. They are shrunk towards those of independent inputs, and the more so the fewer rows
        there are for each. Otherwise errors would be moved to directions that only the samples happen to lack.
        """
        squared_norms, depth = torch.tensor(self._squared_norms), self._bands[0].shape[1]
        if not (count := len(squared_norms)):
            return None
        upper = torch.zeros(depth, depth)
        while self._bands:
            height, width = self._bands[-1].shape
            upper[-width:, -width:][:height] = self._bands.pop()
        damping = max((depth / count / 2) ** 0.5, _LEAST_DAMPING)
        _add_noise(upper, self._basis, damping, squared_norms.median() * count / depth)
        torch.linalg.cholesky(upper.T, out=upper.T)  # In LAPACK's order, which needs no copy.
        roots = upper.diagonal().clone()
        upper.div_(roots[:, None]).diagonal().copy_(roots.square())
        return upper


def _band_shapes(depth: int) -> list[tuple[int, int]]:
    return [(min(width, _COLUMNS_AT_ONCE), width) for width in range(depth + -depth % BLOCK, 0, -_COLUMNS_AT_ONCE)]


def _add_noise(products: torch.Tensor, basis: torch.Tensor, damping: float, usual_square: torch.Tensor) -> None:
    """Each input's noise follows its own size before the rotation, which even a few rows show well."""
    turn, count = basis / BLOCK**0.5, len(products) // BLOCK
    blocks = products.view(count, BLOCK, count, BLOCK).diagonal(dim1=0, dim2=2).movedim(2, 0)
    squares = (turn @ blocks @ turn).diagonal(dim1=1, dim2=2).lerp(usual_square, _WHITE_SHARE)
    blocks += turn * (damping * squares[:, None]) @ turn


def rounded(
    matrix: torch.Tensor, feedback: torch.Tensor | None, format: WeightFormat | None, basis: torch.Tensor = _HADAMARD
) -> list[torch.Tensor]:
    """The codes and the scales of its rows."""
    if feedback is None:
        return _evaluated(quantized, [matrix.float()], format)
    bands = (
        _rounded_rows(rotated(each, basis).T.contiguous(), feedback, format) for each in matrix.split(_ROWS_AT_ONCE)
    )
    return list(map(torch.cat, zip(*bands, strict=True)))


def _rounded_rows(errors: torch.Tensor, feedback: torch.Tensor, format: WeightFormat | None) -> list[torch.Tensor]:
    """`errors` is [columns, rows]. Each column holds its weights until it has been rounded."""
    peaks = torch.maximum(errors.amax(0), -errors.amin(0))
    errors.mul_(LARGEST / peaks).nan_to_num_(0, 0, 0)
    # Results that were allocated group by group would fragment the heap among the large temporaries.
    groups = len(errors) // GROUP
    results = [torch.empty(groups, GROUP, len(peaks), dtype=torch.int8), *torch.empty(2, groups, 1, len(peaks))]
    for first in reversed(range(0, len(errors), _COLUMNS_AT_ONCE)):
        panel = slice(first, stop := first + _COLUMNS_AT_ONCE)
        targets = errors[panel].addmm(feedback[panel, stop:], errors[stop:])
        for start in reversed(range(first, first + len(targets), GROUP)):
            own, done = slice(start, start + GROUP), slice(start + GROUP, stop)
            wanted = targets[start - first :][:GROUP].addmm(feedback[own, done], errors[done])
            for at, found in enumerate(_rounded_group(wanted, errors[own], feedback[own, own], format)):
                results[at][start // GROUP] = found
    codes, *grid = (each.permute(2, 0, 1) for each in results)
    packed = _evaluated(_packed, [codes, *grid], format)[0] if format else codes.flatten(1)
    return [packed, peaks[:, None] * SCALE_OF_PEAK]


def _rounded_group(
    wanted: torch.Tensor, errors: torch.Tensor, feedback: torch.Tensor, format: WeightFormat | None
) -> list[torch.Tensor]:
    """The codes of some columns, and with a format their grid. All tensors are [columns, rows].

    Each row is rounded on several grids, and keeps the one that costs least. Its errors replace its weights.
    """
    *grid, step, lowest = _evaluated(_grids, [wanted]) if format else (torch.ones(1, 1), torch.zeros(1, 1))
    bounds, shape = (0, LAST_CODE) if format else (-LARGEST, LARGEST), (GROUP, len(step), wanted.shape[1])
    targets, misses = ((x[:, None] - lowest).div_(step).view(GROUP, -1) for x in (wanted, errors))
    codes = torch.empty_like(targets)
    for at in reversed(range(GROUP)):
        targets[at].addmv_(misses[at + 1 :].T, feedback[at, at + 1 :])
        misses[at] -= torch.round(targets[at], out=codes[at]).clamp_(*bounds)
    costs = (feedback.diagonal() @ targets.sub_(codes).square_()).view(shape[1:]) * step.square()
    best = costs.T.contiguous().argmin(1)[None]
    codes = codes.view(shape).gather(1, best.expand(GROUP, 1, -1))[:, 0]
    *grid, step, lowest = (each.expand(shape[1:]).gather(0, best) for each in (*grid, step, lowest))
    errors.sub_(codes * step + lowest)
    return [codes, *grid]


def _grids(groups: Tensor) -> list[Tensor]:
    longer, lower = (constant(groups.builder, each.reshape(-1, 1)) for each in _TRIED_GRIDS)
    (grid,) = Grid.candidates(groups, 0, [longer], [lower])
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
