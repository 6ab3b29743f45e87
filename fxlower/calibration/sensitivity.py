"""Finds the layers whose rounding would change the results most, by adding noise like it to theirs."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

WIDE_SHARE = 1 / 30
"""At most so many of the layers' weights keep 8 bits, which makes a file under 3% larger."""
_MOST_TRIALS = 64
_NOISE = 0.03
"""What 4 bits change a layer's result by, once calibration has cancelled most of it."""


class _Trial(NamedTuple):
    """Some layers, and the squared error of the results when just those are noisy."""

    layers: Sequence[Hashable]
    size: int
    harm: float


class Noise(NamedTuple):
    """Stands in for a matrix's rounding errors. It adds `outputs` to a row's result, times the row's norm.

    The sign is that of the row's product with `inputs`, so that rows which are alike have like errors.
    """

    outputs: torch.Tensor
    inputs: torch.Tensor

    @staticmethod
    def of(matrices: torch.Tensor, generator: torch.Generator) -> "Noise":
        *_, width, depth = matrices.shape
        outputs, inputs = (2 * torch.randint(2, [count], generator=generator) - 1 for count in (width, depth))
        norms = matrices.float().norm(dim=-1).view(-1, width).mean(0)
        return Noise(outputs * norms * (_NOISE / math.sqrt(depth)), inputs.float())


def most_sensitive(
    shapes: Mapping[Hashable, tuple[int, ...]], error_of: Callable[[Sequence[Hashable]], float]
) -> set[Hashable]:
    """The layers that do the most harm for their size.

    A trial of each would take too long. So those of one shape are tried together, and the worst set is halved, again
    and again.
    """

    def trial(layers: Sequence[Hashable]) -> _Trial:
        return _Trial(layers, len(layers) * math.prod(shapes[layers[0]]), error_of(layers) ** 2)

    by_shape = itertools.groupby(sorted(shapes, key=shapes.__getitem__), shapes.__getitem__)
    trials = [trial(list(layers)) for _, layers in by_shape]
    for _ in range((_MOST_TRIALS - len(trials)) // 2):
        if not (divisible := [each for each in trials if len(each.layers) > 1]):
            break
        trials.remove(worst := max(divisible, key=lambda each: each.harm))
        half = len(worst.layers) // 2
        trials += trial(worst.layers[:half]), trial(worst.layers[half:])

    size, harm = sum(each.size for each in trials), sum(each.harm for each in trials)
    room, chosen = WIDE_SHARE * size, set[Hashable]()
    for each in sorted(trials, key=lambda each: -each.harm / each.size):
        if each.size <= room and each.harm / each.size > harm / size:
            room -= each.size
            chosen.update(each.layers)
    return chosen


def relative_error(results: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    """The largest of the outputs' relative root-mean-square errors, over the elements that should be finite."""
    errors = [0.0]
    for result, whole in zip(results, exact, strict=True):
        finite = whole.isfinite()
        wanted = whole[finite].to(torch.promote_types(whole.dtype, torch.float64))
        if distance := float((result[finite].to(wanted.dtype) - wanted).norm().nan_to_num(torch.inf)):
            errors.append(float(distance / wanted.norm()))
    return max(errors)
