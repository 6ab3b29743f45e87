"""Runs a program's calibration samples, a few layers at a time, and gives it weights that are rounded for them."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fxlower.adapter import exchange
from fxlower.calibration.images import WindowMoments
from fxlower.calibration.layers import Layers, Linear, Rebuilt
from fxlower.calibration.rounding import Moments, rounded
from fxlower.calibration.sensitivity import Noise, most_sensitive, relative_error
from fxlower.frontend.capture.examples import Example
from fxlower.frontend.torch_private import pytree
from fxlower.host import HOST
from fxlower.ir import Value
from fxlower.ops import ImageConv
from fxlower.pipeline.progress import showing
from fxlower.programs.lowered import Part, session_of
from fxlower.programs.program import Program
from fxlower.runtime.convention import Convention

MOST_MOMENT_BYTES = 512 << 20
"""The most bytes of moments that one pass over the samples collects, unless a single layer needs more."""


class _Tap(NamedTuple):
    """What enters some layers of a function. The last three are as in `Linear`."""

    function: str
    rows: Value
    ends: Value | None
    convolution: ImageConv | None


_Inputs = tuple[_Tap, ...]
"""All the rows that meet one weight."""
_Shape = tuple[int, int]
"""A layer's groups, and its inputs."""
_Seen = list[Moments] | WindowMoments
"""The moments of each group, or of a convolution."""


def calibrated(parts: Mapping[str, Part], samples: Sequence[Example]) -> dict[str, Part]:
    layers = {name: Layers(each.compiled, each.source.weights) for name, each in parts.items()}
    uses = [(name, each) for name, own in layers.items() for each in own.found]
    weights, taps = {each.weight: each for _, each in uses}, dict[Hashable, _Inputs]()
    for name, each in uses:
        taps[each.weight] = *taps.get(each.weight, ()), _Tap(name, each.rows, each.ends, each.convolution)
    readers: dict[_Inputs, list[Linear]] = {}
    for weight, inputs in taps.items():
        readers.setdefault(inputs, []).append(weights[weight])

    codes: dict[Hashable, list[torch.Tensor]] = {}
    with torch.no_grad():
        sensitive = _sensitive(parts, layers, [each for each in weights.values() if each.format], samples)
        for shapes in _passes({inputs: _moments_shape(each[0]) for inputs, each in reversed(readers.items())}):
            with showing(f"calibrate layer {len(codes) + 1} of {len(weights)}"):
                HOST.trim_heap()  # The codes so far lie scattered among what has been freed.
                moments = _moments(parts, layers, shapes, samples)
                for inputs in shapes:
                    HOST.trim_heap()
                    codes |= _rounded(readers[inputs], moments.pop(inputs), sensitive)
    return {name: _rebuilt(part, layers[name].with_codes(codes)) for name, part in parts.items()}


def _sensitive(
    parts: Mapping[str, Part], layers: Mapping[str, Layers], candidates: Sequence[Linear], samples: Sequence[Example]
) -> set[Hashable]:
    """The weights that keep 8 bits. Each trial runs the samples until every function among them has been called."""
    if not candidates:
        return set()
    generator, names = torch.Generator().manual_seed(0), [each.function for each in samples]
    noises = {each.weight: Noise.of(each.matrices(), generator) for each in candidates}
    added = {weight: [torch.zeros_like(outputs), inputs] for weight, (outputs, inputs) in noises.items()}
    program = session_of({name: _rebuilt(part.exact, layers[name].with_noise(added)) for name, part in parts.items()})

    def results(noisy: Collection[Hashable]) -> list[torch.Tensor]:
        for weight, (outputs, _) in added.items():
            outputs.copy_(noises[weight].outputs * (weight in noisy))
        leaves = pytree.tree_leaves(list(_results(program, samples[: 1 + max(map(names.index, names))])))
        return [exchange.tensor_of_result(x).clone() for x in leaves if isinstance(x, torch.Tensor | np.ndarray)]

    with showing("find the sensitive layers"):
        exact, shapes = results(()), {each.weight: each.shape for each in candidates}
        return most_sensitive(shapes, lambda noisy: relative_error(results(noisy), exact))


def _results(program: Program, samples: Sequence[Example]) -> Iterator[Any]:
    """The samples run in order, on a session of their own."""
    session = program.new_session()
    session.seed(0)
    for number, (name, *arguments) in enumerate(samples, 1):
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
        try:
            yield session[name].run(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            raise ValueError(f"calibration sample {number} does not fit the program: {error}") from error


def _moments_shape(layer: Linear) -> _Shape:
    *groups, _, depth = layer.shape
    return math.prod(groups), depth


def _passes(shapes: Mapping[_Inputs, _Shape]) -> Iterator[dict[_Inputs, _Shape]]:
    own: dict[_Inputs, _Shape] = {}
    for inputs, shape in shapes.items():
        if own and sum(groups * Moments.nbytes(depth) for groups, depth in (*own.values(), shape)) > MOST_MOMENT_BYTES:
            yield own
            own = {}
        own[inputs] = shape
    yield own


def _moments(
    parts: Mapping[str, Part],
    layers: Mapping[str, Layers],
    shapes: Mapping[_Inputs, _Shape],
    samples: Sequence[Example],
) -> dict[_Inputs, _Seen]:
    taps = {name: [(tap, inputs) for inputs in shapes for tap in inputs if tap.function == name] for name in parts}
    values = {name: [x for tap, _ in own for x in (tap.rows, tap.ends) if x is not None] for name, own in taps.items()}
    program = session_of({name: _tapped(name, parts, layers[name], values[name]) for name in parts})
    moments: dict[_Inputs, _Seen] = {
        inputs: WindowMoments(depth) if inputs[0].convolution else [Moments(depth) for _ in range(groups)]
        for inputs, (groups, depth) in shapes.items()
    }
    for number, ((name, *_), tapped) in enumerate(zip(samples, _results(program, samples), strict=True), 1):
        results = dict(zip(values[name], tapped, strict=True))
        for tap, inputs in taps[name]:
            if not (x := exchange.tensor_of_result(results[tap.rows])).isfinite().all():
                raise ValueError(f"calibration sample {number} holds or leads to NaN or infinity")
            if isinstance(seen := moments[inputs], WindowMoments):
                assert tap.convolution
                seen.add(tap.convolution, x)
                continue
            bounds = [] if tap.ends is None else list(map(int, results[tap.ends][:-1]))
            for total, own in zip(seen, x.flatten(0, -2).tensor_split(bounds), strict=True):
                total.add(own)
    return moments


def _tapped(name: str, parts: Mapping[str, Part], layers: Layers, values: Sequence[Value]) -> Part:
    part, needed = parts[name], {piece for other, each in parts.items() if other != name for piece in each.source.state}
    convention = Convention(*part.source.convention[:2], (None,) * len(values))
    compiled = part.exact.compiled.with_graph(*layers.tapped(values, needed))
    return Part(dataclasses.replace(part.source, convention=convention), compiled)


def _rounded(
    layers: Sequence[Linear], moments: _Seen, sensitive: Collection[Hashable]
) -> dict[Hashable, list[torch.Tensor]]:
    """The codes and scales of layers that share their inputs. One that is left out is narrowed as usual."""
    if isinstance(moments, WindowMoments):
        found = moments.rounded([each.matrices() for each in layers])
    else:
        formats = [None if each.weight in sensitive else each.format for each in layers]
        stacks, pieces = [each.matrices().reshape(len(moments), *each.shape[-2:]) for each in layers], []
        for group, own in enumerate(moments):
            feedback = own.feedback()
            pieces.append([rounded(x[group], feedback, format) for x, format in zip(stacks, formats, strict=True)])
        found = [list(map(torch.cat, zip(*groups, strict=True))) for groups in zip(*pieces, strict=True)]
    return {
        layer.weight: [torch.nn.Parameter(each, requires_grad=False) for each in tensors]
        for layer, tensors in zip(layers, found, strict=True)
        if tensors
    }


def _rebuilt(part: Part, rebuilt: Rebuilt) -> Part:
    source = dataclasses.replace(part.source, tensors=[*part.source.tensors, *rebuilt.tensors])
    return Part(source, part.compiled.with_graph(rebuilt.graph, rebuilt.interface))
